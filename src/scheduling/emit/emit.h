// Writes the statements of a kernel.
#pragma once

#include "scheduling/lower/memory.h"

namespace warpfold::scheduling {

/// The kernel of any stage but a scatter, with the stages that are computed inside it.
ir::Function emit_kernel(const KernelNests& kernel, Globals& globals, const ir::TargetInfo* target);

/// The kernel of a scatter that runs in place.
ir::Function emit_scatter(Node node, const arith::Facts& facts, const ir::ExprSet& scalars,
                          Globals& globals, const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
