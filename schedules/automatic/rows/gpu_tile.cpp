// How a GPU's blocks and threads share out the rows.
#include <algorithm>
#include <bit>
#include <numeric>

#include "arith/simplify.h"
#include "ir/target_info.h"
#include "schedules/automatic/rows/gpu.h"
#include "schedules/tiling/counts.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using std::int64_t;

// Registers that a thread may fill with its part of a row. With the few dozen that the arithmetic
// needs, this fits the 64 that each thread of the largest block gets.
constexpr int bytes_per_thread = 128;
// Rows up to this long stay in one warp, and so need no barrier.
constexpr int longest_in_a_warp = 1024;
// Loads in flight for each thread, where the row is long enough.
constexpr int preferred_steps = 4;
constexpr int fewest_steps = 2;
constexpr int warps_per_block = 4;
constexpr int threads_across_rows = 256;
// Threads that read side by side cover at least this much.
constexpr int contiguous_bytes = 64;
// A block reads this much in about the time of a second launch.
constexpr int64_t bytes_per_launch = 256 << 10;
// A longer f32 sum in one thread would drift.
constexpr int64_t most_steps_per_thread = 4096;
// Of strided rows. Partial results are then a small share of the traffic.
constexpr int least_part = 512;
constexpr int64_t most_factor_bytes = 32 << 10;

int power_of_two(int at_least) { return static_cast<int>(std::bit_ceil<unsigned>(at_least)); }
int register_bytes(DType type) { return std::max(type.bytes(), f32.bytes()); }

// The most that is live in registers between two stages, for each element of a row.
int live_bytes(const RowKernel& kernel) {
  const Fusion& fusion = kernel.fusion;
  const scheduling::Node& root = *fusion.root().node;
  const int element = register_bytes(kernel.order.type);
  int streamed = 0;
  std::vector<int> after(fusion.members.size());
  const auto keep = [&](std::size_t last, std::size_t first, DType type) {
    for (std::size_t m = first; m > last; --m) after[m] += register_bytes(type);
  };
  for (const Stream& stream : fusion.streams) {
    streamed += register_bytes(stream.tensor.type());
    keep(stream.readers.front(), stream.readers.back(), stream.tensor.type());
  }
  // One stage keeps nothing for later, and so leaves registers for its reducer.
  if (kernel.is_alone())
    return std::max(root.definition.reduction ? 2 * element : element, streamed);
  for (std::size_t m = 1; m < after.size(); ++m) {
    const scheduling::Node& node = *fusion.members[m].node;
    if (!fusion.members[m].is_whole() || role_of(node) == Along::reduces) continue;
    std::size_t last = 0;
    while (!node.output && last < m &&
           scheduling::reads_of(fusion.members[last].node->definition, node.key).empty()) {
      ++last;
    }
    for (const DType type : node.key->types) keep(last, m, type);
  }
  const auto sums = fusion.column_sums ? fusion.column_sums->node->key->types.size() : 0;
  return std::max(std::ranges::max(after), element) + static_cast<int>(sums) * element;
}

