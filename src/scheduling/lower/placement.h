// Whether each stage may be computed where the schedule puts it.
#pragma once

#include <vector>

#include "ir/target_info.h"
#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// The outermost stage of the kernel that computes `node`.
const Node& root_of(const Graph& graph, const Node& node);

void inline_into(Node& reader, const Node& node);
/// Substitutes inlined stages into their readers, and drops them and any stage left unread.
void inline_stages(Graph& graph);

/// The outermost loop across which a reduction's or scan's accumulators are live.
std::size_t first_accumulating_loop(const Node& node);
/// Whether the reader needs the tensor before or after those loops, not only inside them.
bool reads_outside_accumulation(const Node& reader, const Key& tensor);

/// For an output that is computed inside the kernel `root`: a read in the body of `root` that
/// visits each of its elements, beside which the output can be stored. Undefined if there is none,
/// as when only a reduction's operands read it.
Expr covering_read(const Node& output, const Node& root);

/// For an output with no such read, whose shape begins that of `root`: the read that would be one.
Expr sibling_read(const Node& output, const Node& root);
/// Adds that read to the body of each kernel that hosts such an output, as a value that is dropped.
void tie_outputs(Graph& graph);

/// Throws ScheduleError for a stage that its readers cannot reach, or loops that cannot be lowered.
/// Without a target, loops for any target pass.
void check_placement(const Graph& graph, const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
