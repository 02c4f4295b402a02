// The container that the CUDA driver is given. With a cubin alone, a kernel would run only on one
// family of chips; with its PTX beside it, the driver compiles that for any later chip.
#pragma once

#include <string>
#include <string_view>

#include "codegen/nvidia/chips.h"

namespace warpfold::codegen::nvidia {

/// An uncompressed fatbin of `cubin` and the `ptx` that it was assembled from.
std::string make_fatbin(const Chip& chip, std::string_view cubin, std::string_view ptx);

}  // namespace warpfold::codegen::nvidia
