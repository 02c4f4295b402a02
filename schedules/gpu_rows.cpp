#include "schedules/rows.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace warpfold::ops {
namespace {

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

int ceil_div(std::int64_t a, std::int64_t b) { return static_cast<int>((a + b - 1) / b); }
int power_of_two(int at_least) { return static_cast<int>(std::bit_ceil<unsigned>(at_least)); }

// For rows of up to `length` elements. If no block can hold one, a tile of part of a row.
GpuTile tile_for(const Rows& rows, std::int64_t length, int vector, DType type,
                 const Target& target) {
  const int warp = target.warp_size();
  const int per_thread = bytes_per_thread / std::max(type.bytes(), f32.bytes());
  const int side_by_side = std::min(warp, ceil_div(contiguous_bytes, vector * type.bytes()));
  GpuTile tile{.vector = vector};
  if (!rows.are_contiguous()) {
    const int most_lanes = threads_across_rows / side_by_side;
    const int most_steps = per_thread / vector;
    tile.holds_row = length <= std::int64_t{most_lanes} * most_steps;
    tile.lanes = tile.holds_row ? power_of_two(ceil_div(length, most_steps)) : most_lanes;
    tile.steps = tile.holds_row ? ceil_div(length, tile.lanes) : most_steps;
    tile.rows = threads_across_rows / tile.lanes;
    return tile;
  }
  tile.holds_row = length <= std::int64_t{target.max_threads()} * per_thread;
  const int vectors =
      ceil_div(tile.holds_row ? length : warp * warps_per_block * per_thread, vector);
  // Threads meant for other rows would read a lone row again.
  const bool lone =
      std::ranges::all_of(rows.row_shape(), [](const Expr& size) { return size.constant() == 1; });
  if (length <= longest_in_a_warp) {
    const int fewest =
        lone ? warp : std::min(power_of_two(ceil_div(vectors, fewest_steps)), side_by_side);
    tile.lanes = std::clamp(power_of_two(ceil_div(vectors, preferred_steps)), fewest, warp);
  } else {
    tile.lanes = ceil_div(vectors, warp * (per_thread / vector)) * warp;
  }
  tile.steps = ceil_div(vectors, tile.lanes);
  tile.rows = tile.lanes <= warp && !lone ? warp * warps_per_block / tile.lanes : 1;
  return tile;
}

}  // namespace

Var GpuTile::apply(Stage stage, const Rows& layout, Along along) const {
  std::vector<Var> axes = layout.loops_of(stage, along);
  const auto [group, element] = stage.split(axes[layout.fastest], vector);
  axes[layout.fastest] = group;
  const auto [part, step, lane] = stage.split(axes[layout.axis], steps, lanes);
  axes.erase(axes.begin() + layout.axis);
  const bool contiguous = layout.are_contiguous();
  stage.unroll(step).bind(lane, contiguous ? thread_x : thread_y);
  if (vector > 1) stage.vectorize(element);
  // Combining across blocks takes another kernel, even if there is just one block.
  if (!holds_row || along == Along::maps) stage.bind(part, block_y);

  std::vector<Var> order = axes;
  order.insert(order.end(), {part, step, lane, element});
  stage.reorder(order);
  if (axes.empty()) return part;
  const auto [block, row] = stage.split(stage.fuse(axes), rows);
  stage.bind(block, block_x).bind(row, contiguous ? thread_y : thread_x);
  return row;
}

std::vector<GpuTile> gpu_tiles(const Rows& rows, DType type, const Target& target) {
  const bool scalar = rows.are_contiguous() && !rows.in_vectors;
  const int widest = scalar ? 1 : target.vector_bytes() / type.bytes();
  const Expr& fastest = rows.shape[rows.fastest];
  std::vector<int> vectors{widest};
  if (widest > 1) vectors.push_back(1);
  if (const auto size = fastest.constant()) vectors = {static_cast<int>(std::gcd(*size, widest))};

  std::vector<GpuTile> tiles;
  for (const int vector : vectors) {
    // A run-time length gets a tile for each of a ladder of bounds, and then one for any length.
    const auto known = rows.length().constant();
    for (std::int64_t bound = known.value_or(16);; bound *= vector > 1 && bound >= 256 ? 2 : 4) {
      GpuTile& tile = tiles.emplace_back(
          tile_for(rows, std::max<std::int64_t>(bound, 1), vector, type, target));
      if (!fastest.constant() && vector > 1) tile.assumptions.push_back(fastest % vector == 0);
      if (known || !tile.holds_row) break;
      tile.assumptions.push_back(rows.length() <= bound);
    }
  }
  return tiles;
}

}  // namespace warpfold::ops
