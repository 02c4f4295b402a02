#include "onnx/expressions.h"

#include <algorithm>
#include <cmath>

#include "tensor/definition.h"

namespace warpfold::graph::onnx {

Index part(const Index& list, std::size_t begin, std::size_t end) {
  const auto at = [&](std::size_t i) {
    return list.begin() + static_cast<std::ptrdiff_t>(std::min(i, list.size()));
  };
  return {at(std::min(begin, end)), at(end)};
}

Index joined(Index first, const Index& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Index replaced(Index list, int axis, const Expr& item) {
  list.at(axis) = item;
  return list;
}

Index inserted(Index list, int axis, const Expr& item) {
  list.insert(list.begin() + axis, item);
  return list;
}

Index without(Index list, int axis) {
  list.erase(list.begin() + axis);
  return list;
}

Expr product(const Shape& shape) {
  Expr result;
  for (const Expr& size : shape) result = result.defined() ? result * size : size;
  return result.defined() ? result : 1;
}

Expr flatten(const Index& index, const Shape& shape) {
  Expr result;
  for (std::size_t i = 0; i < index.size(); ++i) {
    if (shape[i].constant() != 1)
      result = result.defined() ? result * shape[i] + index[i] : index[i];
  }
  return result.defined() ? result : 0;
}

Index unflatten(Expr position, const Shape& shape) {
  Index index(shape.size(), 0);
  std::size_t first = 0;
  while (first < shape.size() && shape[first].constant() == 1) ++first;
  for (std::size_t i = shape.size(); i-- > first;) {
    if (shape[i].constant() == 1) continue;
    index[i] = i == first ? position : position % shape[i];
    position = position / shape[i];
  }
  return index;
}

Expr from_end(const Expr& index, const Expr& size) {
  const Expr i = cast(index_type, index);
  return select(i < 0, i + size, i);
}

Expr number(DType type, double value) { return ir::real_constant(type, value); }

bool is_whole(double value) { return value == std::floor(value) && std::abs(value) < 0x1p62; }

std::optional<Expr> literal_of(const Tensor& x) {
  if (x.definition()->is_input()) return std::nullopt;
  const Expr& value = x.definition()->body.at(x.component());
  return value->op == ir::Op::constant ? std::optional(value) : std::nullopt;
}

DType wide_type(DType type) { return type.is_float() && type.bits < 32 ? f32 : type; }

Expr widen(const Expr& x) { return wide_type(x.type()) == x.type() ? x : cast(f32, x); }

DType real_type(DType type) {
  return type.is_float() ? wide_type(type) : type.bits < 32 ? f32 : f64;
}

}  // namespace warpfold::graph::onnx
