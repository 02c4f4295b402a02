// Kernels for inference engines.
#pragma once

#include <cstdint>

#include "warpfold/compile.h"

namespace warpfold::ops {

/// From x, an i32 length for each row along its last axis, and an f32 scalar: the softmax of
/// `scale * x` over each row's first `length` elements, and zeros after them. It reads nothing past
/// a length. Lengths are clamped to the row. The error is that of softmax.
Operator masked_softmax(const Shape& shape, DType type, const Target& target);

/// From x [columns], i32 weights [rows, columns / 8] and scales [rows, columns / group], to [rows]:
/// the product of x with the matrix `(q - 8) * scale`. Column `8 * w + j` has its q in bits `4 * j`
/// to `4 * j + 3` of word w. `group` is a multiple of 8 that divides `columns`. `type`, which is
/// that of x, the scales and the result, is f16, bf16 or f32; sums are in f32.
Operator int4_matvec(const Expr& rows, std::int64_t columns, std::int64_t group, DType type,
                     const Target& target);

}  // namespace warpfold::ops
