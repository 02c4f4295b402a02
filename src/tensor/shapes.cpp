#include "tensor/shapes.h"

#include "arith/simplify.h"

namespace warpfold::tensor {

bool same_size(const Expr& a, const Expr& b) {
  if (a.constant() && b.constant()) return a.constant() == b.constant();
  return ir::equal(a, b) || ir::is_constant(arith::simplify(a - b), 0);
}

Shape simplified(Shape shape) {
  for (Expr& size : shape) size = arith::simplify(size);
  return shape;
}

Expr element_count(const Shape& shape) {
  Expr count = 1;
  for (const Expr& size : shape) count = count * size;
  return arith::simplify(count);
}

std::string text_of(const Shape& shape) {
  std::string text;
  for (const Expr& size : shape) text += (text.empty() ? "" : ", ") + size.to_string();
  return "[" + text + "]";
}

}  // namespace warpfold::tensor
