// If an output is `a - log(b)`, as that of log-softmax is, then `exp(a) / b` is its exponential. A
// gradient that is given the output so needs neither `a` nor `b`.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "tensor/definition.h"
#include "tensor/gradients/terms.h"

namespace warpfold::tensor::autodiff {

class SavedLogarithms {
 public:
  /// An output whose values are saved.
  void add(const Tensor& output);
  /// The reads by which gradients know the results of a stage's reduction, over the stage's axes.
  void note_results(const std::shared_ptr<const Definition>& stage, const Tuple& results);

  /// The same value, from an output if one serves.
  Term shortened(Term term) const;

 private:
  struct Summand {
    Expr value;
    bool is_negative = false;
  };

  /// One step down from a read of a stage, or else undefined.
  Expr formula_of(const Expr& read) const;
  /// Takes sums apart, also through a few stages.
  void add_summands(const Expr& e, bool is_negative, int depth, std::vector<Summand>& all) const;
  /// Whether `element` is `exponent - log(divisor)`.
  bool is_logarithm(const Expr& element, const Expr& exponent, const Expr& divisor) const;

  std::vector<Tensor> outputs_;
  std::map<std::shared_ptr<const Definition>, Tuple> results_;
};

}  // namespace warpfold::tensor::autodiff
