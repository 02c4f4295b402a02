// DPAS, through the functions of cl_intel_subgroup_matrix_multiply_accumulate.
#pragma once

#include "codegen/llvm/module.h"

namespace warpfold::codegen::spirv {

/// For a chip whose unit takes sub-groups of this size, which is 8 or 16.
std::vector<ir::MatrixUnit> matrix_units(int warp_size);

/// Emits the instruction of one of those units, or returns null if `name` is none of theirs.
llvm::Value* multiply(const std::vector<ir::MatrixUnit>& units, llvm::IRBuilderBase& b,
                      const std::string& name, llvm::Type* result,
                      std::span<llvm::Value* const> args);

}  // namespace warpfold::codegen::spirv
