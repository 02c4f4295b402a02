// Finds the maxima that only keep exponentials in range. Softmax and logsumexp give the same result
// whatever they subtract from a row, so the gradient of that value is zero, and need not be summed.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "tensor/definition.h"

namespace warpfold::tensor::autodiff {

/// The maxima, minima and functions of them whose values provably do not affect `outputs`.
/// `stages` are the outputs' dependencies.
std::set<const Definition*> cancelled_stages(
    const std::vector<std::shared_ptr<const Definition>>& stages,
    const std::vector<Tensor>& outputs);

}  // namespace warpfold::tensor::autodiff
