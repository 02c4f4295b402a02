// Tensor cores: mma.sync, ldmatrix and wgmma.
#pragma once

#include "codegen/nvidia/chips.h"

namespace warpfold::codegen::nvidia {

void add_matrix_units(const Chip& chip, ir::TargetInfo& target);
ir::GroupRules group_rules();

}  // namespace warpfold::codegen::nvidia
