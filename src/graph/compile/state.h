// Stores the next value of each tensor of a model's state where the last one was.
#pragma once

#include "graph/passes/passes.h"

namespace warpfold::graph {

/// Has the nodes write each next value straight over the old one wherever nothing can then read the
/// wrong one, and adds a copy at the end for the others. Afterwards the state is among the inputs
/// alone.
void update_state_in_place(Graph& graph, ValueMap<Place>& places, const Target& target);

}  // namespace warpfold::graph
