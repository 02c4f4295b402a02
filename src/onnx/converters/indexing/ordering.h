// Sorting and filtering, for operators whose results' sizes depend on the data.
#pragma once

#include "onnx/call.h"

namespace warpfold::graph::onnx {

/// The positions, in order, from 0 to `count - 1` at which `holds`. Their number is a run-time
/// size.
Tensor positions_where(const Call& c, const Expr& count,
                       const std::function<Expr(const Expr&)>& holds);

/// The i64 positions of the elements in their order along an axis. Equal ones keep their order, and
/// NaN is the largest.
Tensor order_of(const Call& c, const Tensor& x, int axis, bool descending);

/// The shape for an operator that is called on a tensor of this one: each size that is not a
/// constant is a Var of its own.
Shape operator_shape(const Shape& shape);

}  // namespace warpfold::graph::onnx
