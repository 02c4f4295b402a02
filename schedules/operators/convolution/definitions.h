// Convolution and pooling as plain definitions, of one stage each.
#pragma once

#include "tensor/index.h"
#include "warpfold/ops/convolution.h"

namespace warpfold::ops {

/// The inverse of in_layout().
Index logical(Index stored, Layout layout);

/// `x` and the result are stored in the layouts that the options name. Each throws InputError
/// unless the shapes and options agree.
Tensor conv_of(const Tensor& x, const Tensor& weights, const ConvOptions& options);
Tensor max_pool_of(const Tensor& x, const PoolOptions& options);
Tensor average_pool_of(const Tensor& x, const PoolOptions& options);

}  // namespace warpfold::ops
