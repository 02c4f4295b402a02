// Products on a GPU: register tiles over double-buffered tiles in shared memory.
#include <algorithm>
#include <array>
#include <numeric>

#include "schedules/automatic/products/nest.h"
#include "schedules/tiling/loops.h"

namespace warpfold::ops {
namespace {

// A block's rows are thread_z and thread_x, so that neighbouring lanes share their columns and
// every other lane shares its rows: a warp's reads of both tiles are broadcasts.
constexpr std::int64_t row_threads = 16;
constexpr std::int64_t paired_rows = 2;
// With more, half as many threads hold twice the columns each, and read shared memory less.
constexpr int ordinary_registers = 128;
// The depth between two barriers.
constexpr std::int64_t least_depth = 8;
constexpr std::int64_t sector_bytes = 32;
// A skinny product's block.
constexpr std::int64_t block_threads = 256;
constexpr std::int64_t loads_in_flight = 4;

// Each thread holds `row_groups` by `column_groups` squares of `vector` elements a side.
struct GpuProductTile {
  std::int64_t rows() const { return row_threads * vector * row_groups; }
  std::int64_t columns() const { return column_threads * vector * column_groups; }
  std::int64_t per_thread() const { return vector * vector * row_groups * column_groups; }
  std::int64_t blocks(const ProductNest& nest) const {
    return nest.batch_count * divide_up(nest.left.count.most, rows()) *
           divide_up(nest.right.count.most, columns());
  }

