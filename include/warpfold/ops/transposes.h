#pragma once

#include <vector>

#include "warpfold/compile.h"

namespace warpfold::ops {

/// Axis `i` of the output is axis `axes[i]` of the input. No axes at all reverses their order.
Operator transpose(const Shape& shape, DType type, const std::vector<int>& axes,
                   const Target& target);

/// Half the sum of a matrix and its adjoint, for floats and complex numbers. Leading axes are a
/// batch.
Operator symmetrize(const Shape& shape, DType type, const Target& target);

}  // namespace warpfold::ops
