// Reducers that do two passes' work in one, for rows that would be read from memory again.
#pragma once

#include "warpfold/tensor.h"

namespace warpfold::ops {

/// Over (peak, sum of exp(x - peak)). Equal peaks are not subtracted, as they may be infinite.
Reducer shifted_exponentials(DType type);

}  // namespace warpfold::ops
