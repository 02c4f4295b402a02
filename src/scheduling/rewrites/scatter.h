// The two ways to run a scatter in time linear in its updates: in place, or as a reduction over
// updates that were sorted by destination.
#pragma once

#include <utility>
#include <vector>

#include "ir/target_info.h"
#include "scheduling/axes.h"

namespace warpfold::scheduling {

/// The stage's own axes that its updates are sent along, and the others.
std::vector<Var> scattered_axes(const Node& node);
std::vector<Var> unscattered_axes(const Node& node);
/// Those of the others that its indices or its `where` use.
std::vector<Var> steering_axes(const Node& node);

/// Axes numbered together, in row-major order.
struct Box {
  void add(const Var& axis, const Expr& begin, const Expr& extent);
  Expr size() const;
  Expr number() const;
  /// The inverse of number().
  AxisMap point(Expr flat) const;

  std::vector<tensor::ReduceAxis> axes;
};

/// The axes of its reduction.
Box updates_of(const Node& scatter);

/// Whether its loops let one thread apply an element's updates in turn.
bool runs_in_place(const Graph& graph, const Node& node);

/// A `moved_to` for a stage whose shape is not its tensor's: each element is stored at `indices`,
/// and only where `condition` holds.
Expr stored_at(Tuple indices, const Expr& condition);
/// The indices and the condition of any `moved_to`.
std::pair<Tuple, Expr> place_of_move(const Expr& moved_to);

/// The stage that a scatter can be inlined into: its only reader, if that has no schedule yet and
/// maps it element by element. Otherwise null.
const Node* elementwise_reader(const Graph& graph, const Node& scatter);
void inline_scatter(Graph& graph, Node& scatter);

/// Makes an ordinary reduction of each scatter whose loops do not let one thread apply an element's
/// updates in turn, and adds the stages that sort its updates. `target` may be null.
void sort_updates(Graph& graph, const ir::TargetInfo* target);

/// Updates are numbered in row-major order, over the steering axes and then the reduction's.
struct SortedRuns {
  Tensor numbers;  ///< In the order of their elements.
  Tensor begins;   ///< For each update: where those to its element lie in that order.
  Tensor ends;
};

/// Adds the stages that sort a scatter's updates, and leaves the scatter as it is. None of them has
/// more elements than there are updates. References to nodes do not survive.
SortedRuns sort_into_runs(Graph& graph, const Key& scatter, const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
