#pragma once

#include <functional>
#include <vector>

#include "warpfold/runtime.h"

namespace warpfold::cli {

/// Samples of the milliseconds that `call` takes once warm, in ascending order. A GPU's are timed
/// by events on its default stream.
std::vector<double> time_calls(Device device, const std::function<void()>& call);

}  // namespace warpfold::cli
