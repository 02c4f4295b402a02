// Indices and shapes as lists of expressions.
#pragma once

#include <vector>

#include "warpfold/tensor.h"

namespace warpfold {

/// The position of an element: one expression for each of its tensor's axes.
using Index = std::vector<Expr>;

/// Items `begin` to `end - 1`, or to the last.
Index part(const Index& list, std::size_t begin, std::size_t end = -1);
Index joined(Index first, const Index& second);
Index replaced(Index list, int axis, const Expr& item);
Index inserted(Index list, int axis, const Expr& item);
Index without(Index list, int axis);

/// A row-major position, and its inverse.
Expr flatten(const Index& index, const Shape& shape);
Index unflatten(Expr position, const Shape& shape);

}  // namespace warpfold
