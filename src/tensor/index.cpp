#include "tensor/index.h"

#include <algorithm>

namespace warpfold {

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

Expr flatten(const Index& index, const Shape& shape) {
  Expr result;
  for (std::size_t i = 0; i < index.size(); ++i) {
    if (shape[i].constant() == 1) continue;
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

}  // namespace warpfold
