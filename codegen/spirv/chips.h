// Intel's chips, and the portable target that any OpenCL driver finishes.
#pragma once

#include <optional>
#include <string>

#include "ir/target_info.h"

namespace warpfold::codegen::spirv {

/// Backend::describe. With a warp size and no arch it is the portable target, whose arch is empty.
ir::TargetInfo describe(std::string arch, std::optional<int> warp_size);

bool runs_on(const ir::TargetInfo& target, const DeviceInfo& device);

}  // namespace warpfold::codegen::spirv
