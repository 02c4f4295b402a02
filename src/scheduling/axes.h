// Arithmetic over a stage's splits and fuses. Every axis here counts from zero.
#pragma once

#include <vector>

#include "scheduling/graph.h"

namespace warpfold::scheduling {

using AxisMap = ir::ExprMap<Expr>;

/// The loops that come from `roots`, in the order that visits the elements row by row.
std::vector<Var> loops_from(const Node& node, std::vector<Var> roots);

/// Replaces the loop at `position` by two plain ones, with these variables.
void split_loop(Node& node, std::size_t position, std::int64_t factor, const Var& outer,
                const Var& inner);
/// Moves the stages and prefetches at one of `host`'s loops to another.
void move_guests(Graph& graph, Node& host, const Var& from, const Var& to);

/// Throws unless an ordered reduction's or a scan's loops visit its elements in order.
void check_order(const Node& node);

// Each of these completes a map as far as the axes already in it allow.

/// From the extents of the definition's axes.
AxisMap extents_of(const Node& node, AxisMap extents);
/// From the values of the loops, or of any axes above them.
AxisMap values_of(const Node& node, AxisMap values, const AxisMap& extents);
/// From the values of the definition's axes: the inverse of values_of.
AxisMap coordinates_of(const Node& node, AxisMap values, const AxisMap& extents);

/// The condition that the loops that come from `roots` have not run past any axis's end.
Expr tail_guard(const Node& node, const std::vector<Var>& roots, const AxisMap& values,
                const AxisMap& extents);

/// The axes along which the stage reduces or scans.
std::vector<Var> combined_axes(const Node& node);
/// The definition's own axes, less the one that it scans along.
std::vector<Var> independent_axes(const Node& node);

}  // namespace warpfold::scheduling
