// Products on a GPU's matrix unit: a tile for each warp, over pipelined tiles in shared memory.
#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "schedules/automatic/products/nest.h"
#include "schedules/tiling/matrix_tiles.h"
#include "tensor/definition.h"

namespace warpfold::ops {
namespace {

constexpr int longest_side = 256;
// A smaller tile reads so much that split-K is the better way to fill a device.
constexpr int shortest_side = 64;
// Loading a row or a column of a tile takes about as long as this many sums do.
constexpr double sums_per_load = 32;
// A tile's depth is one line of the cache, or half of one if that leaves too few registers.
constexpr int line_bytes = 128;
// About what a multiprocessor's share of the memory delivers in the time that a load takes, twice.
constexpr std::int64_t bytes_in_flight = 96 << 10;
constexpr int deepest_pipeline = 4;
constexpr int fewest_warps = 4;
constexpr int most_threads_of_small_warps = 256;
// For addresses and counters.
constexpr int spare_registers = 40;
constexpr int sector_bytes = 32;
constexpr int largest_block_group = 8;

struct MatrixTile {
  int warps() const { return row_warps * column_warps; }

  int rows = 0;
  int columns = 0;
  int depth = 0;
  int row_warps = 1;
  int column_warps = 1;
};

class Tiler {
 public:
  Tiler(ProductNest& nest, const Target& target)
      : nest_(nest),
        target_(target.info()),
        lanes_(target_.lanes()),
        unit_(*nest.product.unit),
        in_groups_(!unit_.group_instruction.empty()),
        shared_bytes_(target_.portable_shared_bytes > 0 ? target_.portable_shared_bytes
                                                        : target_.shared_bytes) {}

  void schedule() {
    const MatrixTile tile = choose_tile();
    Schedule& s = nest_.schedule;
    const int parts = choose_parts(tile);
    const bool staged = parts == 1 && stages_results(tile);
    Stage c = staged ? s[s.cache_write(nest_.product.result, shared)] : nest_.result;
    const Var depth = staged ? c.reduce_axis() : nest_.share_depth(parts, tile.depth);
    const auto [block, rows, columns] = spread_blocks(tile, parts == 1);
    if (staged) {
      c.compute_at(nest_.result, block).swizzle();
      store_together(rows, columns);
    }

    const auto [row_warp, i] = c.split(staged ? c.axis(-2) : rows, tile.rows / tile.row_warps);
    const auto [column_warp, j] =
        c.split(staged ? c.axis(-1) : columns, tile.columns / tile.column_warps);
    const auto [slab, k] = c.split(depth, tile.depth);
    c.reorder({row_warp, column_warp, slab, i, j, k});
    c.bind(c.fuse({row_warp, column_warp}), thread_z).tensorize(i, j, k);
    const int buffers = choose_buffers(tile);
    for (const Side* side : {&nest_.left, &nest_.right}) {
      const TileSource source = source_of(*side);
      load_tile(s[side->stage].compute_at(c, slab), side->outer_axis, side->depth_axis, source,
                target_)
          .pipeline(source.is_async(target_) ? buffers : std::min(buffers, 2));
    }
  }

 private:
  static TileSource source_of(const Side& side) {
    return {side.stage.type(), side.along_depth, side.vector, side.is_copy};
  }
  bool is_async() const {
    return source_of(nest_.left).is_async(target_) || source_of(nest_.right).is_async(target_);
  }

  std::int64_t bytes_of(const MatrixTile& tile) const {
    return std::int64_t{tile.rows + tile.columns} * tile.depth * unit_.left.bytes();
  }
  std::int64_t blocks_of(const MatrixTile& tile) const {
    return nest_.batch_count * divide_up(nest_.left.count.most, tile.rows) *
           divide_up(nest_.right.count.most, tile.columns);
  }

