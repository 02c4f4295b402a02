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

}  // namespace warpfold::graph::onnx
