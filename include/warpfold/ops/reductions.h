#pragma once

#include "warpfold/compile.h"

namespace warpfold::ops {

/// The axes to reduce, which the output drops. Negative ones count from the end.
using Axes = std::vector<int>;

/// For any type. f16 and bf16 accumulate in f32. As in NumPy, signed integers and bools give an
/// i64, and unsigned integers a u64.
Operator sum(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator prod(const Shape& shape, DType type, const Axes& axes, const Target& target);
/// NaN if any element is.
Operator max(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator min(const Shape& shape, DType type, const Axes& axes, const Target& target);
/// A bool: whether any element, or each, differs from zero.
Operator any(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator all(const Shape& shape, DType type, const Axes& axes, const Target& target);

/// For floats. The variance is centred, and divides by the number of elements.
Operator mean(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator var(const Shape& shape, DType type, const Axes& axes, const Target& target);
Operator logsumexp(const Shape& shape, DType type, const Axes& axes, const Target& target);

/// An i64 position. NaN comes first, ties go to the lowest position, and an empty axis is an error.
Operator argmax(const Shape& shape, DType type, int axis, const Target& target);
Operator argmin(const Shape& shape, DType type, int axis, const Target& target);

/// Its type is that of `sum`.
Operator cumsum(const Shape& shape, DType type, int axis, const Target& target);

/// h[t] = a[t] * h[t - 1] + b[t] along `axis`, for floats. The parameters are a, b and h, and the
/// state starts at zero. With `initial` they are a, b, that state (without the axis) and h.
Operator linear_recurrence(const Shape& shape, DType type, int axis, const Target& target,
                           bool initial = false);

}  // namespace warpfold::ops
