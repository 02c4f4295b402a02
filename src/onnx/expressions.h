// Numbers and their types, as the converters' formulas need them.
#pragma once

#include <optional>

#include "tensor/index.h"
#include "tensor/shapes.h"
#include "warpfold/tensor.h"

namespace warpfold::graph::onnx {

using tensor::element_count;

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
Expr clamp(const Expr& x, const Expr& low, const Expr& high);
/// An index read from a tensor, which counts from the end if it is negative.
Expr from_end(const Expr& index, const Expr& size);

}  // namespace warpfold::graph::onnx
