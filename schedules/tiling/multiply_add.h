#pragma once

#include "warpfold/expr.h"
#include "warpfold/target.h"

namespace warpfold::ops {

/// `a * b + c` for a formula that is right with one rounding or two: whichever is faster.
inline Expr multiply_add(const Expr& a, const Expr& b, const Expr& c, const Target& target) {
  return target.has_fma() ? fma(a, b, c) : a * b + c;
}

}  // namespace warpfold::ops
