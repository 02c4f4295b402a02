// A program as CUDA C++.
#pragma once

#include <string>

#include "codegen/nvidia/chips.h"
#include "ir/program.h"

namespace warpfold::codegen::cuda {

/// `program` has been through the pipeline. The source includes no header, as each would double
/// NVRTC's time. With `numbered`, #line gives every line the number of its statement.
std::string source_of(const ir::Program& program, const nvidia::Chip& chip, bool numbered = false);

}  // namespace warpfold::codegen::cuda
