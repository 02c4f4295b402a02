// CUDA source through clang, which unlike NVRTC will show its LLVM module.
#pragma once

#include <string>

#include "codegen/nvidia/chips.h"
#include "codegen/nvidia/toolkit.h"

namespace warpfold::codegen::cuda {

/// The text of the optimised module, with libdevice linked in. Uses the program in WARPFOLD_CLANG
/// if that is set, and throws Error if there is no clang.
std::string run_clang(const nvidia::Toolkit& toolkit, const std::string& source,
                      const nvidia::Chip& chip);

}  // namespace warpfold::codegen::cuda
