#pragma once

#include "onnx/call.h"

namespace warpfold::graph::onnx {

struct Sampling {
  enum class Mode : std::uint8_t { nearest, linear, cubic };
  /// What lies beyond the image. A mirror is at the last cell's edge, or at its centre.
  enum class Outside : std::uint8_t { zeros, border, mirror_at_edge, mirror_at_centre };

  Mode mode = Mode::linear;
  Outside outside = Outside::zeros;
};

/// The value of `x` between its cells. `plane` indexes its leading axes, and `at` has a float for
/// each of the others. The result has the type of those.
Expr sample(const Tensor& x, const Index& plane, const Tuple& at, Sampling how);

}  // namespace warpfold::graph::onnx
