// Operations on complex numbers, written out over their parts.
#pragma once

#include "ir/expr.h"

namespace warpfold::ir {

/// `op` is add, sub, mul or div, and at least one operand is complex.
Expr complex_arithmetic(Op op, const Expr& a, const Expr& b);
Expr magnitude(const Expr& z);
Expr complex_exp(const Expr& z);

}  // namespace warpfold::ir
