// Checks that only IR text needs, since lowering never makes these mistakes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/program.h"
#include "warpfold/target.h"

namespace warpfold::driver {

/// The program, before any pass, with a huge number of the given sign as the result of each shuffle
/// from a lane past the end of the block. Nothing if it has no such shuffle. The passes pad a block
/// to whole warps with copies of its threads, so that lane's value would otherwise look harmless.
std::optional<ir::Program> poison_absent_lanes(ir::Program program, int warp_size, bool negative);

/// A note for each barrier that the passes add to `program`, which is IR text as it was parsed.
std::vector<std::string> added_barriers(ir::Program program, const Target& target);

}  // namespace warpfold::driver
