#pragma once

#include <vector>

#include "codegen/rocm/chips.h"
#include "ir/target_info.h"

namespace warpfold::codegen::rocm {

// Calls that the rules make and the back end emits itself.
inline constexpr const char* poison_call = "poison";
inline constexpr const char* release_call = "release_shared";
inline constexpr const char* acquire_call = "acquire_shared";

/// Of the functions in AMD's math library.
inline constexpr const char* ocml_prefix = "__ocml_";

ir::IntrinsicRules rules(const Family& family, int warp_size);
/// Whether the rules may call this AMDGPU intrinsic on these chips.
bool has_intrinsic(const Family& family, std::string_view name);
std::vector<ir::TargetInfo::WarpReduction> warp_reductions(int warp_size);

}  // namespace warpfold::codegen::rocm
