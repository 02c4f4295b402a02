// Timing calls on a device.
#pragma once

#include <functional>

#include "warpfold/runtime.h"

namespace warpfold::runtime {

/// The mean milliseconds of `calls` calls in a row. A GPU's are timed by events on its default
/// stream.
double time_batch(Device device, const std::function<void()>& call, int calls);

}  // namespace warpfold::runtime
