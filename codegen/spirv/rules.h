// Portable operations as OpenCL's built-in functions.
#pragma once

#include "ir/target_info.h"

namespace warpfold::codegen::spirv {

ir::IntrinsicRules rules();

/// A call to a function of OpenCL C on 32-bit scalars, which LLVM knows by its mangled name.
Expr builtin(std::string_view name, DType type, std::vector<Expr> args);

}  // namespace warpfold::codegen::spirv
