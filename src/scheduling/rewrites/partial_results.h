// Cutting a reduction or a scan into a stage of partial results and one that combines them.
#pragma once

#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// A new stage, with the types of its body.
Node make_node(tensor::Definition definition);
/// Each of a stage's values at those axes.
Tuple read_all(const Key& key, const std::vector<Var>& axes);
/// The splits and fuses of the axes that the stage does not reduce or scan along.
std::vector<Relation> independent_relations(const Node& node);
void drop_combining_loops(Node& node);

/// A stage with the loops and the place of `node`, that reduces over every combining loop but
/// `kept`, which is its last axis. Errors say that `action` failed.
Node partial_results(const Node& node, const Loop& kept, const std::string& action);
/// Makes `node` combine the results of `partial`, along a plain loop.
void combine_partials(Node& node, const Node& partial);

/// Gives each reduction or scan that runs across blocks the extra kernels that combine the blocks'
/// results, in a fixed order.
void split_across_blocks(Graph& graph);

}  // namespace warpfold::scheduling
