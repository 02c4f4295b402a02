// The loops of a CPU kernel that works on a tile of rows.
#include "schedules/automatic/rows/cpu.h"

#include <algorithm>
#include <ranges>

#include "schedules/tiling/loops.h"

namespace warpfold::ops {
namespace {

using std::int64_t;

// Rows in each partial column sum: enough to outweigh storing it, too few for f32 to drift.
constexpr int64_t fewest_summed_rows = 16;
constexpr int64_t most_summed_rows = 256;
constexpr int partial_sums_per_core = 4;

// The loops of one stage, as they are built up.
struct Nest {
  Stage stage;
  RowLoops loops;
  Along role = Along::maps;
  bool ordered = false;
  std::vector<Var> serial;     ///< Along a row, outside `loops.along`.
  bool stores_result = false;  ///< Whether it is a map, and the last stage.
};

class RowTiler {
 public:
  RowTiler(const CpuKernel& kernel, const CpuTile& tile)
      : kernel_(kernel), tile_(tile), schedule_(kernel.schedule), order_(kernel.order) {}

  void apply() {
    const Fusion& fusion = kernel_.fusion;
    std::vector<Member> copies;
    if (tile_.transposes || fusion.column_sums) kernel_.read_directly();
    for (const Stream& stream : fusion.streams) {
      if (tile_.transposes) copies.push_back(kernel_.cache(stream));
    }
    hide_memory_latency(kernel_, tile_, copies);

    std::vector<Member> members = fusion.members;
    members.insert(members.end(), copies.begin(), copies.end());
    std::vector<Nest> nests;
    for (std::size_t m = 0; m < members.size(); ++m) {
      Nest nest = nest_of(m == 0 ? fusion.root() : members[m]);
      if (tile_.run > 0 && kernel_.is_alone()) {
        nest.stage.parallel(cut_into_runs(nest));
      } else if (tile_.run > 0 && is_float_sum(members[m])) {
        const Var runs = cut_into_runs(nest);
        members[m].tensor = schedule_.rfactor(members[m].tensor, runs);
        nests.push_back(
            {nest.stage, {nest.loops.outer, nest.loops.across}, Along::reduces, true, {runs}});
        nest.stage = schedule_[members[m].tensor];
        if (!order_.contiguous) nest.stage.reorder_storage(last_first(members[m].tensor.rank()));
      } else if (tile_.run > 0 && m > 0 && shares_loops(m - 1) && is_float_sum(members[m - 1])) {
        cut_into_runs(nest);
      }
      nests.push_back(std::move(nest));
    }
    const auto [host, loop] = fusion.column_sums ? sum_columns(nests[0]) : spread(nests[0]);
    for (Nest& guest : nests | std::views::drop(1)) {
      guest.stage.compute_at(host, loop);
      tile(guest);
    }
    for (std::size_t m = 0; m < fusion.members.size(); ++m) {
      if (!shares_loops(m)) continue;
      schedule_[members[m].tensor].compute_with(schedule_[fusion.members[m + 1].tensor]);
    }
  }

 private:
  // A stage, and the loop at which a thread has its next rows.
  using Place = std::pair<Stage, Var>;

  bool shares_loops(std::size_t m) const { return !tile_.transposes && kernel_.shares_loops(m); }

  Nest nest_of(const Member& member) const {
    const Stage stage = schedule_[member.tensor];
    Nest nest{stage, order_.loops_of(stage, member)};
    if (nest.loops.major.defined()) nest.serial.push_back(nest.loops.major);
    if (member.node == nullptr) return nest;
    nest.role = role_of(*member.node);
    nest.stores_result = nest.role == Along::maps && &member == &kernel_.fusion.root();
    nest.ordered = nest.role == Along::reduces && member.node->is_ordered();
    return nest;
  }

  Var cut_into_runs(Nest& nest) const {
    const int64_t run = tile_.run;
    const int64_t stretch = std::max<int64_t>(order_.stretch.constant().value_or(run), 1);
    const bool whole_stretches = !nest.serial.empty() && (stretch <= run || nest.ordered);
    Var& cut = whole_stretches ? nest.serial.front() : nest.loops.along;
    const auto [runs, rest] =
        nest.stage.split(cut, whole_stretches ? std::max<int64_t>(run / stretch, 1) : run);
    cut = rest;
    nest.serial.insert(nest.serial.begin(), runs);
    return runs;
  }

  Place spread(Nest& root) const {
    if (!kernel_.is_alone() && !order_.has_across()) {
      // A lone row still needs a loop for other stages to be computed at.
      Var& first = root.serial.empty() ? root.loops.along : root.serial.front();
      const auto [once, all] =
          root.stage.split(first, std::max<int64_t>(*order_.length.constant(), 1));
      first = all;
      root.loops.outer.push_back(once);
    }
    const std::vector<Var> tasks = tile(root);
    if (tasks.empty()) return {root.stage, {}};
    const Var task = root.stage.fuse(tasks);
    return {root.stage.parallel(task), task};
  }

