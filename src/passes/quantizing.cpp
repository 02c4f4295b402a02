#include "passes/quantizing.h"

#include <cmath>
#include <optional>
#include <unordered_map>

namespace warpfold::passes {
namespace {

using ir::Op;

// Adding this rounds a small float to a whole number, and leaves that number in the low bits.
constexpr float rounder = 0x1.8p23F;

// The value of a constant, or of a broadcast one, if it is a whole number that `type` holds.
std::optional<std::int64_t> as_code(const Expr& e, DType type) {
  if (e->op == Op::broadcast) return as_code(e->args[0], type);
  if (e->op != Op::constant) return std::nullopt;
  const double value = e->type.is_float() ? e->real : static_cast<double>(e->integer);
  const bool fits = value >= static_cast<double>(lowest(type)->integer) &&
                    value <= static_cast<double>(highest(type)->integer);
  return fits && value == std::floor(value) ? std::optional(std::llround(value)) : std::nullopt;
}

// `cast(type, round(x) + zero)`, which saturates.
struct Quantizing {
  static std::optional<Quantizing> of(const Expr& e) {
    if (e->op != Op::cast || (e->type != u8 && e->type != i8) || e->args[0]->type != f32) {
      return std::nullopt;
    }
    const Expr& sum = e->args[0];
    const bool adds = sum->op == Op::add;
    const std::optional<std::int64_t> zero = adds ? as_code(sum->args[1], e->type) : 0;
    const Expr& whole = adds ? sum->args[0] : sum;
    if (!zero || whole->op != Op::round) return std::nullopt;
    return Quantizing{e->type, whole->args[0], *zero};
  }

  // `rounder` plus the code, less its zero. NaN has the code 0.
  Expr biased() const {
    const auto centred = [&](std::int64_t code) {
      return ir::broadcast(ir::constant(f32, code - zero), x->lanes);
    };
    const Expr low = centred(lowest(type)->integer);
    const Expr high = centred(highest(type)->integer);
    const Expr raised = select(low < x, x, low);
    const Expr bounded = select(raised < high, raised, high);
    return (type == u8 ? bounded : select(is_nan(x), centred(0), bounded)) + rounder;
  }

  DType type;
  Expr x;
  std::int64_t zero;
};

// Outermost nodes first, so that a code which is only dequantised again never becomes an integer.
class Shortener {
 public:
  Expr operator()(const Expr& e) {
    if (e->args.empty()) return e;
    if (const auto found = done_.find(e.node()); found != done_.end()) return found->second;
    return done_[e.node()] = shorten(e);
  }

 private:
  Expr shorten(const Expr& e) {
    if (e->op == Op::cast && e->type == f32) {
      const bool centres = e->args[0]->op == Op::sub && e->args[0]->type == i32;
      const Expr& wide = centres ? e->args[0]->args[0] : e->args[0];
      auto code = Quantizing::of(wide->op == Op::cast && wide->type == i32 ? wide->args[0] : wide);
      if (code && (centres ? as_code(e->args[0]->args[1], code->type) : 0) == code->zero) {
        code->x = (*this)(code->x);
        return code->biased() - rounder;
      }
    }
    if (std::optional<Quantizing> code = Quantizing::of(e)) {
      code->x = (*this)(code->x);
      const Expr bits = bitcast(i32, code->biased());
      return cast(e->type, code->zero == 0 ? bits : bits + ir::constant(i32, code->zero));
    }
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back((*this)(arg));
    return ir::with_args(e, std::move(args));
  }

  std::unordered_map<const ir::Node*, Expr> done_;
};

}  // namespace

ir::Block shorten_quantizing(ir::Block body) {
  return ir::expand(std::move(body), [](ir::Stmt stmt, ir::Block& out) {
    Expr* value = nullptr;
    if (auto* store = stmt.as<ir::Store>()) value = &store->value;
    if (auto* let = stmt.as<ir::Let>()) value = &let->value;
    if (value != nullptr && ir::contains(*value, Op::round)) *value = Shortener()(*value);
    out.push_back(std::move(stmt));
  });
}

}  // namespace warpfold::passes
