// The last step of deriving gradients, which leaves fewer stages and fewer passes over memory.
#pragma once

#include <set>
#include <vector>

#include "tensor/definition.h"

namespace warpfold::tensor::autodiff {

/// The same `gradients`, in which a sum that only a gradient reads is part of that gradient's
/// stage, and independent sums over the same elements are one stage. The `given` stages are those
/// that existed before. A copy of one is made only to join a pass that is needed anyway.
std::vector<Tensor> merge_sums(const std::vector<Tensor>& gradients,
                               const std::set<const Definition*>& given);

}  // namespace warpfold::tensor::autodiff