  std::int64_t registers_of(const MatrixTile& tile) const {
    const int threads = tile.warps() * target_.warp_size;
    const int sums = tile.rows * tile.columns / threads * (unit_.has_short_sums ? 2 : 1);
    const int elements = (tile.rows / tile.row_warps / lanes_.block_rows()
                          << unit_.left_layout.element_bits.size()) +
                         (tile.columns / tile.column_warps / lanes_.block_columns()
                          << unit_.right_layout.element_bits.size());
    const auto ahead = [&](const Side& side, int extent) {
      return source_of(side).registers_ahead(divide_up(std::int64_t{extent} * tile.depth, threads),
                                             target_);
    };
    return sums + (in_groups_ ? 0 : elements * unit_.left.bytes() / 4) +
           ahead(nest_.left, tile.rows) + ahead(nest_.right, tile.columns) + spare_registers;
  }

  // A warp's tile is as near to a square as it can be, except that a group's warps lie along the
  // rows.
  bool add_warps(MatrixTile& tile) const {
    const bool has_rows = tile.rows / tile.row_warps > lanes_.block_rows();
    const bool has_columns =
        !in_groups_ &&
        tile.columns / tile.column_warps > std::max(lanes_.block_columns(), lanes_.block_rows());
    if (!has_rows && !has_columns) return false;
    const bool cuts_columns = has_columns && (!has_rows || tile.columns / tile.column_warps >=
                                                               tile.rows / tile.row_warps);
    (cuts_columns ? tile.column_warps : tile.row_warps) *= 2;
    return true;
  }

  // Gives the tile the fewest warps that hold it. False if it fits no block.
  bool settle(MatrixTile& tile) const {
    const int most_warps =
        std::max(2 * fewest_warps, most_threads_of_small_warps / target_.warp_size);
    const auto is_crowded = [&] { return registers_of(tile) > target_.most_registers; };
    while ((tile.warps() < fewest_warps || in_groups_ || is_crowded()) && add_warps(tile)) {
    }
    return tile.warps() <= most_warps && !is_crowded() &&
           bytes_of(tile) * (is_async() ? 2 : 1) <= shared_bytes_;
  }

  // The time of the device's last wave of blocks.
  double cost_of(const MatrixTile& tile) const {
    const auto waves = static_cast<double>(divide_up(blocks_of(tile), target_.multiprocessors));
    return waves * (tile.rows * tile.columns + sums_per_load * (tile.rows + tile.columns));
  }

  MatrixTile choose_tile() const {
    const auto fitted = [](const Count& count, int least, int most) {
      return static_cast<int>(
          std::clamp<std::int64_t>(std::bit_ceil<std::uint64_t>(count.most), least, most));
    };
    const int least_rows =
        std::max(lanes_.block_rows() * (in_groups_ ? target_.group_warps : 1), 16);
    const int least_columns = std::max(lanes_.block_columns(), 16);
    const int line = line_bytes / unit_.left.bytes();
    const int least_depth = std::max({line / 4, unit_.depth, 16});
    MatrixTile best{least_rows, least_columns, least_depth};
    settle(best);
    double least_cost = std::numeric_limits<double>::infinity();
    for (const int shortest : {shortest_side, 1}) {
      for (int rows = fitted(nest_.left.count, least_rows, std::max(shortest, least_rows));
           rows <= fitted(nest_.left.count, least_rows, longest_side); rows *= 2) {
        for (int columns = fitted(nest_.right.count, least_columns, longest_side);
             columns >= fitted(nest_.right.count, least_columns, std::max(shortest, least_columns));
             columns /= 2) {
          MatrixTile tile{rows, columns, fitted(nest_.depth_count, least_depth, line)};
          if (!settle(tile)) tile = {rows, columns, std::max(tile.depth / 2, least_depth)};
          if (!settle(tile)) continue;
          if (cost_of(tile) < least_cost)
            std::tie(best, least_cost) = std::pair(tile, cost_of(tile));
        }
      }
      if (least_cost < std::numeric_limits<double>::infinity()) break;
    }
    const Knobs& knobs = nest_.knobs;
    MatrixTile tuned{
        std::max(knobs.choose("tile_rows", best.rows, {64, 128, 256}), least_rows),
        knobs.choose("tile_columns", best.columns, {64, 128, 256}),
        std::max(knobs.choose("tile_depth", best.depth, {line / 2, line, 2 * line}), least_depth)};
    settle(tuned);
    if (knobs.choose("more_warps", 0, {1}) != 0) add_warps(tuned);
    return tuned;
  }

