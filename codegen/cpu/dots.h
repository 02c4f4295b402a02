// x86's instructions for Op::dot.
#pragma once

#include <span>

#include "codegen/llvm/module.h"

namespace warpfold::codegen::cpu {

/// `args` are the sum and the two words, with any number of lanes.
llvm::Value* emit_dot(llvm::IRBuilderBase& b, std::span<llvm::Value* const> args, int vector_bytes,
                      bool has_vnni);

}  // namespace warpfold::codegen::cpu
