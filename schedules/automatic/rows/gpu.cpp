// The loops of a GPU kernel that maps elements or works along rows.
#include "schedules/automatic/rows/gpu.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <tuple>

#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

constexpr int threads_per_plain_block = 256;
constexpr int warps_per_ragged_block = 4;
constexpr int partial_sums_per_multiprocessor = 8;

// A thread takes one vector.
void map_elements(const RowKernel& kernel) {
  const LoopOrder& order = kernel.order;
  const int widest = widest_vector(kernel);
  const auto width = order.width.constant();
  const int vector =
      width ? static_cast<int>(std::gcd(*width, widest))
            : (widest > 1 && kernel.choices.holds(order.width % widest == 0) ? widest : 1);
  const auto vectorize = [&](const Member& member) {
    Stage stage = kernel.schedule[member.tensor];
    RowLoops loops = order.loops_of(stage, member);
    const auto [group, element] = stage.split(loops.across, vector);
    if (vector > 1) stage.vectorize(element);
    loops.outer.push_back(group);
    return loops.outer;
  };
  Stage root = kernel.schedule[kernel.fusion.root().tensor];
  const auto [block, thread] =
      root.split(root.fuse(vectorize(kernel.fusion.root())), threads_per_plain_block);
  root.bind(block, block_x).bind(thread, thread_x);
  for (const Member& guest : kernel.fusion.members | std::views::drop(1)) {
    vectorize(guest);
    kernel.schedule[guest.tensor].compute_at(root, thread);
  }
}

// A warp takes a contiguous row, and a thread a strided one.
void reduce_ragged_rows(const RowKernel& kernel) {
  const Member& member = kernel.fusion.root();
  Stage root = kernel.schedule[member.tensor];
  RowLoops loops = kernel.order.loops_of(root, member);
  if (!loops.across.defined()) return;
  loops.outer.push_back(loops.across);
  const bool warps = kernel.order.contiguous && !member.node->is_ordered();
  const auto [block, row] =
      root.split(root.fuse(loops.outer), warps ? warps_per_ragged_block : threads_per_plain_block);
  root.bind(block, block_x).bind(row, warps ? thread_y : thread_x);
  if (warps) root.bind(root.split(loops.along, kernel.target.warp_size())[1], thread_x);
}

// The loops that are left outside a thread's share of a row.
struct Outside {
  std::vector<Var> rows;
  Var part;
  Var round;
};

// Gives each thread its vectors of a row.
Outside tile_threads(const RowKernel& kernel, const GpuTile& tile, const Member& member) {
  const bool contiguous = kernel.order.contiguous;
  Stage stage = kernel.schedule[member.tensor];
  RowLoops loops = kernel.order.loops_of(stage, member);
  if (loops.major.defined()) loops.along = stage.fuse({loops.major, loops.along});
  Var element;
  if (Var& fastest = contiguous ? loops.along : loops.across; fastest.defined()) {
    std::tie(fastest, element) = std::tuple_cat(stage.split(fastest, tile.vector));
    if (tile.vector > 1) stage.vectorize(element);
  }
  Outside outside{loops.outer};
  if (loops.across.defined()) outside.rows.push_back(loops.across);
  std::vector<Var> order = outside.rows;
  if (loops.along.defined()) {
    const bool in_rounds = tile.rounds > 1 && &member == &kernel.fusion.root();
    if (in_rounds) {
      std::tie(outside.part, loops.along) =
          std::tuple_cat(stage.split(loops.along, tile.rounds * tile.steps * tile.lanes));
      order.push_back(outside.part);
    }
    const auto [round, step, lane] = stage.split(loops.along, tile.steps, tile.lanes);
    stage.unroll(step).bind(lane, contiguous ? thread_x : thread_y);
    order.insert(order.end(), {round, step, lane});
    outside.round = round;
    if (!in_rounds) outside.part = round;
  }
  if (element.defined()) order.push_back(element);
  stage.reorder(order);
  return outside;
}

// The kernel's outermost stage, with the loops at which a block starts and a thread has a row.
struct Host {
  Stage stage;
  Var block;
  Var row;
};

Host spread_rows(const RowKernel& kernel, const GpuTile& tile) {
  const Member& root = kernel.fusion.root();
  Stage stage = kernel.schedule[root.tensor];
  const Outside outside = tile_threads(kernel, tile, root);
  // Combining across blocks takes another kernel, even if there is just one block.
  const bool maps = role_of(*root.node) == Along::maps && !kernel.fusion.groups;
  if (outside.part.defined() && (tile.holds_row ? maps : tile.shares_row)) {
    stage.bind(outside.part, block_y);
  }
  if (outside.rows.empty()) return {stage, {}, outside.round};
  auto [block, row] = stage.split(stage.fuse(outside.rows), tile.turns * tile.rows);
  if (tile.turns > 1) row = stage.split(row, tile.rows)[1];
  stage.bind(block, block_x).bind(row, kernel.order.contiguous ? thread_y : thread_x);
  return {stage, block, tile.holds_row ? row : outside.round};
}

