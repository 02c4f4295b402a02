// CPU kernels that have no tile of rows: elementwise stages, and rows that differ in length.
#include <algorithm>
#include <ranges>

#include "schedules/automatic/rows/cpu.h"

namespace warpfold::ops {

void map_elements(const CpuKernel& kernel) {
  constexpr std::int64_t elements_per_task = 4096;
  const LoopOrder& order = kernel.order;
  const int lanes = kernel.lanes;
  hide_memory_latency(kernel);
  Stage root = kernel.schedule[kernel.fusion.root().tensor];
  const RowLoops loops = order.loops_of(root, kernel.fusion.root());
  const std::int64_t width = even_part_of(order.width, elements_per_task, lanes);
  const auto known = std::clamp<std::int64_t>(order.width.constant().value_or(width), 1, width);
  std::vector<Var> tasks = loops.outer;
  const auto [part, step, lane] = root.split(loops.across, width / lanes, lanes);
  if (!tasks.empty() && 2 * known <= elements_per_task) {
    const auto [group, row] =
        root.split(tasks.back(), even_part_of(order.height, elements_per_task / known, 1));
    tasks.back() = group;
    root.reorder({part, row});
  }
  tasks.push_back(part);
  root.vectorize(lane).parallel(root.fuse(tasks));
  for (const Member& guest : kernel.fusion.members | std::views::drop(1)) {
    Stage stage = kernel.schedule[guest.tensor].compute_at(root, step);
    stage.vectorize(stage.split(order.loops_of(stage, guest).across, lanes)[1]);
  }
}

void reduce_ragged_rows(const CpuKernel& kernel) {
  const Member& member = kernel.fusion.root();
  Stage root = kernel.schedule[member.tensor];
  RowLoops loops = kernel.order.loops_of(root, member);
  const auto axis = kernel.order.lone_axis_across();
  const auto varies = [&](const auto& k) {
    return ir::uses(k.begin + k.extent, member.axes[*axis]);
  };
  if (kernel.order.contiguous && !member.node->is_ordered()) {
    root.vectorize(root.split(loops.along, kernel.native)[1]);
  } else if (axis && std::ranges::none_of(member.node->definition.reduction->axes, varies)) {
    const auto [group, lane] = root.split(loops.across, kernel.lanes);
    std::vector<Var> inner{loops.along, lane};
    if (loops.major.defined()) inner.insert(inner.begin(), loops.major);
    root.reorder(inner).vectorize(lane);
    loops.across = group;
  }
  if (!loops.across.defined()) return;
  loops.outer.push_back(loops.across);
  root.parallel(root.fuse(loops.outer));
}

}  // namespace warpfold::ops
