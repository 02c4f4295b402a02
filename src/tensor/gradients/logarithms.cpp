#include "tensor/gradients/logarithms.h"

#include <algorithm>

#include "arith/simplify.h"

namespace warpfold::tensor::autodiff {
namespace {

using ir::Op;

constexpr int deepest_sum = 8;

bool is_exponential(const Expr& e) { return e->op == Op::exp || e->op == Op::fast_exp; }

}  // namespace

void SavedLogarithms::add(const Tensor& output) {
  if (!output.definition()->is_input()) outputs_.push_back(output);
}

void SavedLogarithms::note_results(const std::shared_ptr<const Definition>& stage,
                                   const Tuple& results) {
  if (!outputs_.empty()) results_[stage] = results;
}

Expr SavedLogarithms::formula_of(const Expr& read) const {
  if (read->op != Op::read) return {};
  const auto stage = tensor_of(read).definition();
  if (stage->is_input() || (stage->reduction && !results_.contains(stage))) return {};
  Expr formula = without_casts(stage->body[read->integer]);
  if (stage->reduction) {
    if (formula->op == Op::variable) return {};
    formula = ir::substitute(formula, ir::zipped(stage->reduction->results, results_.at(stage)));
  }
  return ir::substitute(formula, ir::zipped(stage->axes, read->args));
}

void SavedLogarithms::add_summands(const Expr& e, bool is_negative, int depth,
                                   std::vector<Summand>& all) const {
  const Expr bare = without_casts(e);
  const Expr formula = formula_of(bare);
  if (depth < deepest_sum && formula.defined()) {
    add_summands(formula, is_negative, depth + 1, all);
  } else if (depth < deepest_sum && (bare->op == Op::add || bare->op == Op::sub)) {
    add_summands(bare->args[0], is_negative, depth + 1, all);
    add_summands(bare->args[1], is_negative != (bare->op == Op::sub), depth + 1, all);
  } else {
    all.push_back({bare, is_negative});
  }
}

bool SavedLogarithms::is_logarithm(const Expr& element, const Expr& exponent,
                                   const Expr& divisor) const {
  std::vector<Summand> own;
  add_summands(element, false, 0, own);
  std::vector<Summand> wanted{{log(divisor), true}};
  add_summands(exponent, false, 0, wanted);
  return std::ranges::is_permutation(own, wanted, [](const Summand& a, const Summand& b) {
    return a.is_negative == b.is_negative && ir::equal(a.value, b.value);
  });
}

Term SavedLogarithms::shortened(Term term) const {
  if (outputs_.empty()) return term;
  for (const Factor& factor : term.factors) {
    const Expr formula = formula_of(without_casts(factor.base));
    const Expr power = formula.defined() ? formula : factor.base;
    if (factor.power < 1 || factor.masks || !is_exponential(power)) continue;
    // The element is where the exponent reads some tensor of the output's shape.
    std::vector<Expr> elements;
    ir::visit(power, [&](const Expr& e) {
      for (const Tensor& output : outputs_) {
        if (e->op == Op::read && arith::same_shape(tensor_of(e).shape(), output.shape()))
          elements.push_back(output(e->args));
      }
    });
    for (const Factor& divisor : term.factors) {
      const auto found = std::ranges::find_if(elements, [&](const Expr& element) {
        return divisor.power < 0 && is_logarithm(element, power->args[0], divisor.base);
      });
      if (found == elements.end()) continue;
      return times(times(times(term, factor.base, -1), divisor.base),
                   ir::make(power->op, {widened(*found)}));
    }
  }
  return term;
}

}  // namespace warpfold::tensor::autodiff
