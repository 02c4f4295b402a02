// Products on a CPU: register tiles, and the blocks that keep their operands in cache.
#include <algorithm>
#include <bit>
#include <numeric>

#include "ir/target_info.h"
#include "schedules/automatic/products/nest.h"
#include "scheduling/graph.h"
#include "tensor/reads.h"

namespace warpfold::ops {
namespace {

// Each row of a register tile may need an address register of its own.
constexpr std::int64_t most_tile_rows = 8;
// Independent chains of multiply-adds, to cover their latency.
constexpr std::int64_t chains = 8;
// Packing a block costs about as much as two rows of its product.
constexpr std::int64_t fewest_rows_per_packing = 128;
constexpr std::int64_t most_block_rows = 1024;
constexpr std::int64_t most_block_columns = 256;
constexpr std::int64_t streamed_sum_bytes = 64 << 10;
constexpr std::int64_t prefetch_bytes = 2048;
// Up to this many rows do not repay packing.
constexpr std::int64_t most_streamed_rows = 16;
// Reading less of a streamed operand takes no longer than handing it to another thread.
constexpr std::int64_t least_task_bytes = 256 << 10;

// `rows` by `panels` vectors of `width` elements, in blocks of whole tiles.
struct CpuProductTile {
  std::int64_t columns() const { return panels * width; }

