// f32 math as plain arithmetic, for targets whose own library is slow or not accurate enough.
#pragma once

#include "ir/expr.h"

namespace warpfold::codegen {

/// Rewrites an f32 exp, fast_exp, log, tanh or erf of any number of lanes. Returns any other node
/// as it is. `has_ldexp` says that `llvm.ldexp` is an instruction; the results are the same.
Expr portable_math(const Expr& e, bool has_fma, bool has_ldexp = false);

}  // namespace warpfold::codegen