  std::int64_t column_threads = 1;
  std::int64_t vector = 1;
  int row_groups = 2;
  int column_groups = 4;
  std::int64_t run = least_depth;  // What neighbouring lanes load of a row that is along the depth.
  std::int64_t depth = least_depth;
  std::int64_t unroll = least_depth;
};

// Two for each multiprocessor, or nearly: a few fewer are no reason for a smaller tile.
std::int64_t enough_blocks(const Target& target) { return 2 * target.multiprocessors() * 15 / 16; }

std::int64_t vector_of(const Side& side, const Target& target) {
  return std::min(4, target.vector_bytes() / side.stage.type().bytes());
}

// The largest tile that leaves half of the registers free, and the device enough blocks.
GpuProductTile choose_tile(const ProductNest& nest, const Target& target) {
  const bool roomy = target.vector_registers() > ordinary_registers;
  GpuProductTile tile{.column_threads = roomy ? row_threads / 2 : row_threads,
                      .vector = vector_of(nest.right, target)};
  const std::int64_t words =
      divide_up(nest.right.stage.type().bytes(), 4) * nest.product.accumulators;
  // A step that takes several instructions needs fewer results to cover its loads, and more
  // registers for each. With no loop at all, every operand would be loaded at once.
  const bool crowded = nest.product.temporaries > 0 || nest.depth_count.most <= 2 * least_depth;
  const std::int64_t room = divide_up(target.vector_registers(), crowded ? 4 : 2) / words;
  const auto shrink = [&] {
    (tile.column_groups > tile.row_groups ? tile.column_groups : tile.row_groups) /= 2;
  };
  while (tile.column_groups > 1 && nest.right.count.most <= tile.columns() / 2)
    tile.column_groups /= 2;
  // Each single load holds an address of its own.
  if (!nest.left.in_vectors() || !nest.right.in_vectors())
    tile.column_groups = std::min(tile.column_groups, 2);
  if (nest.left.count.most <= tile.rows() / 2) tile.row_groups = 1;
  while (tile.row_groups * tile.column_groups > (roomy ? 2 : 1) &&
         tile.blocks(nest) < enough_blocks(target))
    shrink();
  while (tile.row_groups * tile.column_groups > 1 && tile.per_thread() > room) shrink();
  tile.row_groups = nest.knobs.choose("row_groups", tile.row_groups, {1, 2});
  tile.column_groups = nest.knobs.choose("column_groups", tile.column_groups, {1, 2, 4});
  // A small tile has less work to put between two barriers.
  const bool small = 4 * tile.per_thread() <= room;
  // Narrow elements fill a sector only in a deeper tile. That costs resident blocks, unless it is
  // the smallest tile or registers are what limits them.
  const std::int64_t per_sector = sector_bytes / nest.product.source_bytes;
  const bool narrow = per_sector > least_depth && (nest.left.along_depth || nest.right.along_depth);
  const bool deep = small || (narrow && (roomy || tile.row_groups * tile.column_groups == 1));
  tile.depth = nest.knobs.choose("depth", deep ? 2 * least_depth : least_depth, {8, 16});
  tile.run = std::clamp(per_sector, least_depth, tile.depth);
  // A code generator may form all the terms of an unrolled run before it combines any.
  tile.unroll = nest.product.fused ? tile.depth : least_depth / 2;
  return tile;
}

// If `blocks` leave the device idle, shares the depth among more (split-K), in multiples of `unit`.
// Returns the loop over one block's part.
Var share_depth(ProductNest& nest, std::int64_t blocks, std::int64_t unit, const Target& target) {
  return nest.share_depth(enough_blocks(target) / blocks, unit);
}

// The block's threads copy a tile together, in the order of its source, and store it depth first.
void load_together(Stage stage, const Side& side, const GpuProductTile& tile) {
  std::vector<int> order(side.stage.rank() - 2);
  std::iota(order.begin(), order.end(), 0);
  order.insert(order.end(), {side.depth_axis, side.outer_axis});
  stage.store_in(shared).reorder_storage(order).double_buffer();

  const Var outer = stage.axis(side.outer_axis);
  const Var k = stage.axis(side.depth_axis);
  const std::int64_t width = side.in_vectors() ? tile.vector : 1;
  std::vector<Var> loops;
  if (side.along_depth) {
    // The stores transpose. Padding moves each step of the depth to other banks.
    const int last = side.stage.rank() - 1;
    stage.pad_storage(last, tile.vector);
    // The banks repeat after eight steps, so the next eight start two steps further on.
    if (tile.run > least_depth) stage.split_storage(last - 1, least_depth).pad_storage(last, 2);
    const auto [run, part, lane] = stage.split(k, tile.run / width, width);
    loops = {run, outer, part, lane};
  } else {
    const auto [part, lane] = stage.split(outer, width);
    loops = {k, part, lane};
  }
  stage.reorder(loops).vectorize(loops.back());
  const auto [round, z, y, x] =
      stage.split(stage.fuse({loops.begin(), loops.end() - 1}), row_threads / paired_rows,
                  tile.column_threads, paired_rows);
  stage.unroll(round).bind(z, thread_z).bind(y, thread_y).bind(x, thread_x);
}

// These spread a tile's rows or columns over the threads, and return the loops left to each.
std::array<Var, 2> spread_rows(Stage stage, const Var& loop, const GpuProductTile& tile) {
  const auto [group, z, x, lane] =
      stage.split(loop, row_threads / paired_rows, paired_rows, tile.vector);
  stage.bind(z, thread_z).bind(x, thread_x).unroll(group);
  return {group, lane};
}

std::array<Var, 2> spread_columns(Stage stage, const Var& loop, const GpuProductTile& tile) {
  const auto [group, y, lane] = stage.split(loop, tile.column_threads, tile.vector);
  stage.bind(y, thread_y).unroll(group);
  return {group, lane};
}

void through_shared_memory(ProductNest& nest, const Target& target) {
  const GpuProductTile tile = choose_tile(nest, target);
  Schedule& s = nest.schedule;
  Stage c = nest.result;
  const auto [ib, rows] = c.split(nest.left.loop, tile.rows());
  const auto [jb, columns] = c.split(nest.right.loop, tile.columns());
  const auto [ig, ii] = spread_rows(c, rows, tile);
  const auto [jg, jj] = spread_columns(c, columns, tile);
  const auto [ko, run, ki] = c.split(share_depth(nest, tile.blocks(nest), tile.depth, target),
                                     tile.depth / tile.unroll, tile.unroll);

  std::vector<Var> order = nest.batch;
  order.push_back(ib);
  for (const Var& loop : c.loops()) {
    const auto is_loop = [&](const Var& other) { return other.node() == loop.node(); };
    if (std::ranges::none_of(order, is_loop) &&
        std::ranges::none_of(std::array{ko, run, ki, ig, ii, jg, jj}, is_loop)) {
      order.push_back(loop);
    }
  }
  order.insert(order.end(), {ko, run, ki, ig, ii, jg, jj});
  c.reorder(order).bind(nest.fuse_batch({ib}), block_y).bind(jb, block_x).unroll(ki).unroll(ii);
  nest.product.stores_vectors ? c.vectorize(jj) : c.unroll(jj);

  for (const auto& [side, spread] :
       {std::pair(&nest.left, &spread_rows), {&nest.right, &spread_columns}}) {
    Stage fragment = s[s.cache_read(side->stage, local)].compute_at(c, ki);
    const Var outer = fragment.axis(side->outer_axis);
    fragment.reorder({fragment.axis(side->depth_axis), outer});
    fragment.vectorize(spread(fragment, outer, tile)[1]);
    load_together(s[side->stage].compute_at(c, ko), *side, tile);
  }
}

// A warp sums each result, with its lanes along the depth.
void dot_products(ProductNest& nest, const Side& narrow, const Side& wide, const Target& target) {
  Stage c = nest.result;
  const std::int64_t vector = wide.in_vectors() ? vector_of(wide, target) : 1;
  const std::int64_t warp = target.warp_size();
  const std::int64_t warps = block_threads / warp;
  const std::int64_t blocks = nest.batch_count * divide_up(wide.count.most, warps);
  const std::int64_t round = loads_in_flight * warp * vector;
  const auto [step, load, thread, lane] =
      c.split(share_depth(nest, blocks, round, target), loads_in_flight, warp, vector);
  c.unroll(load).bind(thread, thread_x).vectorize(lane);
  const auto [group, row] = c.split(wide.loop, warps);
  const auto [once, few] = c.split(narrow.loop, narrow.count.most);
  nest.reorder({once, group, row, step, load, few, thread, lane});
  c.bind(nest.fuse_batch({once, group}), block_x).bind(row, thread_y).unroll(few);
}

// Lanes lie along the wide side, and the block's warps each sum a run of the depth.
void stream_rows(ProductNest& nest, const Side& narrow, const Side& wide, const Target& target) {
  Stage c = nest.result;
  const std::int64_t vector = wide.in_vectors() ? vector_of(wide, target) : 1;
  const std::int64_t warp = target.warp_size();
  const std::int64_t warps = block_threads / warp;
  // This tile waits on memory alone, which takes several blocks on each multiprocessor to hide.
  const std::int64_t blocks = divide_up(nest.batch_count * wide.count.most, 2 * warp * vector);
  const auto [step, run, load] =
      c.split(share_depth(nest, blocks, warps * loads_in_flight, target), warps, loads_in_flight);
  const auto [group, thread, lane] = c.split(wide.loop, warp, vector);
  const auto [once, few] = c.split(narrow.loop, narrow.count.most);
  nest.reorder({once, group, thread, step, run, load, few, lane});
  c.bind(nest.fuse_batch({once, group}), block_x).bind(thread, thread_x).bind(run, thread_y);
  c.unroll(load).unroll(few).vectorize(lane);
}

}  // namespace

void tile_on_gpu(ProductNest& nest, const Target& target) {
  if (nest.product.unit != nullptr) return tile_for_matrix_unit(nest, target);
  const auto [narrow, wide] = nest.narrow_and_wide();
  if (!narrow.is_skinny() || nest.in_one_order || nest.product.ordered) {
    through_shared_memory(nest, target);
    return;
  }
  nest.schedule[wide.stage].compute_inline();
  if (narrow.is_costly) {
    spread_on_gpu(nest.schedule[narrow.stage], narrow.stage.shape(), 1, target);
  } else {
    nest.schedule[narrow.stage].compute_inline();
  }
  if (wide.along_depth) {
    dot_products(nest, narrow, wide, target);
  } else {
    stream_rows(nest, narrow, wide, target);
  }
}

}  // namespace warpfold::ops
