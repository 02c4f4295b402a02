// Derivatives of definitions, as definitions. docs/gradients.md has the rules.
#pragma once

#include <utility>
#include <vector>

#include "warpfold/tensor.h"

namespace warpfold {

/// For each of `inputs`, the gradient of the sum of `outputs[i] * cotangents[i]` over all their
/// elements, with that input's shape and type. An input may be a placeholder or a stage; one that
/// no output depends on gets zeros. The results read the forward definitions, so a kernel computes
/// again whatever it needs of those. Each pair in `saved` is a stage of the forward pass, and a
/// tensor that holds its values. The gradients read the second in place of the first.
///
/// Throws InputError unless all the tensors hold floats and each output has a cotangent of its
/// shape, or if a stage between the inputs and the outputs has no derivative.
std::vector<Tensor> gradients(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                              const std::vector<Tensor>& cotangents,
                              const std::vector<std::pair<Tensor, Tensor>>& saved = {});

}  // namespace warpfold
