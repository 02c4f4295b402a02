// Functions that the expression language lacks, built from those that it has. They take f32 or f64,
// and are within a few ulp.
#pragma once

#include "warpfold/expr.h"

namespace warpfold::graph::onnx {

Expr softplus(const Expr& x);
Expr atan(const Expr& x);
Expr asin(const Expr& x);
Expr acos(const Expr& x);
Expr sinh(const Expr& x);
Expr cosh(const Expr& x);
Expr asinh(const Expr& x);
Expr acosh(const Expr& x);
Expr atanh(const Expr& x);
/// Exact, and with the sign of `x`.
Expr fmod(const Expr& x, const Expr& y);
/// The exponent's parity gives the sign, even where a float cannot hold the exponent.
Expr power_by_integer(const Expr& x, const Expr& exponent);
/// For integers. It wraps, and truncates the fraction that a negative exponent gives.
Expr whole_power(const Expr& base, const Expr& exponent);

}  // namespace warpfold::graph::onnx
