#pragma once

#include <string>

#include "warpfold/tensor.h"

namespace warpfold::tensor {

bool same_size(const Expr& a, const Expr& b);
Shape simplified(Shape shape);
/// The product of the sizes, simplified.
Expr element_count(const Shape& shape);
/// "[batch, 1000]".
std::string text_of(const Shape& shape);

}  // namespace warpfold::tensor
