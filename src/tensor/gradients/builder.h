// Turns terms into stages: stored values, sums and scatters. Each function returns terms that read
// the stages which it made.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensor/gradients/inversion.h"
#include "tensor/gradients/logarithms.h"

namespace warpfold::tensor::autodiff {

/// The stage that is to be made.
struct Result {
  std::string name;
  Axes axes;
  DType type;
};

/// A forward stage that divides each element of a tensor by something. All is over `axes`.
struct Quotient {
  std::vector<Var> axes;  ///< The dividend's.
  Expr divisor;
  Expr stored;
};

/// If `o` is a sum of `p * v` over some of the axes of `p`, then the sum of `dp * p` over those is
/// the sum of `do * o` over the axes that `p` lacks. That is attention's row term, which so needs
/// no pass over the scores.
struct Shortcut {
  Tensor operand;           ///< `p`.
  std::vector<Var> axes;    ///< Those by which `o` reads it.
  std::vector<bool> along;  ///< Whether `o` sums over each.
  Axes others;              ///< The axes of `o` that are not among `axes`.
  Terms terms;              ///< `do * o`.
};

class StageBuilder {
 public:
  Terms store(const Result& result, const Terms& terms);
  /// Factors and guards that are the same at each point of `summed` stay outside the stage.
  Terms sum(const Result& result, const Axes& summed, const Terms& terms);
  Terms scatter(const Result& result, const Inversion& inversion);

  /// The terms' sum. It reads a forward stage rather than repeat its division.
  Expr expression(Terms terms, DType type) const;

  void note(const Tensor& dividend, Quotient quotient);
  void note(const Tensor& operand_gradient, Shortcut shortcut);
  SavedLogarithms& logarithms() { return logarithms_; }

 private:
  using Key = std::shared_ptr<const Definition>;

  /// The conditions outside which a factor is zero, if it reads a stored stage.
  std::vector<Expr> support_of(const Factor& factor) const;
  /// The terms' sum as a new stage, times `outside`.
  Terms sum_inside(const Result& result, const Axes& summed, Terms terms, Term outside);
  Term as_plain_product(Term term, const Axes& all, const Axes& summed, Term& outside) const;
  std::optional<Terms> take_shortcut(const Result& result, const Axes& summed, const Term& term);

  std::map<Key, std::vector<Expr>> supports_;  ///< Over each stage's own axes.
  std::map<std::pair<Key, int>, Quotient> quotients_;
  std::map<Key, Shortcut> shortcuts_;
  SavedLogarithms logarithms_;
};

/// Whether `value` multiplies tensors none of which has an element for each point of `axes`, as the
/// terms of a matrix product or a convolution do.
bool is_product(const Term& value, const Axes& axes);

}  // namespace warpfold::tensor::autodiff
