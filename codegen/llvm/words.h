// Finds the vectors that an Op::pack puts side by side.
#pragma once

#include <vector>

#include "ir/expr.h"

namespace warpfold::codegen {

/// Whether each of these is a load of the element after that of the one before, in every lane.
bool are_adjacent_loads(const std::vector<Expr>& parts);

/// One vector that has a lane of each part in turn. Undefined unless the parts do the same work on
/// adjacent loads, which then become one.
Expr interleaved(const std::vector<Expr>& parts);

}  // namespace warpfold::codegen
