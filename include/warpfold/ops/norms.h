#pragma once

#include "warpfold/compile.h"

namespace warpfold::ops {

/// Over the last axis. The inputs are x, the scale and, for layer norm, the bias.
Operator layer_norm(const Shape& shape, DType type, double epsilon, const Target& target);
Operator rms_norm(const Shape& shape, DType type, double epsilon, const Target& target);

}  // namespace warpfold::ops