// For rows of up to `length` elements. If no block can hold one, a tile of part of a row.
GpuTile tile_for(const RowKernel& kernel, int64_t length, int vector, int per_thread) {
  const Target& target = kernel.target;
  const LoopOrder& order = kernel.order;
  const int warp = target.warp_size();
  // The number of strided rows decides the vector, which then must not decide the order.
  const bool invariant = target.is_batch_invariant();
  const int nominal = invariant && !order.contiguous ? widest_vector(kernel) : vector;
  const int side_by_side =
      std::min(warp, few_parts(contiguous_bytes, nominal * order.type.bytes()));
  const int most_steps = std::max(per_thread / nominal, 1);
  GpuTile tile{.vector = vector};
  if (!order.contiguous) {
    const int threads = kernel.knobs.choose("threads", threads_across_rows, {128, 512});
    const int most_lanes = threads / side_by_side;
    tile.holds_row = length <= int64_t{most_lanes} * most_steps;
    tile.lanes = tile.holds_row ? power_of_two(few_parts(length, most_steps)) : most_lanes;
    tile.steps = tile.holds_row ? few_parts(length, tile.lanes) : most_steps;
    tile.rows = threads / tile.lanes;
    return tile;
  }
  // A cluster of blocks pays only where the row would otherwise be read twice.
  const bool may_cluster =
      !kernel.is_alone() && !kernel.fusion.column_sums && (vector > 1 || order.length.constant());
  const int most_blocks = may_cluster ? target.info().max_cluster : 1;
  const int most_threads = target.max_threads() * most_blocks;
  tile.holds_row = length <= int64_t{most_threads} * most_steps * vector &&
                   (kernel.fusion.combines() || length <= longest_in_a_warp);
  const int vectors =
      few_parts(tile.holds_row ? length : warp * warps_per_block * most_steps * vector, vector);
  // Threads meant for other rows would read a lone row again.
  const bool lone = !invariant && order.rows.constant() == 1;
  if (length <= std::min(longest_in_a_warp, 2 * warp * per_thread)) {
    const int fewest =
        lone ? warp : std::min(power_of_two(few_parts(vectors, fewest_steps)), side_by_side);
    const int steps = kernel.knobs.choose("steps", preferred_steps, {1, 2, 8});
    tile.lanes = std::clamp(power_of_two(few_parts(vectors, steps)), fewest, warp);
  } else {
    const int steps = std::max(most_steps / kernel.knobs.choose("spread", 1, {2, 4}), 1);
    const int blocks = power_of_two(few_parts(vectors, target.max_threads() * most_steps));
    tile.lanes =
        std::min(few_parts(vectors, blocks * warp * steps) * warp, target.max_threads()) * blocks;
  }
  tile.steps = few_parts(vectors, tile.lanes);
  if (tile.lanes <= warp && !lone) {
    tile.rows = warp * kernel.knobs.choose("warps", warps_per_block, {1, 2, 8}) / tile.lanes;
  }
  return tile;
}

// One tile if the sizes that matter are constants. Otherwise several, to be tried in order.
std::vector<GpuTile> candidate_tiles(const RowKernel& kernel) {
  const LoopOrder& order = kernel.order;
  int widest = widest_vector(kernel);
  const auto keeps_order = [](const Member& member) {
    return role_of(*member.node) == Along::reduces && member.node->is_ordered();
  };
  if (order.contiguous && ((order.has_major() && !arith::proves(order.stretch % widest == 0, {})) ||
                           std::ranges::any_of(kernel.fusion.members, keeps_order))) {
    widest = 1;
  }
  const Expr& along = order.map_stretch.constant() ? order.length : order.map_stretch;
  const Expr& fastest = order.contiguous ? along : order.width;
  std::vector<int> vectors{widest};
  if (widest > 1) vectors.push_back(1);
  if (const auto size = fastest.constant()) vectors = {static_cast<int>(std::gcd(*size, widest))};

  const int per_thread =
      std::max<int>(std::bit_floor<unsigned>(bytes_per_thread / live_bytes(kernel)), 1);
  std::vector<GpuTile> tiles;
  for (const int vector : vectors) {
    // A run-time length gets a tile for each of a ladder of bounds, and then one for any length.
    const auto known = order.length.constant();
    for (int64_t bound = known.value_or(16);; bound *= vector > 1 && bound >= 256 ? 2 : 4) {
      GpuTile& tile =
          tiles.emplace_back(tile_for(kernel, std::max<int64_t>(bound, 1), vector, per_thread));
      if (!fastest.constant() && vector > 1) tile.assumptions.push_back(fastest % vector == 0);
      if (known || !tile.holds_row) break;
      tile.assumptions.push_back(order.length <= bound);
    }
  }
  return tiles;
}

