// Loading a stage's values one iteration ahead of their use.
#pragma once

#include "scheduling/lower/memory.h"

namespace warpfold::scheduling {

/// Throws ScheduleError unless the stage is a copy from global memory at a serial loop.
void check_double_buffer(const Graph& graph, const Node& node);

/// Moves the loads of `stage`, the code of `nest`, into registers that are filled an iteration
/// earlier. Appends the first iteration's loads to `before`, and returns the code for the loop.
ir::Block load_ahead(const Nest& nest, ir::Block stage, const Expr& trips, KernelMemory& memory,
                     const arith::Facts& facts, ir::Block& before);

}  // namespace warpfold::scheduling
