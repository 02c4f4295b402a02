// Intel's machine code is not emulated. For SPIR-V, the LLVM module that it is made from is
// compiled for the host instead, with a call to the checker in place of each access, barrier and
// shuffle.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "codegen/emulator/image.h"

namespace warpfold::codegen::emulator::spirv {

/// Every parameter of these kernels has 8 bytes, and their grids and blocks have one axis.
std::unique_ptr<Image> load_bitcode(const std::string& bitcode,
                                    const std::vector<std::string>& kernels, std::string arch,
                                    int warp_size);

}  // namespace warpfold::codegen::emulator::spirv
