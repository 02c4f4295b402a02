#include "scheduling/rewrites/lanes.h"

#include <algorithm>
#include <optional>

#include "scheduling/axes.h"
#include "scheduling/reads.h"

namespace warpfold::scheduling {
namespace {

// Splits the loop `axis`, whose variable becomes that of the inner part. Returns the outer part.
Var split_off(Node& node, Var& axis, std::int64_t factor, const std::string& suffix) {
  Var outer(axis.name() + suffix);
  const Var inner(axis.name());
  split_loop(node, *node.position_of(axis), factor, outer, inner);
  axis = inner;
  return outer;
}

Loop& loop_of(Node& node, const Var& axis) { return node.loops[*node.position_of(axis)]; }

Var bound_to(const Node& node, GpuIndex index) {
  const auto found = std::ranges::find(node.loops, index, &Loop::index);
  return found == node.loops.end() ? Var() : found->var;
}

// Puts the loops in this order, in the places that they hold now. Some may be undefined.
void arrange(Node& node, const std::vector<Var>& order) {
  std::vector<std::size_t> places;
  std::vector<Loop> moved;
  for (const Var& axis : order) {
    if (!axis.defined()) continue;
    places.push_back(*node.position_of(axis));
    moved.push_back(node.loops[places.back()]);
  }
  std::ranges::sort(places);
  for (std::size_t i = 0; i < places.size(); ++i) node.loops[places[i]] = moved[i];
}

void check_tensorized(const Graph& graph, const Node& node) {
  const Var& depth = node.matrix_depth()->var;
  bool in_tile = false;
  bool summing = false;
  for (const Loop& loop : node.loops) {
    const bool of_tile =
        loop.in_matrix_unit || loop.index == matrix_rows || loop.index == matrix_columns;
    if (loop.combines && loop.on_threads()) {
      refuse("tensorize", node, loop.var, "this reduction loop is bound to threads",
             "Bind it to blocks, or rfactor it first");
    }
    if (!of_tile && !loop.is_spread() && (in_tile || (summing && !loop.combines))) {
      refuse("tensorize", node, loop.var, "this loop lies inside the sum, but outside the tile",
             "Order the loops so that the tile's three are last, with only reduction loops "
             "just outside them");
    }
    in_tile = in_tile || of_tile;
    summing = summing || (loop.combines && !loop.is_spread());
  }
  for (const Node& guest : graph.stages) {
    if (guest.host != node.key || !ir::equal(guest.host_axis, depth)) continue;
    refuse("compute " + guest.name() + " at", node, depth, "the matrix unit runs that loop",
           "Compute it at a loop outside the tile");
  }
}

// The matrix unit takes whole tiles, so the terms past the end of a sum must be zeros.
void pad_factors(Graph& graph, const Node& node) {
  for (Node& source : graph.stages) {
    if (source.host && source.memory == shared && source.clamped.empty() &&
        !reads_of({.body = node.definition.reduction->values}, source.key).empty()) {
      source.pads_with_zeros = true;
    }
  }
}

void spread_stage(Graph& graph, Node& node, const ir::LaneLayout& lanes) {
  Var row = node.tile_rows = bound_to(node, matrix_rows);
  Var column = node.tile_columns = bound_to(node, matrix_columns);
  if (!row.defined() && !column.defined()) return;
  if (node.is_scan() || node.definition.is_scatter()) {
    refuse("bind", node, row.defined() ? row : column, "the stage is a scan or a scatter",
           "Bind it to thread_x or thread_y");
  }
  const Var depth = node.matrix_depth() != nullptr ? node.matrix_depth()->var : Var();
  if (depth.defined()) {
    check_tensorized(graph, node);
    pad_factors(graph, node);
  }
  Var row_blocks;
  Var own_rows;
  if (row.defined()) {
    row_blocks = split_off(node, row, lanes.block_rows(), "_block");
    own_rows = split_off(node, row, lanes.row_lanes, "_own");
    loop_of(node, row).index = lanes.rows_first ? thread_x : thread_y;
    move_guests(graph, node, node.tile_rows, row);
  }
  Var column_blocks;
  Var column_lane;
  if (column.defined()) {
    column_blocks = split_off(node, column, lanes.block_columns(), "_block");
    column_lane = split_off(node, column, lanes.run, "_lane");
    loop_of(node, column_lane).index = lanes.rows_first ? thread_y : thread_x;
    move_guests(graph, node, node.tile_columns, column_lane);
  }
  arrange(node, {row, column_lane, depth, row_blocks, column_blocks, own_rows, column});
  for (const Var& axis : {row_blocks, column_blocks, own_rows, column}) {
    if (axis.defined()) loop_of(node, axis).kind = ir::LoopKind::unrolled;
  }
  const auto is_in_kernel = [](const Loop& loop) { return !loop.is_spread(); };
  Loop& last = *std::ranges::find_if(node.loops.rbegin(), node.loops.rend(), is_in_kernel);
  if (column.defined() && ir::equal(last.var, column) && !(last.combines && node.is_ordered())) {
    last.kind = ir::LoopKind::vectorized;
  }
}

}  // namespace

void check_sum_of_products(const Node& node, const Var& depth) {
  const std::optional<tensor::Reduction>& sum = node.definition.reduction;
  if (node.matrix_depth() != nullptr) {
    refuse("tensorize", node, depth, "it is already tensorized", "Call tensorize once");
  }
  if (!node.definition.is_reduce() || sum->values.size() != 1 ||
      sum->combiner->single_op(0) != ir::Op::add || sum->values[0]->type.bits < 32 ||
      sum->values[0]->type.is_complex() || sum->values[0]->type.is_index() || node.is_ordered()) {
    refuse("tensorize", node, depth, "the stage is not one sum of real numbers of 32 or 64 bits",
           "Use reduce_sum, and cast narrow integers to i32 before they are multiplied");
  }
}

ir::LaneLayout lane_layout(const ir::TargetInfo* target) {
  return target != nullptr ? target->lanes() : ir::TargetInfo{.warp_size = 32}.lanes();
}

void spread_over_lanes(Graph& graph, const ir::LaneLayout& lanes) {
  for (Node& node : graph.stages) spread_stage(graph, node, lanes);
}

void spread_over_block(Graph& graph, Node& node, std::size_t position,
                       const std::array<int, 3>& threads, bool unrolls) {
  const Var whole = node.loops[position].var;
  Var rest = whole;
  const Var turn =
      split_off(node, rest, std::int64_t{threads[0]} * threads[1] * threads[2], "_turn");
  if (unrolls) loop_of(node, turn).kind = ir::LoopKind::unrolled;
  const Var z = split_off(node, rest, std::int64_t{threads[0]} * threads[1], "_z");
  const Var y = split_off(node, rest, threads[0], "_y");
  for (const auto& [axis, index] : {std::pair(z, thread_z), {y, thread_y}, {rest, thread_x}}) {
    loop_of(node, axis).index = index;
  }
  move_guests(graph, node, whole, rest);
}

}  // namespace warpfold::scheduling
