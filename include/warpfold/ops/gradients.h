// Backward passes, for f16, bf16, f32 and f64. The last input of each is the gradient of the
// forward pass's output. The same inputs give the same bits on any number of CPU threads.
#pragma once

#include <cstdint>
#include <optional>

#include "warpfold/ops/reductions.h"

namespace warpfold::ops {

/// From the forward pass's output y, and dy, to dx.
Operator softmax_backward(const Shape& shape, DType type, int axis, const Target& target);
Operator log_softmax_backward(const Shape& shape, DType type, int axis, const Target& target);

/// From x, scale and dy to dx, dscale and, for layer norm, dbias.
Operator layer_norm_backward(const Shape& shape, DType type, const Axes& axes, double epsilon,
                             const Target& target);
Operator rms_norm_backward(const Shape& shape, DType type, const Axes& axes, double epsilon,
                           const Target& target);

/// From the logits, the labels and each loss's gradient to the logits' gradient. It takes fewer
/// than 2^31 classes.
Operator cross_entropy_backward(const Shape& shape, DType type, int axis,
                                std::optional<std::int64_t> ignored, const Target& target);

}  // namespace warpfold::ops
