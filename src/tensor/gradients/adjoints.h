// The gradient of each tensor, gathered from its readers as they are visited, last first.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "tensor/gradients/builder.h"
#include "tensor/gradients/chain_rule.h"

namespace warpfold::tensor::autodiff {

class Adjoints {
 public:
  /// Only the tensors of the `wanted` stages get a gradient.
  explicit Adjoints(std::set<const Definition*> wanted) : wanted_(std::move(wanted)) {}

  /// Whether `leaf` reads a tensor that gets a gradient.
  bool wants(const Expr& leaf) const;
  /// The gradient so far of the element `index`.
  Terms at(const Tensor& tensor, const Index& index) const;

  /// Each point of `domain` makes `read`, whose gradient there is `terms`. Returns what that adds
  /// to the tensor's gradient.
  Terms add(const Expr& read, const Terms& terms, const Axes& domain);
  /// The same for all the reads of a formula whose gradient is `seed`.
  void add(const Formula& formula, const Terms& seed, const Axes& domain);

  StageBuilder& builder() { return builder_; }

 private:
  struct Adjoint {
    Axes element;
    Terms terms;
  };

  std::set<const Definition*> wanted_;
  std::map<std::pair<const Definition*, int>, Adjoint> adjoints_;
  StageBuilder builder_;
};

// Each of these takes `seeds`, the gradients of the results of a stage's reduction over the stage's
// axes, and adds to the gradients of what the reduction reads. `results` reads those results.

/// For a reduction or a scatter.
void add_through_reduction(const Definition& stage, const std::vector<Terms>& seeds,
                           const Tuple& results, Adjoints& adjoints);
void add_through_scan(const Definition& stage, const std::vector<Terms>& seeds, Adjoints& adjoints);

}  // namespace warpfold::tensor::autodiff
