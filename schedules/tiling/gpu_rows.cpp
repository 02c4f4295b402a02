#include "schedules/tiling/rows.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

#include "schedules/tiling/counts.h"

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

int power_of_two(int at_least) { return static_cast<int>(std::bit_ceil<unsigned>(at_least)); }

int widest_vector(DType type, const Target& target) {
  return std::max(target.vector_bytes() / type.bytes(), 1);
}

// For rows of up to `length` elements. If no block can hold one, a tile of part of a row.
GpuTile tile_for(const Rows& rows, std::int64_t length, int vector, DType type,
                 const Target& target, const Knobs& knobs) {
  const int warp = target.warp_size();
  const int kept = std::max({rows.kept_bytes, type.bytes(), f32.bytes()});
  const int per_thread = std::max<int>(std::bit_floor<unsigned>(bytes_per_thread / kept), 1);
  // The number of strided rows decides the vector, which then must not decide the order.
  const bool invariant = target.is_batch_invariant();
  const int nominal = invariant && !rows.are_contiguous() ? widest_vector(type, target) : vector;
  const int side_by_side = std::min(warp, few_parts(contiguous_bytes, nominal * type.bytes()));
  const int most_steps = std::max(per_thread / nominal, 1);
  GpuTile tile{.vector = vector};
  if (!rows.are_contiguous()) {
    const int threads = knobs.choose("threads", threads_across_rows, {128, 512});
    const int most_lanes = threads / side_by_side;
    tile.holds_row = length <= std::int64_t{most_lanes} * most_steps;
    tile.lanes = tile.holds_row ? power_of_two(few_parts(length, most_steps)) : most_lanes;
    tile.steps = tile.holds_row ? few_parts(length, tile.lanes) : most_steps;
    tile.rows = threads / tile.lanes;
    return tile;
  }
  tile.holds_row = length <= std::int64_t{target.max_threads()} * most_steps * vector;
  const int vectors =
      few_parts(tile.holds_row ? length : warp * warps_per_block * most_steps * vector, vector);
  // Threads meant for other rows would read a lone row again.
  const bool lone = !invariant && std::ranges::all_of(rows.row_shape(), [](const Expr& size) {
    return size.constant() == 1;
  });
  if (length <= std::min(longest_in_a_warp, 2 * warp * per_thread)) {
    const int fewest =
        lone ? warp : std::min(power_of_two(few_parts(vectors, fewest_steps)), side_by_side);
    const int steps = knobs.choose("steps", preferred_steps, {1, 2, 8});
    tile.lanes = std::clamp(power_of_two(few_parts(vectors, steps)), fewest, warp);
  } else {
    const int steps = std::max(most_steps / knobs.choose("spread", 1, {2, 4}), 1);
    tile.lanes = std::min(few_parts(vectors, warp * steps) * warp, target.max_threads());
  }
  tile.steps = few_parts(vectors, tile.lanes);
  if (tile.lanes <= warp && !lone) {
    tile.rows = warp * knobs.choose("warps", warps_per_block, {1, 2, 8}) / tile.lanes;
  }
  return tile;
}

// The loops that are left outside a block's share.
struct Outside {
  std::vector<Var> rows;
  Var part;
  Var round;
};

Outside tile_threads(const GpuTile& tile, Stage stage, RowLoops loops, bool contiguous) {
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
    if (tile.rounds > 1) {
      std::tie(outside.part, loops.along) =
          std::tuple_cat(stage.split(loops.along, tile.rounds * tile.steps * tile.lanes));
      order.push_back(outside.part);
    }
    const auto [round, step, lane] = stage.split(loops.along, tile.steps, tile.lanes);
    stage.unroll(step).bind(lane, contiguous ? thread_x : thread_y);
    order.insert(order.end(), {round, step, lane});
    outside.round = round;
    if (tile.rounds == 1) outside.part = round;
  }
  if (element.defined()) order.push_back(element);
  stage.reorder(order);
  return outside;
}

}  // namespace

Var GpuTile::apply(Stage stage, const Rows& layout, Along along) const {
  const std::vector<Var> axes = layout.loops_of(stage, along);
  RowLoops loops{.along = axes[layout.axis]};
  for (int d = 0; d < std::ssize(axes); ++d) {
    if (d != layout.axis)
      (d == layout.fastest ? loops.across : loops.outer.emplace_back()) = axes[d];
  }
  return apply(stage, loops, layout.are_contiguous(), along);
}

Var GpuTile::apply(Stage stage, const RowLoops& loops, bool contiguous, Along along) const {
  const Outside outside = tile_threads(*this, stage, loops, contiguous);
  // Combining across blocks takes another kernel, even if there is just one block.
  if (outside.part.defined() && (holds_row ? along == Along::maps : shares_row)) {
    stage.bind(outside.part, block_y);
  }
  if (outside.rows.empty()) return outside.round;
  const auto [block, row] = stage.split(stage.fuse(outside.rows), rows);
  stage.bind(block, block_x).bind(row, contiguous ? thread_y : thread_x);
  return holds_row ? row : outside.round;
}

void GpuTile::apply_inside(Stage stage, const RowLoops& loops, bool contiguous) const {
  GpuTile one_round = *this;
  one_round.rounds = 1;
  tile_threads(one_round, stage, loops, contiguous);
}

std::vector<GpuTile> gpu_tiles(const Rows& rows, DType type, const Target& target,
                               const Knobs& knobs) {
  const bool scalar = rows.are_contiguous() && !rows.in_vectors;
  const int widest = scalar ? 1 : widest_vector(type, target);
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
          tile_for(rows, std::max<std::int64_t>(bound, 1), vector, type, target, knobs));
      if (!fastest.constant() && vector > 1) tile.assumptions.push_back(fastest % vector == 0);
      if (known || !tile.holds_row) break;
      tile.assumptions.push_back(rows.length() <= bound);
    }
  }
  return tiles;
}

}  // namespace warpfold::ops
