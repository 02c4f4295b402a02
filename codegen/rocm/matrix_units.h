// MFMA and WMMA.
#pragma once

#include "codegen/llvm/module.h"
#include "codegen/rocm/chips.h"

namespace warpfold::codegen::rocm {

std::vector<ir::MatrixUnit> matrix_units(const Chip& chip, int warp_size);

/// Emits the instruction of one of those units, or returns null if `name` is none of theirs.
llvm::Value* multiply(const std::vector<ir::MatrixUnit>& units, llvm::IRBuilderBase& b,
                      const std::string& name, llvm::Type* result,
                      std::span<llvm::Value* const> args);

}  // namespace warpfold::codegen::rocm
