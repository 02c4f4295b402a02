#pragma once

#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// Gives each reduction or scan that runs across blocks the extra kernels that combine the blocks'
/// results, in a fixed order.
void split_across_blocks(Graph& graph);

}  // namespace warpfold::scheduling
