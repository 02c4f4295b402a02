#include "ir/typing.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <utility>

#include "warpfold/error.h"

namespace warpfold::ir {
namespace {

// A function of a node that calls itself on operands, and meets each shared node once.
template <class Result>
class Memoized {
 public:
  using Rule = std::function<Result(const Expr& e, Memoized& self)>;
  explicit Memoized(Rule rule) : rule_(std::move(rule)) {}

  Result operator()(const Expr& e) {
    if (const auto found = done_.find(e.node()); found != done_.end()) return found->second;
    return done_[e.node()] = rule_(e, *this);
  }

 private:
  Rule rule_;
  std::unordered_map<const Node*, Result> done_;
};

Typing typing_of(const Expr& e) {
  if (e->op == Op::constant && e->type == index_type) return Typing::literal;
  return e->lanes == 1 ? e->typing : Typing::fixed;
}

// Whether its type is still open: it is a float that takes its precision from what it meets.
bool is_open(const Expr& e) {
  return e->type.is_float() && (is_literal(e) || typing_of(e) == Typing::real);
}

// The operands that have the node's own type: all but a select's condition.
std::span<const Expr> values_of(const Expr& e) {
  return std::span(e->args).subspan(e->op == Op::select ? 1 : 0);
}

// The same operation in another type, on `change` of each of those operands.
template <class Change>
Expr remade(const Expr& e, Change& change) {
  std::vector<Expr> args;
  if (e->op == Op::select) args.push_back(e->args[0]);
  for (const Expr& value : values_of(e)) args.push_back(change(value));
  return make(e->op, std::move(args));
}

Expr cast_node(DType type, const Expr& e) {
  if (e->type == type) return e;
  return make({.op = Op::cast, .type = type, .lanes = e->lanes, .args = {e}});
}

Expr constant_as(DType type, const Expr& e) {
  if (e->type.is_float()) return real_constant(type, e->real);
  if (e->type != u64 || e->integer >= 0 || !type.is_float()) return constant(type, e->integer);
  // Halved, with its last bit kept so that it still rounds the right way.
  const auto bits = static_cast<std::uint64_t>(e->integer);
  const auto half = static_cast<std::int64_t>(bits >> 1 | (bits & 1));
  return real_constant(type, 2 * constant(type, half)->real);
}

// An open float, computed in `type` throughout.
Expr recomputed(const Expr& open, DType type) {
  return Memoized<Expr>([type](const Expr& e, auto& self) {
    if (e->op == Op::constant) return constant_as(type, e);
    if (!is_open(e)) return cast_node(type, e);
    return e->op == Op::cast ? self(e->args[0]) : remade(e, self);
  })(open);
}

// Whether a literal only chooses among constants as they were written. Beside a half, any other is
// computed in f32.
bool only_chooses(const Expr& literal) {
  return Memoized<bool>([](const Expr& e, auto& self) {
    // An index constant is marked as a literal only when it is folded arithmetic.
    if (e->op == Op::constant) return e->type != index_type || e->typing == Typing::fixed;
    return (e->op == Op::select || e->op == Op::cast) &&
           std::ranges::all_of(values_of(e), std::ref(self));
  })(literal);
}

using Bounds = std::pair<double, double>;

// Of an integer literal. They are exact wherever a type narrower than 64 bits could hold them.
Bounds bounds_of(const Expr& literal) {
  constexpr Bounds unknown{-0x1p63, 0x1p63};
  return Memoized<Bounds>([&](const Expr& e, auto& self) -> Bounds {
    if (e->op == Op::constant) return {constant_as(f64, e)->real, constant_as(f64, e)->real};
    const auto [a, b] = self(values_of(e).front());
    const auto [c, d] = self(values_of(e).back());
    const auto hull = [&](std::initializer_list<double> values) {
      const Bounds bounds = std::minmax(values);
      return bounds.first < unknown.first || bounds.second > unknown.second ? unknown : bounds;
    };
    switch (e->op) {
      case Op::add: return hull({a + c, b + d});
      case Op::sub: return hull({a - d, b - c});
      case Op::mul: return hull({a * c, a * d, b * c, b * d});
      case Op::neg: return {-b, -a};
      case Op::div: return c > 0 ? hull({0, a, b}) : unknown;
      case Op::mod: return c > 0 ? Bounds{0, d - 1} : unknown;
      case Op::min:
      case Op::max:
      case Op::select: return hull({a, b, c, d});
      default: return unknown;
    }
  })(literal);
}

bool holds(DType type, double value) {
  const double rounded = real_constant(type, value)->real;
  return std::isinf(rounded) == std::isinf(value) && std::isnan(rounded) == std::isnan(value) &&
         (rounded == 0) == (value == 0);
}

// The narrowest float from `type` on that a literal fits.
DType widened_for(const Expr& literal, DType type) {
  if (type == f64 || fits(literal, type)) return type;
  return widened_for(literal, type == f32 ? f64 : f32);
}

// Beside an operand whose type is open, or is an integer's.
Promotion promote_open(const Expr& open, const Expr& other) {
  const bool literals = is_literal(open) && is_literal(other);
  // A double decides, unless it is a constant beside something that is not.
  const auto decides = [](const Expr& e, const Expr& beside) {
    return e->type == f64 && (e->op != Op::constant || beside->op == Op::constant);
  };
  DType type = literals && (decides(open, other) || decides(other, open)) ? f64 : f32;
  for (const Expr& e : {open, other}) {
    if (e->type == f64) type = widened_for(e, type);
  }
  return {type, literals ? Typing::literal : Typing::real};
}

// Beside a float whose type is its own.
Promotion promote_float(const Expr& firm, const Expr& other) {
  const DType type = firm->type;
  if (type.is_fp8()) return promote_float(cast_node(f32, firm), other);
  const bool held = typing_of(firm) == Typing::held || typing_of(other) == Typing::held;
  const Promotion in_f32{type, is_half(type) ? Typing::held : Typing::fixed};
  if (is_literal(other) && (other->type.is_float() || only_chooses(other))) {
    const DType wide = widened_for(other, held ? f32 : type);
    if (wide != (held ? f32 : type)) return {wide};
    return held || !only_chooses(other) ? in_f32 : Promotion{type};
  }
  if (!other->type.is_float()) return held || other->type.bits > 8 ? in_f32 : Promotion{type};
  if (other->type == type) return held ? in_f32 : Promotion{type};
  return {type == f64 || other->type == f64 ? f64 : f32};
}

// An integer's rank in promotion: a literal yields to an index, and an index to data.
int firmness(const Expr& e) {
  if (is_literal(e) && e->type.is_index()) return 0;
  return e->type.is_index() ? 1 : 2;
}

Promotion promote_integers(const Expr& a, const Expr& b) {
  const DType s = a->type;
  const DType t = b->type;
  if (s == t) {
    return {s, firmness(a) == 0 && firmness(b) == 0 ? Typing::literal : Typing::fixed};
  }
  if (s.is_bool() || t.is_bool()) return {s.is_bool() ? t : s};
  const Expr& weak = firmness(a) < firmness(b) ? a : b;
  // An index beside a u64 is taken to count something, as in a hash.
  if (differ_in_sign(a, b) && firmness(weak) != 1) {
    throw InputError(
        fmt::format("no integer type holds both {}, which is {}, and {}, which is {}. Cast one",
                    a.to_string(), s.name(), b.to_string(), t.name()));
  }
  if (firmness(a) != firmness(b)) {
    const DType firm = &weak == &a ? t : s;
    return {firm.bits == 64 || (firmness(weak) == 0 && fits(weak, firm)) ? firm : i64};
  }
  if (s.is_signed() == t.is_signed()) return {s.bits > t.bits ? s : t};
  const int bits = std::max(s.bits * (s.is_signed() ? 1 : 2), t.bits * (t.is_signed() ? 1 : 2));
  return {{DType::Kind::sint, static_cast<std::uint8_t>(bits)}};
}

}  // namespace

Expr with_typing(const Expr& e, Typing typing) {
  if (e->typing == typing) return e;
  Node node = *e.node();
  node.typing = typing;
  return make(std::move(node));
}

bool is_literal(const Expr& e) { return typing_of(e) == Typing::literal; }

bool fits(const Expr& literal, DType type) {
  if (!literal->type.is_float()) {
    const auto [low, high] = bounds_of(literal);
    if (type.is_float()) return holds(type, low) && holds(type, high);
    if (type.bits == 64) return type.is_signed() ? literal->type != u64 : low >= 0;
    return low >= static_cast<double>(lowest(type)->integer) &&
           high <= static_cast<double>(highest(type)->integer);
  }
  if (!type.is_float()) {
    return literal->op == Op::constant &&
           constant_as(f64, constant_as(type, literal))->real == literal->real;
  }
  return Memoized<bool>([type](const Expr& e, auto& self) {
    if (e->op == Op::constant) return holds(type, constant_as(f64, e)->real);
    if (!is_open(e)) return !is_literal(e) || fits(e, type);
    return std::ranges::all_of(values_of(e), std::ref(self));
  })(literal);
}

Expr Promotion::operand(const Expr& e) const {
  const bool stays_open = type.is_float() && (typing == Typing::literal || typing == Typing::real);
  // The cast keeps a literal's every digit, in case a wider type comes along.
  if (stays_open) return e->type == type ? e : with_typing(cast_node(type, e), typing);
  const DType computed = typing == Typing::held ? f32 : type;
  if (e->type == computed && !is_open(e) && typing_of(e) != Typing::held) return e;
  return e->op == Op::constant ? constant_as(computed, e) : converted(e, computed);
}

Expr Promotion::result(const Expr& computed) const {
  if (computed->lanes > 1) return cast_node(type, computed);
  if (typing != Typing::fixed) return with_typing(cast_node(type, computed), typing);
  const auto is_product = [](const Expr& e) { return e->typing == Typing::product; };
  const Op op = computed->op;
  const bool passes_on =
      (op == Op::select || op == Op::neg) && std::ranges::any_of(computed->args, is_product);
  return is_half(type) && (op == Op::mul || passes_on) ? with_typing(computed, Typing::product)
                                                       : computed;
}

Promotion promote(const Expr& a, const Expr& b) {
  if (a->type.is_float() && !is_open(a)) return promote_float(a, b);
  if (b->type.is_float() && !is_open(b)) return promote_float(b, a);
  if (is_open(a)) return promote_open(a, b);
  return is_open(b) ? promote_open(b, a) : promote_integers(a, b);
}

Promotion promote_to_float(const Expr& a, const Expr& b) {
  if (a->type.is_float() || b->type.is_float()) return promote(a, b);
  return {f32, is_literal(a) && is_literal(b) ? Typing::literal : Typing::real};
}

bool differ_in_sign(const Expr& a, const Expr& b) {
  const Expr& other = a->type == u64 ? b : a;
  return (a->type == u64 || b->type == u64) && other->type.is_signed() &&
         !(is_literal(other) && fits(other, u64));
}

Expr converted(const Expr& e, DType type) {
  if (typing_of(e) == Typing::held && type != e->type) return cast_node(type, e->args[0]);
  if (!is_open(e) || e->op == Op::constant) return cast_node(type, with_typing(e, Typing::fixed));
  if (!type.is_float()) return cast_node(type, recomputed(e, e->type));
  const bool narrow = type.bits > 16 || (is_literal(e) && only_chooses(e));
  return cast_node(type, recomputed(e, widened_for(e, narrow ? type : f32)));
}

Expr summand(const Expr& half) {
  return Memoized<Expr>([](const Expr& e, auto& self) {
    return typing_of(e) == Typing::product ? remade(e, self) : converted(e, f32);
  })(half);
}

}  // namespace warpfold::ir
