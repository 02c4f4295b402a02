// Indices and numbers, as the converters' formulas need them.
#pragma once

#include <optional>

#include "tensor/index.h"
#include "warpfold/tensor.h"

namespace warpfold::graph::onnx {

/// Items `begin` to `end - 1`, or to the last.
Index part(const Index& list, std::size_t begin, std::size_t end = -1);
Index joined(Index first, const Index& second);
Index replaced(Index list, int axis, const Expr& item);
Index inserted(Index list, int axis, const Expr& item);
Index without(Index list, int axis);
Expr product(const Shape& shape);
/// A row-major position, and its inverse.
Expr flatten(const Index& index, const Shape& shape);
Index unflatten(Expr position, const Shape& shape);

/// A number of exactly this type.
Expr number(DType type, double value);
/// Whether integer arithmetic can take an attribute as it is.
bool is_whole(double value);
/// The constant that every element of `x` is defined as, if it is that simple.
std::optional<Expr> literal_of(const Tensor& x);
/// 16-bit floats as f32, in which formulas of several steps are worked out.
DType wide_type(DType type);
Expr widen(const Expr& x);
/// The float in which a formula that is not whole is worked out, for operands of this type.
DType real_type(DType type);
/// An index read from a tensor, which counts from the end if it is negative.
Expr from_end(const Expr& index, const Expr& size);

}  // namespace warpfold::graph::onnx
