#pragma once

#include "ir/expr.h"

namespace warpfold::arith {

/// The value of an operation on constants, or `e` itself. Float operations whose last bit depends
/// on the target are left alone.
Expr fold(const Expr& e);

}  // namespace warpfold::arith
