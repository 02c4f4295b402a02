#pragma once

#include <string>

#include "warpfold/tensor.h"

namespace warpfold::tensor {

/// "[batch, 1000]".
std::string text_of(const Shape& shape);

}  // namespace warpfold::tensor
