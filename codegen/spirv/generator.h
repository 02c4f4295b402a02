// LLVM's SPIR-V generator, made safe to use more than once in a process.
#pragma once

#include <string>

#include "codegen/llvm/module.h"

namespace warpfold::codegen::spirv {

/// Lets modules use Intel's shuffles. Call it before making one.
void allow_sub_groups();

/// LlvmModule::emit, from any thread.
std::string generate(LlvmModule module, Format format);

}  // namespace warpfold::codegen::spirv