  std::int64_t rows = 1;
  std::int64_t panels = 1;
  std::int64_t width = 1;
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 1;
  std::int64_t block_depth = 0;  // 0 for all of it.
  std::int64_t task_depth = 0;   // 0 unless threads share the depth.
  std::int64_t unroll = 1;
  bool packs = false;
  bool looks_ahead = false;         // To the next tile's rows.
  bool fetches_next_block = false;  // Of weights that were packed ahead of the call.
};

// The greatest up to `n`, or 1.
std::int64_t power_of_two_in(std::int64_t n) {
  return static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(std::max<std::int64_t>(n, 1)));
}

std::int64_t lanes_of(DType type, const Target& target) {
  return target.vector_bytes() / type.bytes();
}

// As many accumulators as fit beside one step's operands.
CpuProductTile register_tile(const ProductNest& nest, const Side& across, const Side& along,
                             const Target& target) {
  const Product& product = nest.product;
  const DType type = along.stage.type();
  CpuProductTile tile{.width = panel_width(along.stage.shape()[along.outer_axis], type, target)};
  const std::int64_t vectors = tile.width / lanes_of(type, target);
  const std::int64_t spare = target.vector_registers() - vectors - 1 - product.temporaries;
  const std::int64_t room = std::max<std::int64_t>(spare / (vectors * product.accumulators), 1);
  const auto most = static_cast<int>(std::min(room, most_tile_rows));
  const int rows = nest.knobs.choose("tile_rows", most, {std::max(most - 1, 1)});
  tile.rows = even_part(across.count.most, rows, 1);
  const std::int64_t wanted = std::min(divide_up(chains, tile.rows * vectors), room / tile.rows);
  tile.panels = power_of_two_in(std::min(wanted, divide_up(along.count.most, tile.width)));
  return tile;
}

// Rows of the large operand are read once, in long runs, and the sums wait in the first cache.
// Threads share the depth rather than cut those runs.
CpuProductTile streaming_tile(const ProductNest& nest, const Side& narrow, const Side& wide,
                              const Target& target) {
  CpuProductTile tile = register_tile(nest, narrow, wide, target);
  // Memory is read fastest a line from each stream in turn.
  tile.panels = std::min<std::int64_t>(tile.panels, nest.knobs.choose("panels", 1, {2, 4}));
  const std::int64_t bytes = wide.stage.type().bytes();
  tile.block_rows = round_up(narrow.count.most, tile.rows);
  tile.block_columns =
      even_part(wide.count.most, streamed_sum_bytes / (bytes * tile.block_rows), tile.columns());
  tile.block_depth = nest.knobs.choose("streams", 8, {4, 16});
  if (nest.depth_count.is_multiple_of(tile.block_depth)) tile.unroll = tile.block_depth;
  const std::int64_t blocks = nest.batch_count * divide_up(wide.count.most, tile.block_columns);
  const std::int64_t parts =
      std::min(target.multiprocessors() / blocks,
               nest.depth_count.most * tile.block_columns * bytes / least_task_bytes);
  if (parts > 1 && nest.depth_count.is_exact && !nest.in_one_order) {
    tile.task_depth = round_up(divide_up(nest.depth_count.most, parts), tile.block_depth);
  }
  return tile;
}

// A block of the right operand stays in the core's cache while the rows of the left pass by.
CpuProductTile blocked_tile(const ProductNest& nest, const Target& target) {
  const Count& rows = nest.left.count;
  const Count& columns = nest.right.count;
  const Knobs& knobs = nest.knobs;
  CpuProductTile tile = register_tile(nest, nest.left, nest.right, target);
  tile.packs = !nest.product.in_panels || (nest.product.decodes && rows.most > tile.rows);
  // Steps of several instructions are bound by the rate of issue, so the loop's own count.
  const bool busy = (nest.product.temporaries > 0 && nest.product.accumulators == 1) ||
                    (nest.product.decodes && !tile.packs);
  tile.unroll = knobs.choose("unroll", busy ? 8 : 4, {1, 2, 4, 8});
  const std::int64_t depth =
      even_part(nest.depth_count.most, knobs.choose("block_depth", most_block_depth, {256, 512}),
                tile.unroll);
  if (depth < nest.depth_count.most) tile.block_depth = depth;
  while (tile.unroll > 1 && !nest.depth_count.is_multiple_of(tile.unroll)) tile.unroll /= 2;

  const std::int64_t cached = target.cache_bytes() / nest.right.stage.type().bytes();
  tile.fetches_next_block =
      !tile.packs && rows.most > tile.rows && columns.most * nest.depth_count.most > cached / 4;
  const std::int64_t fits = cached / (tile.fetches_next_block ? 4 : 2);
  const auto widest = static_cast<int>(std::min(power_of_two_in(fits / depth), most_block_columns));
  tile.block_columns =
      even_part(columns.most, knobs.choose("block_columns", widest, {widest / 2, 2 * widest}),
                tile.columns());

  const std::int64_t blocks = nest.batch_count * divide_up(columns.most, tile.block_columns);
  const std::int64_t fewest = tile.packs ? fewest_rows_per_packing : fewest_rows_per_packing / 4;
  const std::int64_t share = divide_up(rows.is_exact ? rows.most : 2 * fewest_rows_per_packing,
                                       divide_up(target.multiprocessors(), blocks));
  const auto tallest = static_cast<int>(std::clamp(share, fewest, most_block_rows));
  const std::int64_t limit = knobs.choose("block_rows", tallest, {tallest / 4, 4 * tallest});
  tile.block_rows = even_part(rows.most, round_up(limit, tile.rows), tile.rows);

  const std::int64_t left_bytes = tile.block_rows * depth * nest.left.stage.type().bytes();
  const bool leaves_cache = left_bytes > target.cache_bytes() / 2 && tile.unroll > 1;
  tile.looks_ahead =
      nest.batch.empty() && knobs.choose("look_ahead", busy && leaves_cache ? 1 : 0, {0, 1}) != 0;
  return tile;
}

// The inner loop reads this operand a row at a time. One that is costly to read, or that lies the
// other way, is first copied by a kernel of its own.
void provide_rows(Schedule& s, const Side& side, const Target& target) {
  Stage stage = s[side.stage];
  if (side.is_plain && side.along_depth) {
    stage.compute_inline();
    return;
  }
  std::vector<int> order(side.stage.rank() - 2);
  std::iota(order.begin(), order.end(), 0);
  order.insert(order.end(), {side.outer_axis, side.depth_axis});
  stage.reorder_storage(order);

  const std::int64_t lanes = lanes_of(side.stage.type(), target);
  const auto [group, row] = stage.split(stage.axis(side.outer_axis), 2 * lanes);
  const auto [step, lane] = stage.split(stage.axis(side.depth_axis), lanes);
  side.along_depth ? stage.reorder({group, row, step, lane})
                   : stage.reorder({group, step, row, lane});
  const std::vector<Var> loops = stage.loops();
  stage.vectorize(lane).parallel(stage.fuse({loops.begin(), loops.end() - 3}));
}

std::vector<Expr> axes_of(const Stage& stage, const Tensor& tensor) {
  std::vector<Expr> axes;
  for (int d = 0; d < tensor.rank(); ++d) axes.push_back(stage.axis(d));
  return axes;
}

// Lays a block out as [panel, depth, width], which is the order in which the tiles read it.
void pack_panels(Stage stage, const Side& side, const CpuProductTile& tile) {
  std::vector<int> order(side.stage.rank() - 2);
  std::iota(order.begin(), order.end(), 0);
  order.insert(order.end(), {side.outer_axis, side.depth_axis, side.outer_axis + 1});
  stage.split_storage(side.outer_axis, tile.width).reorder_storage(order);
  const Var k = stage.axis(side.depth_axis);
  const auto [panel, lane] = stage.split(stage.axis(side.outer_axis), tile.width);
  if (side.along_depth) stage.reorder({panel, k, lane});
  stage.vectorize(lane);
  if (side.along_depth) return;
  // The runs are too short for the hardware to see them coming.
  std::vector<Expr> ahead = axes_of(stage, side.stage);
  ahead[side.depth_axis] =
      k + divide_up(prefetch_bytes, tile.block_columns * side.stage.type().bytes());
  stage.prefetch(side.stage(ahead));
}

// The index at which the result reads an operand.
Tuple index_in(const ProductNest& nest, const Side& side) {
  const scheduling::Node* result = nest.schedule.graph().find(nest.product.result.definition());
  return tensor::reads_of(result->definition, side.stage.definition())[0]->args;
}

// While a tile works on one panel, it asks for one row of the tile below.
Expr element_below(const ProductNest& nest, const CpuProductTile& tile) {
  Tuple at = index_in(nest, nest.left);
  const std::int64_t turns = std::min(tile.rows, tile.block_columns / tile.columns());
  const Expr turn =
      nest.right.axes.empty() ? Expr(0) : nest.right.axes.back() / tile.columns() % turns;
  at[nest.left.outer_axis] = at[nest.left.outer_axis] + tile.rows + turn;
  return nest.left.stage(at);
}

// Weights come from memory. So the tiles that pass over one block take turns to ask for the lines
// of the next, each in step with its own reads.
void fetch_next_block(ProductNest& nest, const CpuProductTile& tile, const Var& loop,
                      const Target& target) {
  const Side& right = nest.right;
  Tuple next = index_in(nest, right);
  Expr& k = next[right.depth_axis];
  Expr& column = next[right.outer_axis];
  if (const std::int64_t depth = tile.block_depth; depth > 0) {
    const Expr is_last = k / depth == (nest.depth_count.most - 1) / depth;
    column = select(is_last, column + tile.block_columns, column);
    k = select(is_last, k % depth, k + depth);
  } else {
    column = column + tile.block_columns;
  }
  const std::int64_t per_line = target.info().cache_line_bytes / right.stage.type().bytes();
  const std::int64_t lines_per_step = divide_up(tile.width, per_line);
  const std::int64_t lines = lines_per_step * tile.unroll;
  const std::int64_t turns = std::min(power_of_two_in(tile.block_rows / tile.rows), lines);
  const Expr turn = index_in(nest, nest.left)[nest.left.outer_axis] / tile.rows % turns;
  for (std::int64_t i = 0; i < lines / turns; ++i) {
    const Expr line = turn * (lines / turns) + i;
    Tuple at = next;
    at[right.depth_axis] = k + line / lines_per_step;
    at[right.outer_axis] = column + line % lines_per_step * per_line;
    nest.result.prefetch(right.stage(at), loop);
  }
}

// Each step multiplies single elements of `across` by vectors of `along`.
void apply(const CpuProductTile& tile, ProductNest& nest, const Side& across, const Side& along,
           const Target& target) {
  Stage c = nest.result;
  const auto [ib, io, ii] = c.split(across.loop, tile.block_rows / tile.rows, tile.rows);
  const auto [jb, jo, jp, jj] =
      c.split(along.loop, tile.block_columns / tile.columns(), tile.panels, tile.width);
  Var depth = nest.depth;
  std::vector<Var> order{jb, ib};
  for (const std::int64_t part : {tile.task_depth, tile.block_depth}) {
    if (part == 0) continue;
    const auto [outer, inner] = c.split(depth, part);
    order.push_back(outer);
    depth = inner;
  }
  const auto [ko, ki] = c.split(depth, tile.unroll);
  const Var slab = order.back();
  order.insert(order.end(), {io, jo, ko, ki, ii, jp, jj});
  nest.reorder(order);
  if (tile.task_depth > 0) {
    c.parallel(nest.fuse_batch({jb})).parallel(order[2]);
  } else {
    if (!nest.batch.empty()) c.parallel(nest.fuse_batch({}));
    c.parallel(jb);
  }
  c.parallel(ib);
  c.unroll(ki).unroll(ii).unroll(jp).vectorize(jj);
  // A last tile whose rows are known gets code of its own, without the others.
  if (!across.count.is_exact || across.count.most > tile.block_rows || across.axes.size() > 1) {
    nest.clamp(across);
  }
  // A shallow tile would otherwise wait for the lines that it stores to.
  if (nest.depth_count.most <= most_shallow_depth && nest.product.row_axes.size() == 1 &&
      tile.block_depth == 0) {
    std::vector<Expr> element = axes_of(c, nest.product.result);
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      element[nest.product.row_axes[0]] = across.axes[0] + row;
      c.prefetch(nest.product.result(element), jo);
    }
  }
  if (tile.looks_ahead) c.prefetch(element_below(nest, tile), ko);
  if (tile.fetches_next_block) fetch_next_block(nest, tile, ko, target);
  Stage operand = nest.schedule[along.stage];
  if (tile.packs) {
    pack_panels(operand.compute_at(c, slab), along, tile);
  } else {
    operand.compute_inline();
  }
}