  // Each thread sums the columns of a run of rows, and computes the root as it goes.
  Place sum_columns(Nest& root) const {
    const int parts = partial_sums_per_core * kernel_.target.multiprocessors();
    const int64_t share =
        divide_up(order_.rows.constant().value_or(parts * most_summed_rows / 2), parts);
    ColumnSums sums = ColumnSums::cut(
        kernel_, std::clamp(share, fewest_summed_rows, most_summed_rows), kernel_.lanes);
    const auto [step, lane] = sums.partial.split(sums.along, kernel_.lanes);
    sums.partial.parallel(sums.part).vectorize(lane);
    // Only a vector along one axis is a box, which a stage can be computed for.
    root.stage.compute_at(sums.partial, order_.lone_axis_along() ? step : sums.row);
    tile(root);
    sums.result.parallel(sums.task).vectorize(sums.column);
    const Var column = sums.total.compute_at(sums.result, sums.task).axis(-1);
    sums.total.reorder({sums.part, column}).vectorize(column);
    return {sums.partial, sums.row};
  }

  // Returns the loops outside the tile.
  std::vector<Var> tile(Nest& nest) const {
    std::vector<Var> outer = nest.loops.outer;
    Var row;
    if (nest.loops.across.defined()) {
      const auto [group, rest] = nest.stage.split(nest.loops.across, tile_.rows);
      outer.push_back(group);
      row = rest;
    }
    const std::vector<Var> inner = tile_.transposes    ? transposed_rows(nest, row)
                                   : order_.contiguous ? along_rows(nest, row)
                                                       : across_rows(nest, row);
    std::vector<Var> order = outer;
    order.insert(order.end(), inner.begin(), inner.end());
    nest.stage.reorder(order);
    return outer;
  }

  // The tile lives in registers, where reading across its rows is a transposition.
  static std::vector<Var> transposed_rows(Nest& nest, const Var& row) {
    const Var& along = nest.loops.along;
    if (along.defined() && nest.role == Along::maps) {
      nest.stage.unroll(row).vectorize(along);
      return {row, along};
    }
    nest.stage.vectorize(row);
    if (!along.defined()) return {row};
    nest.stage.unroll(along);
    return {along, row};
  }

  std::vector<Var> along_rows(Nest& nest, const Var& row) const {
    Stage& stage = nest.stage;
    const Var& along = nest.loops.along;
    std::vector<Var> loops = nest.serial;
    if (tile_.interleaves) {
      const auto [step, lane] = stage.split(along, kernel_.lanes);
      stage.unroll(row).vectorize(lane);
      loops.insert(loops.end(), {step, row, lane});
      return loops;
    }
    if (row.defined()) loops.insert(loops.begin(), row);
    if (row.defined() && !along.defined() && nest.role == Along::maps && tile_.rows > 1) {
      stage.vectorize(row);
    } else if (row.defined() && !nest.stores_result && !order_.length.constant()) {
      // A whole tile then needs one test, in place of a guard on each row of each stage.
      stage.unroll(row);
    }
    if (!along.defined()) return loops;
    const int lanes = nest.role == Along::scans ? kernel_.native : kernel_.lanes;
    const auto [step, lane] = stage.split(along, nest.ordered ? 1 : lanes);
    if (!nest.ordered) stage.vectorize(lane);
    loops.insert(loops.end(), {step, lane});
    return loops;
  }

  std::vector<Var> across_rows(Nest& nest, const Var& row) const {
    const auto [step, lane] = nest.stage.split(row, kernel_.lanes);
    nest.stage.vectorize(lane);
    std::vector<Var> loops = nest.serial;
    if (nest.loops.along.defined()) loops.push_back(nest.loops.along);
    auto inside = loops.end();
    if (tile_.is_window) {
      inside = loops.begin();
    } else if (tile_.unrolls) {
      const auto [visit, element] = nest.stage.split(loops.back(), CpuTile::elements_per_visit);
      loops.back() = visit;
      inside = loops.insert(loops.end(), element);
    }
    for (const Var& loop : std::ranges::subrange(inside, loops.end())) nest.stage.unroll(loop);
    loops.insert(inside, step);
    loops.push_back(lane);
    return loops;
  }

  const CpuKernel& kernel_;
  const CpuTile& tile_;
  Schedule& schedule_;
  const LoopOrder& order_;
};

}  // namespace

bool tile_for_cpu(const RowKernel& rows) {
  CpuKernel kernel(rows);
  if (!kernel.fusion.combines()) {
    map_elements(kernel);
  } else if (kernel.fusion.ragged) {
    reduce_ragged_rows(kernel);
  } else {
    const std::optional<CpuTile> tile = choose_tile(kernel);
    if (!tile) return false;
    RowTiler(kernel, *tile).apply();
  }
  return true;
}

}  // namespace warpfold::ops
