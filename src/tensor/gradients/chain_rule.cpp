#include "tensor/gradients/chain_rule.h"

#include <fmt/core.h>

#include <algorithm>
#include <numbers>
#include <ranges>

#include "arith/simplify.h"
#include "warpfold/error.h"

namespace warpfold::tensor::autodiff {
namespace {

using ir::Op;

bool is_leaf(const Expr& e) { return e->op == Op::read || e->op == Op::variable; }

// As torch.maximum and torch.minimum do, equal operands take half each.
Terms through_extremum(const Terms& gradient, const Expr& loses, const Expr& ties, DType type) {
  return times(guarded(gradient, !loses), select(ties, ir::real_constant(type, 0.5), 1));
}

Terms through_base(const Terms& gradient, const Expr& base, const Expr& exponent) {
  const Expr lower = arith::simplify(exponent - 1);
  const Terms scaled_up = times(guarded(gradient, exponent != 0), exponent);
  for (const int power : {0, 1, 2}) {
    if (lower->op != Op::constant || lower->real != power) continue;
    return power == 0 ? scaled_up : times(scaled_up, base, power);
  }
  return times(scaled_up, pow(base, lower));
}

// The gradient of operand `i` of `e`, from `g`, which is that of `e`. `y` is the value of `e`.
// Nothing if the operation has no derivative.
std::optional<Terms> through(const Expr& e, std::size_t i, const Terms& g, const Expr& y) {
  if (e->op == Op::select) return guarded(g, i == 1 ? e->args[0] : !e->args[0]);
  const Expr x = widened(e->args[i]);
  const Expr other = widened(e->args[i == 0 && e->args.size() > 1 ? 1 : 0]);
  const DType type = x->type;
  switch (e->op) {
    case Op::cast:
    case Op::add: return g;
    case Op::sub: return i == 0 ? g : scaled(g, -1);
    case Op::neg: return scaled(g, -1);
    case Op::mul: return times(g, other);
    case Op::fma: return i == 2 ? g : times(g, other);
    case Op::div: return i == 0 ? times(g, other, -1) : scaled(times(times(g, y), x, -1), -1);
    case Op::fast_reciprocal: return scaled(times(g, y, 2), -1);
    case Op::max: return through_extremum(g, x < other, x == other, type);
    case Op::min: return through_extremum(g, x > other, x == other, type);
    case Op::max_number: return through_extremum(g, x < other || is_nan(x), x == other, type);
    case Op::min_number: return through_extremum(g, x > other || is_nan(x), x == other, type);
    case Op::abs: return times(guarded(g, x != 0), select(x < 0, ir::constant(type, -1), 1));
    case Op::floor:
    case Op::ceil:
    case Op::round: return Terms();
    case Op::sqrt: return scaled(times(g, y, -1), 0.5);
    case Op::exp:
    case Op::fast_exp: return times(g, y);
    case Op::exp2:
    case Op::fast_exp2: return scaled(times(g, y), std::numbers::ln2);
    case Op::expm1: return times(g, exp(x));
    case Op::log: return times(g, x, -1);
    case Op::log1p: return times(g, 1 + x, -1);
    case Op::tanh: return times(g, 1 - y * y);
    case Op::erf: return scaled(times(g, exp(-(x * x))), 2 * std::numbers::inv_sqrtpi);
    case Op::sin: return times(g, cos(x));
    case Op::cos: return scaled(times(g, sin(x)), -1);
    case Op::pow:
      if (i == 0) return through_base(g, x, other);
      return times(times(guarded(g, other != 0 || x < 0), y), log(other));
    default: return std::nullopt;
  }
}

class ChainRule {
 public:
  ChainRule(const Formula& formula, const std::function<bool(const Expr&)>& varies)
      : formula_(formula) {
    ir::visit(formula.value, [&](const Expr& e) {
      const auto is_varying = [&](const Expr& operand) { return varying_.contains(operand); };
      const bool does_vary = is_leaf(e) ? varies(e) : std::ranges::any_of(e->args, is_varying);
      if (does_vary && varying_.insert(e).second) order_.push_back(e);
    });
  }

  std::vector<LeafGradient> run(const Terms& seed) {
    std::vector<LeafGradient> leaves;
    if (carries(formula_.value)) gradients_[formula_.value] = seed;
    for (const Expr& e : std::views::reverse(order_)) {
      Terms gradient = std::move(gradients_[e]);
      if (gradient.empty()) continue;
      if (e->type.is_complex()) refuse(formula_.stage, "it computes with complex numbers");
      if (is_leaf(e)) {
        leaves.push_back({e, std::move(gradient)});
      } else {
        pass_on(e, are_many(gradient) ? Terms{collapsed(gradient, e->type)} : gradient);
      }
    }
    std::ranges::reverse(leaves);
    return leaves;
  }

 private:
  // Integers and conditions change in steps, so no gradient passes through them.
  bool carries(const Expr& e) const {
    return (e->type.is_float() || e->type.is_complex()) && varying_.contains(e);
  }

  void pass_on(const Expr& e, const Terms& gradient) {
    if (e->op == Op::bitcast) refuse(formula_.stage, "it makes a float from bits, with bitcast");
    const bool is_stored = formula_.stored.defined() && ir::equal(e, formula_.value);
    const Expr value = widened(is_stored ? formula_.stored : e);
    if (pass_through_reciprocal(e, gradient, value)) return;
    for (std::size_t i = 0; i < e->args.size(); ++i) {
      const Expr& operand = e->args[i];
      if (!carries(operand)) continue;
      if (operand->type.is_complex()) refuse(formula_.stage, "it computes with complex numbers");
      const std::optional<Terms> terms = through(e, i, gradient, value);
      if (!terms) refuse(formula_.stage, fmt::format("it uses {}", ir::op_name(e->op)));
      add_terms(gradients_[operand], *terms);
    }
  }

  // The derivatives of `1 / x` and `1 / sqrt(x)` are powers of their values, with no division.
  bool pass_through_reciprocal(const Expr& e, const Terms& gradient, const Expr& value) {
    if (e->op != Op::div || e->args[0]->op != Op::constant || e->args[0]->real != 1) return false;
    const Expr& divisor = e->args[1];
    const bool is_root = divisor->op == Op::sqrt;
    add_terms(gradients_[is_root ? divisor->args[0] : divisor],
              scaled(times(gradient, value, is_root ? 3 : 2), is_root ? -0.5 : -1));
    return true;
  }

  const Formula& formula_;
  ir::ExprSet varying_;
  std::vector<Expr> order_;  // Of the varying nodes, each after its operands.
  ir::ExprMap<Terms> gradients_;
};

}  // namespace

void refuse(const std::string& stage, const std::string& reason) {
  throw InputError(fmt::format("the stage {} has no derivative: {}", stage, reason));
}

std::vector<LeafGradient> chain_rule(const Formula& formula, const Terms& seed,
                                     const std::function<bool(const Expr&)>& varies) {
  return ChainRule(formula, varies).run(seed);
}

}  // namespace warpfold::tensor::autodiff