// Both operands lie along the depth, so each result is summed in the lanes of a vector.
void dot_products(ProductNest& nest, const Side& narrow, const Side& wide, const Target& target) {
  Stage c = nest.result;
  const std::int64_t sums = std::max<std::int64_t>(chains / nest.product.accumulators, 1);
  const std::int64_t rows = std::clamp<std::int64_t>(sums / narrow.count.most, 1, wide.count.most);
  const std::int64_t vectors = std::max<std::int64_t>(sums / (rows * narrow.count.most), 1);
  const auto [step, lane] = c.split(nest.depth, vectors * lanes_of(wide.stage.type(), target));
  c.vectorize(lane);
  provide_rows(nest.schedule, narrow, target);
  nest.schedule[wide.stage].compute_inline();

  const auto [group, row] = c.split(wide.loop, rows);
  const auto [once, few] = c.split(narrow.loop, narrow.count.most);
  nest.reorder({once, group, step, row, few, lane});
  c.parallel(nest.fuse_batch({once, group})).unroll(row).unroll(few);
  nest.clamp(narrow);
  nest.clamp(wide);
}

}  // namespace

int panel_width(const Expr& columns, DType type, const Target& target) {
  const std::int64_t lanes = lanes_of(type, target);
  const std::int64_t widest = lanes * target.vector_registers() / 8;
  const std::int64_t wanted = std::clamp(columns.constant().value_or(widest), lanes, widest);
  return static_cast<int>(power_of_two_in(2 * wanted - 1));
}

void tile_on_cpu(ProductNest& nest, const Target& target) {
  const auto [narrow, wide] = nest.narrow_and_wide();
  const bool unpacked = !nest.product.in_panels;
  const bool deep = nest.depth_count.most >= 2 * lanes_of(wide.stage.type(), target);
  const bool any_order = !nest.product.ordered && !nest.in_one_order;
  const bool short_and_wide =
      narrow.count.most <= most_streamed_rows && wide.count.most > most_block_columns;
  if (unpacked && wide.along_depth && narrow.is_skinny() && deep && any_order) {
    dot_products(nest, narrow, wide, target);
  } else if (unpacked && !wide.along_depth && (narrow.is_skinny() || short_and_wide)) {
    apply(streaming_tile(nest, narrow, wide, target), nest, narrow, wide, target);
    if (narrow.is_costly) return provide_rows(nest.schedule, narrow, target);
    nest.schedule[narrow.stage].compute_inline();
  } else {
    apply(blocked_tile(nest, target), nest, nest.left, nest.right, target);
    provide_rows(nest.schedule, nest.left, target);
  }
}

}  // namespace warpfold::ops
