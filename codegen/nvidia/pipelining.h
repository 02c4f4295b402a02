// Keeping a double-buffered loop's loads early.
#pragma once

#include <set>

#include "ir/program.h"

namespace warpfold::codegen::nvidia {

/// The global buffers that stores marked `ahead` copy from. They must not
/// be declared read-only: ptxas moves such loads past the barrier, to just before their use.
std::set<ir::Buffer> loaded_ahead(const ir::Function& function);

}  // namespace warpfold::codegen::nvidia
