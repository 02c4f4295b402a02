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

struct OutputShapes {
  Device device;
  std::vector<std::vector<std::int64_t>> shapes;
};
/// Throws InputError if the inputs do not settle them.
OutputShapes output_shapes(const Plan& plan, std::span<const Argument> inputs);

/// Every argument, in the plan's order.
std::vector<Argument> with_outputs(const Plan& plan, std::span<const Argument> inputs,
                                   std::span<const Array> outputs);

/// A view of a tensor argument's memory, which keeps `owner` alive.
Array view_of(const Argument& tensor, const std::shared_ptr<void>& owner = {});

}  // namespace warpfold::runtime
