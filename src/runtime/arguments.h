// Checks a call's arguments against a plan and lays them out in its slots.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/plan.h"

namespace warpfold::runtime {

struct Binding {
  Device device;       ///< Of all the tensors.
  bool empty = false;  ///< There are outputs, and none has an element.
};

/// Fills all of `slots`, or throws InputError.
Binding bind_arguments(const Plan& plan, std::span<const Argument> arguments, std::int64_t* slots);

/// The same for every argument but the outputs, whose sizes can then be evaluated.
Binding bind_inputs(const Plan& plan, std::span<const Argument> inputs, std::int64_t* slots);

}  // namespace warpfold::runtime
