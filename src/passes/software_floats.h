// Conversions and functions that no back end is asked for, written in operations that all have.
#pragma once

#include "ir/expr.h"

namespace warpfold::passes {

/// To f32, and from it.
Expr widen_fp8(const Expr& x);
Expr narrow_to_fp8(DType type, const Expr& x);

/// Of f32 or f64.
Expr software_exp2(const Expr& x);
Expr software_expm1(const Expr& x);
Expr software_log1p(const Expr& x);

}  // namespace warpfold::passes
