// LLVM's SPIR-V generator, made safe to use more than once in a process.
#pragma once

#include <string>

#include "codegen/llvm/module.h"

namespace warpfold::codegen::spirv {

/// Lets modules use Intel's shuffles. Hold the result while making one.
[[nodiscard]] std::unique_lock<std::mutex> allow_sub_groups();

/// LlvmModule::emit, from any thread.
std::string generate(LlvmModule module, Format format);

}  // namespace warpfold::codegen::spirv
