#pragma once

#include <string>
#include <vector>

#include "ir/program.h"
#include "warpfold/target.h"

namespace warpfold::driver {

/// A note for each barrier that the passes add to `program`, which is IR text as it was parsed.
std::vector<std::string> added_barriers(ir::Program program, const Target& target);

}  // namespace warpfold::driver
