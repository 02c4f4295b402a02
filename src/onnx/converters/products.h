// The products that the quantised operators share with the plain ones.
#pragma once

#include "onnx/call.h"

namespace warpfold::graph::onnx {

/// By NumPy's rules: vectors too, and leading axes that broadcast. The result is of the type
/// `result`, or else of the operands'.
Tensor matmul(const Call& c, const Tensor& a, const Tensor& b, std::optional<DType> result = {});

inline constexpr const char* window_attributes =
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER kernel_shape pads strides ";

/// With the call's attributes, and a bias unless that is undefined.
Tensor convolve(const Call& c, const Tensor& x, const Tensor& weights, const Tensor& bias);

}  // namespace warpfold::graph::onnx
