#pragma once

#include <string>

#include "codegen/llvm/module.h"
#include "codegen/rocm/chips.h"

namespace warpfold::codegen::rocm {

LlvmTarget llvm_target(const Chip& chip, int warp_size);

/// Gives the shared buffers the addresses of lay_out_shared. A code object does not say where LLVM
/// would have put them, and the checker must know.
void place_shared(llvm::Module& module, const ir::Program& program);

/// Tells the checker which loads lost their line when they were hoisted, and so may go unused.
void mark_hoisted_loads(llvm::Module& module);

/// Turns an object file into the shared object that HIP loads.
std::string link_code_object(const std::string& object);

}  // namespace warpfold::codegen::rocm
