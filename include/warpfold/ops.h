#pragma once

#include "warpfold/compile.h"

/// The operator library. Each function schedules its operator for `target`; the kernel takes the
/// inputs in order and then the outputs. Any size may be a run-time Var.
namespace warpfold::ops {

/// For f16, bf16, f32 and f64. In f32 the error is at most 2e-5 relative plus 1e-37. A row of all
/// -inf, or with +inf or NaN, gives NaN.
Operator softmax(const Shape& shape, DType type, int axis, const Target& target);
Operator log_softmax(const Shape& shape, DType type, int axis, const Target& target);

/// The axes to reduce, which the output drops. Negative ones count from the end.
using Axes = std::vector<int>;

/// For any type. f16 and bf16 accumulate in f32, and bools are counted in i64.
Operator sum(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator prod(const Shape& shape, DType type, const Axes& axes, const Target& target);
/// NaN if any element is. On bools these are "any" and "all".
Operator max(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator min(const Shape& shape, DType type, const Axes& axes, const Target& target);

/// For floats. The variance is centred, and divides by the number of elements.
Operator mean(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator var(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator logsumexp(const Shape& shape, DType type, const Axes& axes, const Target& target);

/// An i64 position. NaN comes first, ties go to the lowest position, and an empty axis is an error.
Operator argmax(const Shape& shape, DType type, int axis, const Target& target);
Operator argmin(const Shape& shape, DType type, int axis, const Target& target);

Operator cumsum(const Shape& shape, DType type, int axis, const Target& target);

/// Over the last axis. The inputs are x, the scale and, for layer norm, the bias.
Operator layer_norm(const Shape& shape, DType type, double epsilon, const Target& target);
Operator rms_norm(const Shape& shape, DType type, double epsilon, const Target& target);

}  // namespace warpfold::ops
