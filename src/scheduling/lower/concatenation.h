// An output that only joins the results of other kernels needs no kernel of its own.
#pragma once

#include "scheduling/lower/memory.h"

namespace warpfold::scheduling {

/// If `output` is such a concatenation, and nothing else reads its parts, gives each part its place
/// in the output's buffer and returns true.
bool store_parts_in_place(const Graph& graph, const Node& output, Globals& globals);

}  // namespace warpfold::scheduling
