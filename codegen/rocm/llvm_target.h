#pragma once

#include <string>

#include "codegen/llvm/module.h"
#include "codegen/rocm/chips.h"

namespace warpfold::codegen::rocm {

LlvmTarget llvm_target(const Chip& chip, int warp_size);

/// Turns an object file into the shared object that HIP loads.
std::string link_code_object(const std::string& object);

}  // namespace warpfold::codegen::rocm
