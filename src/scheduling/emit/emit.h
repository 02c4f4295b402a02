#pragma once

#include "scheduling/lower/memory.h"

namespace warpfold::scheduling {

/// Writes one kernel's nests out as statements.
ir::Function emit_kernel(const KernelNests& kernel, Globals& globals, const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