// Each block sums the columns of a run of rows in registers, and computes the root as it goes.
Host sum_columns(const RowKernel& kernel, GpuTile& tile) {
  const Fusion& fusion = kernel.fusion;
  const int warp = kernel.target.warp_size();
  // Each partial sum is written and read. Each row reads the streams and writes the root.
  const int bytes = kernel.order.type.bytes();
  const auto sums_per_column = std::ssize(fusion.column_sums->node->key->types);
  const auto own = 2 * sums_per_column * std::max(bytes, f32.bytes()) + bytes;
  const int fewest = few_parts(overhead_share * own, (std::ssize(fusion.streams) + 1) * bytes);
  const std::int64_t count = kernel.order.rows.constant().value_or(0);
  const auto parts = std::clamp<std::int64_t>(
      count / fewest, 1, partial_sums_per_multiprocessor * kernel.target.multiprocessors());
  tile.rows = std::max(2 * warp / tile.lanes, 1);
  ColumnSums sums =
      ColumnSums::cut(kernel, round_up(std::max(fewest, few_parts(count, parts)), tile.rows), warp);

  const Var row = sums.partial.split(sums.row, tile.rows)[1];
  const auto [step, lane, element] = sums.partial.split(sums.along, tile.lanes, tile.vector);
  sums.partial.bind(sums.part, block_x).unroll(step).bind(lane, thread_x);
  if (tile.rows > 1) sums.partial.bind(row, thread_y);
  if (tile.vector > 1) sums.partial.vectorize(element);
  // Only a vector along one axis is a box, which a stage can be computed for.
  const auto axis = kernel.order.lone_axis_along();
  Stage root = kernel.schedule[fusion.root().tensor].compute_at(sums.partial, axis ? lane : row);
  if (!axis) {
    tile_threads(kernel, tile, fusion.root());
  } else if (tile.vector > 1) {
    std::vector<Var> loops = root.loops();
    std::rotate(loops.begin() + *axis, loops.begin() + *axis + 1, loops.end());
    root.reorder(loops).vectorize(loops.back());
  }

  const int depth = std::min(threads_per_plain_block, kernel.target.max_threads()) / warp;
  sums.result.bind(sums.task, block_x).bind(sums.column, thread_x);
  sums.total.compute_at(sums.result, sums.column);
  sums.total.bind(sums.total.split(sums.part, depth)[1], thread_y);
  return {sums.partial, sums.part, row};
}

bool tile_rows(const RowKernel& kernel) {
  const Fusion& fusion = kernel.fusion;
  std::optional<GpuTile> tile = choose_gpu_tile(kernel);
  if (!tile) return false;
  std::vector<Member> guests = add_loads(kernel, *tile);
  guests.insert(guests.end(), fusion.members.begin() + 1, fusion.members.end());
  const Host host = fusion.column_sums ? sum_columns(kernel, *tile) : spread_rows(kernel, *tile);
  for (const Member& guest : guests) {
    // Each thread works out its row's factors anyway. And from one thread's elements alone, bounds
    // inference cannot tell which group they are in.
    if (guest.node != nullptr && role_of(*guest.node) == Along::maps && !guest.node->output &&
        (fusion.groups || !guest.is_whole())) {
      kernel.schedule[guest.tensor].compute_inline();
      continue;
    }
    kernel.schedule[guest.tensor].compute_at(host.stage, host.row);
    tile_threads(kernel, *tile, guest);
  }
  if (!tile->shares_factors) return true;
  const int vector = fusion.groups ? 1 : tile->vector;
  for (const Stream& factor : fusion.factors) {
    Stage copy = kernel.schedule[kernel.cache(factor, shared).tensor];
    const auto [step, row, lane, element] =
        copy.split(copy.fuse(copy.loops()), tile->rows, tile->lanes, vector);
    copy.compute_at(host.stage, host.block).unroll(step).bind(row, thread_y).bind(lane, thread_x);
    if (vector > 1) copy.vectorize(element);
  }
  return true;
}

}  // namespace

bool tile_for_gpu(const RowKernel& kernel) {
  if (!kernel.fusion.has_rows()) {
    map_elements(kernel);
  } else if (kernel.fusion.ragged) {
    reduce_ragged_rows(kernel);
  } else {
    return tile_rows(kernel);
  }
  return true;
}

}  // namespace warpfold::ops
