// The intrinsic rules that are inline PTX, and so the same for both back ends.
#pragma once

#include "codegen/nvidia/chips.h"

namespace warpfold::codegen::nvidia {

/// All but `expression` and `barrier`.
ir::IntrinsicRules common_rules(const Chip& chip);

}  // namespace warpfold::codegen::nvidia
