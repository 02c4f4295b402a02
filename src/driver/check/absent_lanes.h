// The passes pad a block to whole warps with mirrors of its threads, so a shuffle from a lane that
// the text does not have gives a harmless-looking value. The checker must see through that.
#pragma once

#include <optional>

#include "ir/program.h"

namespace warpfold::driver {

/// The program, before any pass, with a huge number of the given sign as the result of each
/// exchange whose source is past the end of the block. Nothing if no exchange can have one.
std::optional<ir::Program> poison_absent_lanes(ir::Program program, int warp_size, bool negative);

}  // namespace warpfold::driver
