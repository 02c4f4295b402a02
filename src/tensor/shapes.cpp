#include "tensor/shapes.h"

namespace warpfold::tensor {

std::string text_of(const Shape& shape) {
  std::string text;
  for (const Expr& size : shape) text += (text.empty() ? "" : ", ") + size.to_string();
  return "[" + text + "]";
}

}  // namespace warpfold::tensor
