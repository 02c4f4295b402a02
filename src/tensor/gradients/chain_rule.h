// The chain rule inside one expression, and the derivative of each operation.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tensor/gradients/terms.h"

namespace warpfold::tensor::autodiff {

/// Throws the InputError which says that `stage` has no derivative.
[[noreturn]] void refuse(const std::string& stage, const std::string& reason);

/// The gradient of a read or a variable.
struct LeafGradient {
  Expr leaf;
  Terms terms;
};

struct Formula {
  std::string stage;  ///< Its name, for errors.
  Expr value;
  /// If defined, a read that gives `value` without computing it again.
  Expr stored;
};

/// Takes `seed`, the gradient of the formula's value, back to each read and variable that `varies`.
/// A leaf's terms are guarded by the conditions of the branches that it stands in.
std::vector<LeafGradient> chain_rule(const Formula& formula, const Terms& seed,
                                     const std::function<bool(const Expr& leaf)>& varies);

}  // namespace warpfold::tensor::autodiff
