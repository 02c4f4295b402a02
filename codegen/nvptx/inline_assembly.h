#pragma once

#include "codegen/llvm/module.h"

namespace warpfold::codegen::nvptx {

/// An LlvmTarget::special_call for the calls of codegen/nvidia/inline_ptx.h.
llvm::Value* inline_assembly(llvm::IRBuilderBase& b, const std::string& name, llvm::Type* result,
                             std::span<llvm::Value* const> args);

}  // namespace warpfold::codegen::nvptx
