// The GPU schedule of a scatter that updates a few elements of a tensor in place, as an append to a
// cache does.
#pragma once

#include "schedules/automatic/automatic.h"
#include "schedules/automatic/stages.h"

namespace warpfold::ops {

/// Gives each update threads of its own, and places the stage. False if it is no such scatter.
bool try_spread_updates(const Context& context, Stages& stages, const scheduling::Node& root);

}  // namespace warpfold::ops
