// Products of quantised values.
#pragma once

#include "schedules/automatic/automatic.h"
#include "schedules/automatic/products/match.h"

namespace warpfold::ops {

/// Redefines each product or convolution of quantised values as one of their codes, in types that
/// the target multiplies, wherever the zeros and the scales are the same for a whole sum.
void multiply_codes(const Context& context);

/// For a CPU, and scales that change from one block of the depth to the next: sums each block in
/// integers, and scales that. Returns false, and changes nothing, if the product is no such one.
bool try_tile_blocks(const Context& context, const Tensor& result, MatchedProduct product);

}  // namespace warpfold::ops
