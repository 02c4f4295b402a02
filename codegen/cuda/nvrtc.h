// NVIDIA's run-time compiler, opened from the chosen toolkit.
//
// NVRTC asks the loader for its builtins by name alone, so a process has one copy of each version
// of them. If another library, such as PyTorch, has loaded that copy from elsewhere, the NVRTC that
// came with it serves in place of the toolkit's: the same version, and a pair that belongs
// together.
#pragma once

#include <string>

#include "codegen/nvidia/toolkit.h"

namespace warpfold::codegen::cuda {

struct Compiled {
  std::string ptx;
  std::string cubin;
  std::string report;  ///< The assembler's.
};

/// Without `assemble` it stops at PTX. With `lines`, the PTX says which line each instruction is
/// from.
Compiled run_nvrtc(const nvidia::Toolkit& toolkit, const std::string& source,
                   const std::string& arch, bool assemble, bool lines = false);

/// Its version and folder. Throws Error unless it is ready to compile.
std::string describe_nvrtc(const nvidia::Toolkit& toolkit);

/// Changes when NVRTC or its builtins do. Loads neither.
std::string nvrtc_stamp(const nvidia::Toolkit& toolkit);

}  // namespace warpfold::codegen::cuda
