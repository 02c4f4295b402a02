#pragma once

#include "warpfold/compile.h"

namespace warpfold::ops {

/// For f16, bf16, f32 and f64. In f32 the error is at most 2e-5 relative plus 1e-37. A row of all
/// -inf, or with +inf or NaN, gives NaN.
Operator softmax(const Shape& shape, DType type, int axis, const Target& target);
Operator log_softmax(const Shape& shape, DType type, int axis, const Target& target);

}  // namespace warpfold::ops
