#include "ir/expr_printer.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "runtime/half.h"

namespace warpfold::ir::syntax {
namespace {

// The fewest digits that read back as the same value of `type`.
std::string real_text(DType type, double value) {
  if (std::isnan(value)) {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    const auto plain = std::bit_cast<std::uint64_t>(std::numeric_limits<double>::quiet_NaN());
    return bits == plain ? "nan" : fmt::format("nan({:#x})", bits);
  }
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  // A whole number reads better as itself: 65504 rather than 65500.
  const bool whole = std::abs(value) < 1e9 && value == std::floor(value);
  for (int digits = 1; type != f64 && !whole && digits <= 9; ++digits) {
    const std::string rounded = fmt::format("{:.{}g}", value, digits);
    double candidate = 0;
    read_number(rounded, candidate);
    if (runtime::float_to_bits(type, candidate) == runtime::float_to_bits(type, value)) {
      value = candidate;
      break;
    }
  }
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string literal_text(const Expr& e) {
  if (e->type.is_float()) return real_text(e->type, e->real);
  if (e->type.is_bool()) return e->integer != 0 ? "true" : "false";
  return e->type.is_signed() ? std::to_string(e->integer)
                             : std::to_string(static_cast<std::uint64_t>(e->integer));
}

const Infix* infix_of(const Expr& e) {
  const auto* const found = std::ranges::find_if(infixes, [&](const Infix& infix) {
    return infix.op == e->op && (!infix.logical || e->type.is_bool());
  });
  return found == infixes.end() || e->args.size() != 2 ? nullptr : found;
}

// Besides those that C needs, parentheses go where its precedence surprises.
bool needs_parentheses(const Infix& inner, const Infix& outer, bool on_right) {
  if (inner.precedence < outer.precedence) return true;
  if (inner.precedence == outer.precedence && on_right) return true;
  if (is_comparison(outer.op)) return is_comparison(inner.op);
  if (outer.logical) return inner.op != outer.op && !is_comparison(inner.op);
  return is_bitwise(outer.op) && inner.op != outer.op;
}

// Prints one whole expression. `context` is the type that a bare number would take there.
class ExprPrinter {
 public:
  explicit ExprPrinter(Names& names) : names_(names) {}

  std::string root(const Expr& e, std::optional<DType> context) {
    if (!e.defined()) return "<undefined>";
    if (e->args.empty()) return print(e, context);
    // Merging equal nodes makes the text independent of how they happened to be shared.
    ExprSet distinct;
    std::vector<Expr> order;
    std::unordered_map<const Node*, int> uses;
    const Expr merged = rewrite(e, [&](const Expr& node) {
      const auto [entry, is_new] = distinct.insert(node);
      if (is_new) order.push_back(node);
      if (is_new && node->op != Op::broadcast) {
        for (const Expr& arg : node->args) ++uses[without_broadcast(arg).node()];
      }
      return *entry;
    });

    constexpr int most_repeated_nodes = 16;
    std::unordered_map<const Node*, int> sizes;
    std::string definitions;
    for (const Expr& node : order) {
      int size = 1;
      for (const Expr& arg : node->args) size += sizes[arg.node()];
      if (size > most_repeated_nodes && uses[node.node()] > 1) {
        const std::string name = "$" + std::to_string(shared_.size() + 1);
        definitions += (shared_.empty() ? "with " : ", ") + name + " = " + print(node);
        shared_[node.node()] = name;
        size = 1;
      }
      sizes[node.node()] = std::min(size, most_repeated_nodes + 1);
    }
    return definitions + (shared_.empty() ? "" : " in ") + print(merged, context);
  }

 private:
  std::string print(const Expr& e, std::optional<DType> context = {}) {
    if (const auto found = shared_.find(e.node()); found != shared_.end()) return found->second;
    if (const auto* infix = infix_of(e)) return binary(e, *infix);
    if (e->op == Op::variable) return names_(e);
    if (e->op != Op::constant) return compound(e);
    const DType plain = e->type.is_float() ? f32 : index_type;
    const bool bare = e->type.is_bool() || e->type == context.value_or(plain);
    return bare ? literal_text(e) : e->type.name() + "(" + literal_text(e) + ")";
  }

  // Beside a vector a broadcast goes without saying, and so does a number's type beside a value.
  struct Operands {
    std::vector<Expr> shown;
    std::optional<DType> context;
  };
  static Operands operands_of(const Expr& e) {
    const bool implied = std::ranges::any_of(
        e->args, [](const Expr& arg) { return arg->lanes > 1 && arg->op != Op::broadcast; });
    Operands operands;
    for (const Expr& arg : e->args) {
      const bool is_condition = e->op == Op::select && operands.shown.empty();
      const Expr& shown = operands.shown.emplace_back(implied ? without_broadcast(arg) : arg);
      if (!is_condition && shown->op != Op::constant) operands.context = shown->type;
    }
    if (is_shuffle(e->op) || e->op == Op::dot) operands.context.reset();
    return operands;
  }

  const Infix* shown_infix(const Expr& e) const {
    return shared_.contains(e.node()) ? nullptr : infix_of(e);
  }

  std::string binary(const Expr& e, const Infix& infix) {
    const Operands operands = operands_of(e);
    std::string text;
    for (const bool on_right : {false, true}) {
      const Expr& operand = operands.shown[on_right ? 1 : 0];
      const auto* inner = shown_infix(operand);
      const bool enclose = inner != nullptr && needs_parentheses(*inner, infix, on_right);
      if (on_right) text.append(" ").append(infix.symbol).append(" ");
      if (enclose) text += '(';
      text += print(operand, operands.context);
      if (enclose) text += ')';
    }
    return text;
  }

  std::string arguments(std::span<const Expr> args, std::optional<DType> context = {}) {
    return list(args, [&](const Expr& arg) { return print(arg, context); });
  }

  std::string prefix(const char* symbol, const Expr& operand) {
    const bool enclose = shown_infix(operand) != nullptr || operand->op == Op::neg;
    return symbol + (enclose ? "(" + print(operand) + ")" : print(operand));
  }

  std::string compound(const Expr& e) {
    const std::string name(op_name(e->op));
    std::string text;
    switch (e->op) {
      case Op::load:
        text = names_(e->buffer) + "[";
        text += print(e->args[0]);
        if (!equal(e->args[1], true)) text += " if " + print(e->args[1]);
        return text + (e->integer == 0 ? "]" : fmt::format(" align {}]", e->integer));
      case Op::address: text = "&" + names_(e->buffer) + "["; return text + print(e->args[0]) + "]";
      case Op::read:
      case Op::reduced:
        text = (e->op == Op::read ? spell(e->name) : name) + "(" + arguments(e->args) + ")";
        return e->integer == 0 ? text : fmt::format("{}.{}", text, e->integer);
        // No number is bare beside a bool. One that was would read as a constant, not a cast.
      case Op::cast: return e->type.name() + "(" + arguments(e->args, boolean) + ")";
      case Op::bitcast: return name + "(" + e->type.name() + ", " + arguments(e->args) + ")";
      case Op::ramp:
      case Op::broadcast:
        return fmt::format("{}({}, {})", name, arguments(e->args, operands_of(e).context),
                           e->lanes);
      case Op::warp_reduce:
        return fmt::format("{}({}, {})", name, op_name(static_cast<Op>(e->integer)),
                           arguments(e->args));
      case Op::call:
        return fmt::format("@{}<{}{}>({})", spell(e->name), e->type.name(),
                           e->lanes == 1 ? "" : ", " + std::to_string(e->lanes),
                           arguments(e->args));
      default: break;
    }
    if (e->args.size() == 1 && e->args[0]->op != Op::constant) {
      if (e->op == Op::neg) return prefix("-", e->args[0]);
      if (e->op == Op::bit_not) return prefix(e->type.is_bool() ? "!" : "~", e->args[0]);
    }
    if (is_shuffle(e->op) && e->args.size() == 2) {
      text = print(e->args[0]);
      return name + "(" + text + ", " + print(e->args[1], i32) + ")";
    }
    const Operands operands = operands_of(e);
    return name + "(" + arguments(operands.shown, operands.context) + ")";
  }

  Names& names_;
  std::unordered_map<const Node*, std::string> shared_;
};

}  // namespace

std::string spell(const std::string& name) {
  if (!name.empty() && bare_name_length(name) == name.size()) return name;
  std::string text = "\"";
  for (const unsigned char c : name) {
    if (c == '"' || c == '\\') text += '\\';
    text +=
        c >= ' ' && c <= '~' ? std::string(1, static_cast<char>(c)) : fmt::format("\\x{:02x}", c);
  }
  return text + '"';
}

std::string expr_text(const Expr& e, Names& names, std::optional<DType> context) {
  return ExprPrinter(names).root(e, context);
}

}  // namespace warpfold::ir::syntax
