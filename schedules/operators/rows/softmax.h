#pragma once

#include "schedules/tiling/rows.h"

namespace warpfold::ops {

/// The definition of the softmax of `x` along `axis`, or of its logarithm. Throws InputError for a
/// bad axis or type.
Tensor softmax_of(const Tensor& x, int axis, bool logarithm);

/// The first stages of a softmax, in f32 or f64: each row's maximum, and `exp(x - peak)`.
struct Exponentials {
  Exponentials(const Rows& rows, const Tensor& x);

  Tensor peak, e;
};

}  // namespace warpfold::ops
