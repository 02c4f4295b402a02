// NVIDIA's run-time compiler, opened from the chosen toolkit.
#pragma once

#include <string>

#include "codegen/nvidia/toolkit.h"

namespace warpfold::codegen::cuda {

struct Compiled {
  std::string ptx;
  std::string cubin;
  std::string report;  ///< The assembler's.
};

/// Without `assemble` it stops at PTX.
Compiled run_nvrtc(const nvidia::Toolkit& toolkit, const std::string& source,
                   const std::string& arch, bool assemble);

/// Such as "13.0". Throws Error unless NVRTC is ready to compile.
std::string nvrtc_version(const nvidia::Toolkit& toolkit);

/// Changes when NVRTC or its builtins do. Loads neither.
std::string nvrtc_stamp(const nvidia::Toolkit& toolkit);

}  // namespace warpfold::codegen::cuda
