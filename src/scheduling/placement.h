// Whether each stage may be computed where the schedule puts it.
#pragma once

#include <vector>

#include "ir/target_info.h"
#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// The outermost stage of the kernel that computes `node`.
const Node& root_of(const Graph& graph, const Node& node);

/// Substitutes inlined stages into their readers, and drops them and any stage left unread.
void inline_stages(Graph& graph);

/// The first loop that a reduction's or scan's accumulators live outside of.
std::size_t first_accumulating_loop(const Node& node);

/// For an output that is computed inside the kernel `root`: the read through which `root` meets
/// each of its elements, and beside which it is stored. Undefined if there is none.
Expr covering_read(const Node& output, const Node& root);

/// Throws ScheduleError for a stage that its readers cannot reach, or loops that cannot be lowered.
/// Without a target, loops for any target pass.
void check_placement(const Graph& graph, const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
