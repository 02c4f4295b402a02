#pragma once

#include "warpfold/tensor.h"

namespace warpfold::ops {

/// The definition of the softmax of `x` along `axis`, or of its logarithm. Throws InputError for a
/// bad axis or type.
Tensor softmax_of(const Tensor& x, int axis, bool logarithm);

}  // namespace warpfold::ops
