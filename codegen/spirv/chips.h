// Intel's chips, and the portable target that any OpenCL driver finishes.
#pragma once

#include <optional>
#include <string>

#include "ir/target_info.h"

namespace warpfold::codegen::spirv {

/// The arch that assumes only what every Intel GPU has.
inline constexpr const char* any_intel_gpu = "intel";

/// Without an arch it is the portable target, whose arch is empty. A PCI id is `any_intel_gpu`.
ir::TargetInfo describe(std::string arch, std::optional<int> warp_size);

/// Whether ocloc makes the arch's binaries. Otherwise the device's driver compiles SPIR-V.
bool is_named_chip(const std::string& arch);

bool runs_on(const ir::TargetInfo& target, const DeviceInfo& device);

}  // namespace warpfold::codegen::spirv
