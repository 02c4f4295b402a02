// What the converters of layers share with each other, and with the quantised ones.
#pragma once

#include "onnx/call.h"
#include "schedules/tiling/rows.h"

namespace warpfold::graph::onnx {

using ops::reduce_axes;
using ops::Rows;

/// A stage with one element a row. `reduce` takes the element that the reduction is at.
inline Tensor reduce_rows(const Call& c, const Rows& rows, const Body& reduce) {
  return c.compute(rows.row_shape(), [&](const Index& row) { return reduce(rows.element(row)); });
}

/// By NumPy's rules: vectors too, and leading axes that broadcast. The result is of the type
/// `result`, or else of the operands'.
Tensor matmul(const Call& c, const Tensor& a, const Tensor& b, std::optional<DType> result = {});

inline const std::string window_attributes =
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER kernel_shape pads strides ";

/// With the call's attributes, and a bias unless that is undefined.
Tensor convolve(const Call& c, const Tensor& x, const Tensor& weights, const Tensor& bias);

}  // namespace warpfold::graph::onnx
