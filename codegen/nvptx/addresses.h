#pragma once

#include "codegen/llvm/module.h"

namespace warpfold::codegen::nvptx {

/// Computes the address of each guarded load before its branch, so that the accesses of a row share
/// their arithmetic. LLVM shares nothing between sibling branches, and ptxas runs both predicated.
void hoist_addresses(llvm::Module& module);

}  // namespace warpfold::codegen::nvptx
