// The two ways to run a scatter in time linear in its updates: in place, or as a reduction over
// updates that were sorted by destination.
#pragma once

#include <vector>

#include "ir/target_info.h"
#include "scheduling/axes.h"

namespace warpfold::scheduling {

/// The stage's own axes that its updates are sent along, and the others.
std::vector<Var> scattered_axes(const Node& node);
std::vector<Var> unscattered_axes(const Node& node);

/// The stage that a scatter can be inlined into: its only reader, if that has no schedule yet and
/// maps it element by element. Otherwise null.
const Node* elementwise_reader(const Graph& graph, const Node& scatter);
void inline_scatter(Graph& graph, Node& scatter);

/// Makes an ordinary reduction of each scatter whose loops do not let one thread apply an element's
/// updates in turn, and adds the stages that sort its updates. `target` may be null.
void sort_updates(Graph& graph, const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
