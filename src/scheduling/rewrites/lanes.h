// The bindings that depend on the target or on the block: matrix_rows, matrix_columns and
// all_threads. Each becomes splits, and bindings to thread_x, thread_y and thread_z.
#pragma once

#include <array>

#include "ir/target_info.h"
#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// Throws ScheduleError unless the stage is a plain sum of products that is not yet tensorized.
void check_sum_of_products(const Node& node, const Var& depth);

/// Without a target, for printing, that of a warp of 32 lanes with no matrix unit.
ir::LaneLayout lane_layout(const ir::TargetInfo* target);

/// Replaces matrix_rows and matrix_columns. A tensorized stage's last loops are then its depth, its
/// blocks of rows and of columns, and the lane's rows and columns in one block.
void spread_over_lanes(Graph& graph, const ir::LaneLayout& lanes);

/// Replaces the loop at `position`, which is bound to all_threads.
void spread_over_block(Graph& graph, Node& node, std::size_t position,
                       const std::array<int, 3>& threads, bool unrolls);

}  // namespace warpfold::scheduling