  int choose_buffers(const MatrixTile& tile) const {
    const std::int64_t fit = shared_bytes_ / bytes_of(tile);
    // Registers hold one tile ahead. A second buffer saves a barrier, unless it costs a second
    // block.
    if (!is_async()) return nest_.knobs.choose("buffers", fit >= 4 ? 2 : 1, {1, 2});
    const std::int64_t needed = 1 + std::min(divide_up(bytes_in_flight, bytes_of(tile)),
                                             divide_up(nest_.depth_count.most, tile.depth));
    return nest_.knobs.choose(
        "buffers", static_cast<int>(std::min<std::int64_t>({needed, fit, deepest_pipeline})),
        {2, 3, 4, 5});
  }

  // Of the depth, for split-K.
  int choose_parts(const MatrixTile& tile) const {
    const std::int64_t idle = target_.multiprocessors / blocks_of(tile);
    return static_cast<int>(nest_.parts_of_depth(nest_.knobs.choose(
        "depth_parts", static_cast<int>(std::max<std::int64_t>(idle, 1)), {1, 2, 4, 8})));
  }

  // Whether the results pass through shared memory, as the lanes of a row would not fill a sector.
  bool stages_results(const MatrixTile& tile) const {
    const Product& product = nest_.product;
    const int rank = product.result.rank();
    const int bytes = product.result.type().bytes();
    const bool is_matrix =
        product.row_axes == std::vector{rank - 2} && product.column_axes == std::vector{rank - 1};
    if (!is_matrix || !product.stores_vectors || product.in_place ||
        product.result.definition()->types.size() > 1 || !target_.places_shared ||
        std::int64_t{tile.rows} * tile.columns * bytes > shared_bytes_ ||
        product.result.type().is_complex()) {
      return false;
    }
    return nest_.knobs.choose("staged", lanes_.block_columns() * bytes < sector_bytes ? 1 : 0,
                              {0, 1}) != 0;
  }

  void store_together(const Var& rows, const Var& columns) {
    Stage copy = nest_.result;
    const auto [part, lane] =
        copy.split(columns, target_.vector_bytes / nest_.product.result.type().bytes());
    copy.vectorize(lane).bind(copy.fuse({rows, part}), all_threads);
  }

  // Blocks start in order. In groups that are a few tiles across, those that run at once share more
  // of their operands in the cache. Returns the innermost of their loops, and a tile's two.
  std::array<Var, 3> spread_blocks(const MatrixTile& tile, bool may_group) {
    Stage c = nest_.result;
    const auto [down, rows] = c.split(nest_.left.loop, tile.rows);
    const auto [across, columns] = c.split(nest_.right.loop, tile.columns);
    const bool by_rows = nest_.left.count.is_exact;
    const Count& count = by_rows ? nest_.left.count : nest_.right.count;
    // A group that ran past the last tile would have blocks with nothing to do.
    const std::int64_t tiles = divide_up(count.most, by_rows ? tile.rows : tile.columns);
    const bool waves = may_group && count.is_exact && blocks_of(tile) > target_.multiprocessors;
    const int size =
        !waves ? 1
               : std::gcd(nest_.knobs.choose("block_group", largest_block_group, {1, 4, 16}),
                          static_cast<int>(tiles));
    if (size == 1) {
      nest_.reorder({down, across, rows, columns});
      c.bind(nest_.fuse_batch({down}), block_y).bind(across, block_x);
      return {across, rows, columns};
    }
    const auto [group, member] = c.split(by_rows ? down : across, size);
    const Var other = by_rows ? across : down;
    nest_.reorder({group, other, member, rows, columns});
    c.bind(nest_.fuse_batch({group}), block_z).bind(other, block_y).bind(member, block_x);
    return {member, rows, columns};
  }

  ProductNest& nest_;
  const ir::TargetInfo& target_;
  const ir::LaneLayout lanes_;
  const ir::MatrixUnit& unit_;
  const bool in_groups_;
  const std::int64_t shared_bytes_;
};

}  // namespace

void tile_for_matrix_unit(ProductNest& nest, const Target& target) {
  Tiler(nest, target).schedule();
}

}  // namespace warpfold::ops
