#include <algorithm>

#include "schedules/tiling/counts.h"
#include "schedules/tiling/rows.h"

namespace warpfold::ops {
namespace {

// Independent chains of arithmetic, to cover its latency.
constexpr int vectors_at_once = 4;
// Short rows are taken a few at a time, so that one's reduction overlaps the next one's.
constexpr std::int64_t elements_in_flight = 1024;
constexpr std::int64_t longest_short_row = 512;
constexpr std::int64_t most_short_rows = 8;
// What a thread can keep in its share of the cache.
constexpr std::int64_t elements_in_cache = 1 << 18;
// Strided rows are taken side by side, in runs long enough for the hardware to prefetch.
constexpr std::int64_t most_side_by_side = 256;
// Each step of an f32 sum may lose 6e-8 of it.
constexpr std::int64_t most_f32_steps = 256;
constexpr int steps_per_run = 128;
constexpr int steps_per_task = 1024;

// For rows of up to `length` elements.
CpuTile tile_for(const Rows& rows, std::int64_t length, int vector) {
  CpuTile tile{.vector = vector};
  const int per_step = rows.are_contiguous() ? vector : 1;
  const std::int64_t steps = divide_up(length, per_step);
  tile.holds_row =
      steps * vector <= elements_in_cache && (rows.fastest > 0 || rows.length().constant());
  if (!tile.holds_row) {
    tile.run = steps_per_task * per_step;
  } else if (steps > most_f32_steps) {
    tile.run = static_cast<int>(even_part(steps, steps_per_run, 1)) * per_step;
  }
  if (rows.are_contiguous()) {
    tile.rows =
        static_cast<int>(std::clamp<std::int64_t>(elements_in_flight / length, 1, most_short_rows));
  } else {
    const std::int64_t width =
        std::min({most_side_by_side, elements_in_cache / length,
                  rows.shape[rows.fastest].constant().value_or(most_side_by_side)});
    tile.rows = static_cast<int>(std::max<std::int64_t>(width / vector, 1)) * vector;
  }
  return tile;
}

}  // namespace

std::vector<CpuTile> cpu_tiles(const Rows& rows, DType type, const Target& target) {
  const bool scalar = rows.are_contiguous() && !rows.in_vectors;
  const int vector = scalar ? 1 : vectors_at_once * target.vector_bytes() / type.bytes();
  if (const auto length = rows.length().constant()) {
    return {tile_for(rows, std::max<std::int64_t>(*length, 1), vector)};
  }
  const std::int64_t lanes = rows.are_contiguous() ? vector : 1;
  std::vector<CpuTile> tiles;
  // Tails would be much of a short row's code, even where they never run.
  if (rows.are_contiguous()) {
    tiles.emplace_back(tile_for(rows, longest_short_row / 2, vector)).assumptions = {
        rows.length() <= longest_short_row, rows.length() >= vector, rows.length() % vector == 0};
  }
  for (const std::int64_t bound : {most_f32_steps * lanes, elements_in_cache * lanes / vector}) {
    const CpuTile tile = tile_for(rows, bound, vector);
    if (tile.holds_row) tiles.emplace_back(tile).assumptions = {rows.length() <= bound};
  }
  tiles.push_back(tile_for(rows, elements_in_cache + 1, vector));
  return tiles;
}

}  // namespace warpfold::ops
