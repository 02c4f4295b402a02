// The steps that the quantised operators share. Each is an elementwise stage of its own, in the one
// form from which the compiler recovers products of integers.
#pragma once

#include "onnx/call.h"

namespace warpfold::graph::onnx {

/// An input that must hold i8 or u8.
Tensor bytes(const Call& c, std::size_t input);

/// Reads a scale or a zero point, which is 0 if absent, for an element of a tensor of `shape`. It
/// has one value, one for each position along `axis`, or one for each block along it. In a
/// matrix product it may also have any shape that broadcasts.
Body parameter(const Call& c, std::size_t input, const Shape& shape, std::int64_t axis);

/// `cast(i32, code) - cast(i32, zero)`.
Tensor centred(const Call& c, const Tensor& codes, const Body& zero);
/// The same for an input of `bytes` and one that is its zero point, as a `parameter`.
Tensor centred(const Call& c, std::size_t input, std::size_t zero_input, std::int64_t axis);

/// `cast(f32, centred) * scale`, rounded to `type`.
Tensor scaled(const Call& c, const Tensor& centred, const Body& scale, DType type = f32);

/// Rounds an f32, adds the zero point, and saturates to an integer of 8 or 16 bits.
Expr quantized(DType type, const Expr& scaled, const Expr& zero);

}  // namespace warpfold::graph::onnx
