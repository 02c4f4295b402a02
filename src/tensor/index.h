#pragma once

#include <vector>

#include "warpfold/expr.h"

namespace warpfold {

/// The position of an element: one expression for each of its tensor's axes.
using Index = std::vector<Expr>;

}  // namespace warpfold