// For a reduction or a scan whose rows no block holds. A block goes through them part by part, if
// each multiprocessor then has one, or they are short. Otherwise the parts are spread over blocks.
void stream_rows(const RowKernel& kernel, GpuTile& tile) {
  const LoopOrder& order = kernel.order;
  const Target& target = kernel.target;
  if (order.contiguous) {
    tile.lanes = target.max_threads() / 2;
  } else {
    tile.rounds = std::max(least_part / (tile.lanes * tile.steps), 1);
  }
  const int64_t side_by_side = order.contiguous ? 1 : tile.rows * tile.vector;
  const int64_t longest = most_steps_per_thread * tile.lanes;
  const int64_t brief = bytes_per_launch / (side_by_side * order.type.bytes());
  // A few idle multiprocessors cost less than a second kernel.
  const Expr fills_device = order.rows >= target.multiprocessors() * 7 / 8 * side_by_side;
  const Expr limit = target.is_batch_invariant() ? longest : select(fills_device, longest, brief);
  tile.shares_row = !kernel.choices.holds(order.length <= arith::simplify(limit));
}

// Gives a block rows enough to outweigh loading the factors, if they fit its shared memory.
void plan_factors(const RowKernel& kernel, GpuTile& tile) {
  const Fusion& fusion = kernel.fusion;
  const Target& target = kernel.target;
  const auto channels = fusion.groups ? fusion.groups->size.constant() : std::nullopt;
  if (fusion.groups && !channels) return;
  const int64_t length = channels ? *channels * tile.rows : tile.steps * tile.lanes * tile.vector;
  int64_t bytes = 0;
  for (const Stream& factor : fusion.factors) bytes += length * factor.tensor.type().bytes();
  if (bytes == 0 || bytes > std::min(most_factor_bytes, target.cache_bytes() * 3 / 4)) return;
  if (fusion.groups) {
    // A block's channels are adjacent if its groups lie in one sample.
    const auto adjacent = static_cast<int>(std::gcd(fusion.groups->count, tile.rows));
    tile.shares_factors = adjacent * tile.lanes >= target.warp_size();
    if (tile.shares_factors) tile.rows = adjacent;
    return;
  }
  tile.shares_factors = fusion.column_sums.has_value();
  if (fusion.column_sums || kernel.order.rows.constant() == 1) return;
  const auto written = std::ranges::count_if(fusion.members, [&](const Member& member) {
    return member.is_whole() && role_of(*member.node) != Along::reduces &&
           (member.node->output || &member == &fusion.root());
  });
  const int wanted = few_parts(overhead_share * std::ssize(fusion.factors),
                               std::max<int64_t>(std::ssize(fusion.streams) + written, 1));
  // Rows that span warps take turns only if about every multiprocessor still has a block.
  const int64_t blocks = kernel.order.rows.constant().value_or(0) / wanted;
  if (tile.lanes > target.warp_size() && 3 * blocks < 2 * target.multiprocessors()) return;
  const int per_warp = std::max(target.warp_size() / tile.lanes, 1);
  tile.shares_factors = true;
  tile.turns = few_parts(wanted, std::max(target.max_threads() / 2 / tile.lanes, 1));
  tile.rows = std::max(few_parts(few_parts(wanted, tile.turns), per_warp) * per_warp, tile.rows);
}

}  // namespace

int widest_vector(const RowKernel& kernel) {
  return std::max(kernel.target.vector_bytes() / kernel.order.type.bytes(), 1);
}

std::optional<GpuTile> choose_gpu_tile(const RowKernel& kernel) {
  if (!kernel.is_feasible()) return std::nullopt;
  const std::vector<GpuTile> tiles = candidate_tiles(kernel);
  std::vector<Choices::Conditions> options;
  for (const GpuTile& tile : tiles) options.push_back(tile.assumptions);
  GpuTile tile = tiles[kernel.choices.choose(options)];
  if (!kernel.is_alone()) {
    if (!tile.holds_row) return std::nullopt;
    const bool is_one_block = tile.lanes <= kernel.target.max_threads();
    if (kernel.order.contiguous && kernel.order.has_across() && is_one_block)
      plan_factors(kernel, tile);
  } else if (!tile.holds_row && kernel.fusion.combines()) {
    stream_rows(kernel, tile);
  }
  return tile;
}

}  // namespace warpfold::ops
