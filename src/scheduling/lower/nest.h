// One kernel's stages, each with the region that it computes and the loops that do so.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "arith/facts.h"
#include "ir/target_info.h"
#include "scheduling/axes.h"

namespace warpfold::scheduling {

struct Nest {
  bool is_local() const { return host != nullptr && node.memory == local; }
  bool is_shared() const { return host != nullptr && node.memory == shared; }
  /// Whether the stage scans along `axis` from its end.
  bool is_backwards(const Expr& axis) const;
  /// The value of the loop at `loop`, which threads and blocks must not run.
  Var variable(std::size_t loop) const { return Var(offsets.at(node.loops[loop].var)); }
  /// Turns the offsets of the definition's axes into indices.
  AxisMap elements(const AxisMap& steps) const;

  /// With its vectorized loop last.
  Node node;
  const Nest* host = nullptr;
  std::size_t position = 0;  ///< Of the host's loop.

  AxisMap origins;  ///< For the definition's axes: where the region starts.
  AxisMap extents;  ///< For every axis.
  /// For every axis, counted from the origin. A loop's value is its variable, or the thread or
  /// block index that it is bound to.
  AxisMap offsets;
  /// One a loop. A constant upper bound where threads, a vector or unrolling need one.
  std::vector<Expr> trip_counts;
  /// Reduction bounds that read tensors, to be evaluated outside the accumulating loops.
  std::vector<ir::Let> loaded_bounds;
  /// Along each thread index, the threads that do any of the stage's work.
  std::array<std::int64_t, 3> reach{1, 1, 1};
  /// For a tensorized stage: the row, the column and the step of the depth in a warp's tile. Their
  /// ranges, which are whole blocks of the matrix unit, are among the kernel's facts.
  std::array<Var, 3> tile;
  std::array<int, 3> tile_sizes{};
  /// For a view of that tile: the thread indices of the lane that holds the element being read.
  AxisMap holders;
};

struct KernelNests {
  /// Null if the tensor is in global memory.
  const Nest* find_inside(const Key& key) const;
  /// `facts`, in the threads that take part in the stage.
  arith::Facts facts_in(const Nest& nest) const;

  std::deque<Nest> nests;  ///< The outermost stage, then each before those that it reads.
  std::array<Expr, 3> grid{1, 1, 1};
  std::array<int, 3> threads{1, 1, 1};
  arith::Facts facts;  ///< The ranges of the sizes and of every loop, thread and block index.
};

/// Sets the origins and extents of a stage's axes to a box that holds all that its readers, which
/// are in `kernel`, need in one iteration of its host's loop.
///
/// A thread index varies in that box if the stage is shared or itself binds the index. Otherwise
/// each thread has its own box. Where a loop stands among those bound to threads and blocks makes
/// no difference.
void infer_region(Nest& nest, const KernelNests& kernel, const Graph& graph,
                  const ir::ExprSet& scalars);

/// The nests of `root` and of the stages that are computed inside it.
KernelNests infer_nests(const Graph& graph, const Node& root, const arith::Facts& facts,
                        const ir::ExprSet& scalars, const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
