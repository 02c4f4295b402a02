// A sweep on a GPU's matrix unit. Each warp has some rows, whose scores never leave its registers.
#include <algorithm>
#include <bit>

#include "ir/typing.h"
#include "passes/fragments.h"
#include "schedules/automatic/sweeps/tiles.h"
#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

constexpr int most_rows_of_block = 128;
constexpr int most_keys = 64;
constexpr int fewest_keys = 16;
constexpr int slab_depth = 64;
constexpr int most_rows_each = 4;  // Of a tile that passes through registers.
// For addresses, fragments and what each row keeps.
constexpr int spare_registers = 56;

// What a block keeps of the factors, padded as the unit needs.
struct Widths {
  void add_product(std::int64_t depth) {
    ++products;
    is_deep(depth) ? slabs += slab_depth : whole_depths += depth;
  }

  int products = 0;
  std::int64_t whole_depths = 0;
  std::int64_t slabs = 0;
  std::int64_t values = 0;
};

const ir::MatrixUnit* unit_for(DType type, const ir::TargetInfo& target) {
  const auto found = std::ranges::find_if(target.matrix_units, [&](const ir::MatrixUnit& unit) {
    return unit.left == type && unit.right == type && unit.sum == f32 &&
           !unit.instruction.empty() && passes::lanes_can_give(target.lanes(), unit.left_layout);
  });
  return found == target.matrix_units.end() ? nullptr : &*found;
}

// How a block holds a tile of this shape, if it can.
struct Budget {
  Budget(const Widths& widths, const SweepTile& tile, const ir::TargetInfo& target) {
    const ir::LaneLayout lanes = target.lanes();
    const std::int64_t shared_bytes =
        target.portable_shared_bytes > 0 ? target.portable_shared_bytes : target.shared_bytes;
    const int bytes = tile.unit_type->bytes();
    const std::int64_t tile_bytes = (tile.keys * (widths.whole_depths + widths.values) +
                                     (tile.keys + tile.rows) * widths.slabs) *
                                    bytes;
    const bool in_groups = target.group_warps > 1;
    const bool holds_rows =
        passes::lanes_hold(lanes, unit_for(*tile.unit_type, target)->left_layout);
    // Twice the rows halve the reads of shared memory, where registers leave room for them.
    const bool doubles = holds_rows && !in_groups && (!target.copies_async || widths.slabs > 0);
    for (warp_rows = std::min(tile.rows, lanes.block_rows() * (doubles ? 2 : 1));
         warp_rows >= lanes.block_rows(); warp_rows /= 2) {
      const int threads = tile.rows / warp_rows * target.warp_size;
      std::int64_t registers =
          spare_registers * (holds_rows ? 1 : 2) +
          (target.copies_async ? 0 : tile_bytes / 4 / threads) +
          warp_rows * (widths.values + widths.products * tile.keys) / target.warp_size;
      // With a slab's many keys, their fragments count too.
      if (widths.slabs > 0) registers += tile.keys * fewest_keys * bytes / 4 / target.warp_size;
      const std::int64_t for_rows = warp_rows * widths.whole_depths * bytes / 4 / target.warp_size;
      // A group's instruction holds all its weights until it ends.
      const std::int64_t for_weights =
          in_groups ? warp_rows * tile.keys * bytes / 4 / target.warp_size : 0;
      rows_in_registers = registers + for_rows + for_weights <= target.most_registers && holds_rows;
      const std::int64_t room =
          shared_bytes - (rows_in_registers ? 0 : tile.rows * widths.whole_depths * bytes);
      buffers =
          static_cast<int>(std::min<std::int64_t>(room / tile_bytes, target.copies_async ? 2 : 1));
      fits = registers <= target.most_registers && threads <= target.max_threads &&
             buffers >= (target.copies_async ? 2 : 1);
      if (fits) return;
    }
  }

  bool fits = false;
  int warp_rows = 0;
  int buffers = 0;
  bool rows_in_registers = false;
};

}  // namespace

std::optional<SweepTile> matrix_sweep_tile(const tensor::Sweep& sweep, std::int64_t most_rows,
                                           bool may_round, const Knobs& knobs,
                                           const Target& target) {
  std::vector<Expr> factors;
  Widths widths;
  for (const tensor::Sweep::Product& product : sweep.products) {
    factors.insert(factors.end(), {product.left, product.right});
    widths.add_product(padded_for_unit(*product.depth.extent.constant()));
  }
  if (const tensor::Sweep::Sum* wide = sweep.wide_sum()) {
    if (sweep.skips_values || !(may_round || sweep.rounds_weights)) return std::nullopt;
    factors.push_back(wide->value);
    widths.values = padded_for_unit(*sweep.column.extent.constant());
  }
  const DType type = ir::unwidened(factors[0])->type;
  const auto has_type = [&](const Expr& factor) { return ir::unwidened(factor)->type == type; };
  if (sweep.type != f32 || !ir::is_half(type) || !std::ranges::all_of(factors, has_type) ||
      unit_for(type, target.info()) == nullptr) {
    return std::nullopt;
  }
  const int fewest_rows = target.info().lanes().block_rows();
  const auto wanted = static_cast<int>(std::bit_ceil<std::uint64_t>(std::clamp<std::int64_t>(
      most_rows > 0 ? most_rows : most_rows_of_block, fewest_rows, most_rows_of_block)));
  // A group's instructions need no registers for fragments, which leaves room for more scores. More
  // keys also share each slab of the rows.
  const bool more_keys = target.info().group_warps > 1 || widths.slabs > 0;
  const int usual_keys = most_keys * (more_keys && wanted == most_rows_of_block ? 2 : 1);
  for (int rows = std::max(knobs.choose("rows", wanted, {64, 128}), fewest_rows);
       rows >= fewest_rows; rows /= 2) {
    for (int keys = knobs.choose("keys", usual_keys, {32, 64, 128}); keys >= fewest_keys;
         keys /= 2) {
      const SweepTile tile{rows, keys, 1, type};
      if (Budget(widths, tile, target.info()).fits) return tile;
    }
  }
  return std::nullopt;
}

void tile_sweep_on_matrix_unit(const Schedule& s, const Stages& stages, const SweepFold& fold,
                               const SweepRoot& root, const Target& target) {
  Widths widths;
  for (const Tensor& t : fold.rights) widths.add_product(*t.shape()[1].constant());
  if (fold.values.definition()) widths.values = *fold.values.shape()[1].constant();
  const SweepTile tile{fold.tile_rows, static_cast<int>(*fold.rights[0].shape()[0].constant()), 1,
                       fold.rights[0].type()};
  const Budget budget(widths, tile, target.info());

  const auto own_rows = [&](Stage stage, const Var& rows) {
    const auto [warp, row] = stage.split(rows, budget.warp_rows);
    stage.bind(warp, thread_z);
    return std::array{warp, row};
  };
  const auto spread = [&](Stage stage, const Var& rows, const Var& columns) {
    const auto [warp, row] = own_rows(stage, rows);
    stage.bind(row, matrix_rows);
    if (columns.defined()) stage.reorder({warp, row, columns}).bind(columns, matrix_columns);
    return std::array{warp, row};
  };
  const auto multiply = [&](Stage stage, const Var& depth, std::vector<Var> outside = {}) {
    const auto [warp, row] = own_rows(stage, stage.axis(1));
    outside.insert(outside.begin(), warp);
    outside.insert(outside.end(), {row, stage.axis(0), depth});
    stage.reorder(outside).tensorize(row, stage.axis(0), depth);
  };
  const auto load = [&](const Tensor& t, int outer, int depth) {
    TileLoad copy(stages, t);
    copy.source.along_depth = copy.along == depth;
    const std::int64_t width = *t.shape()[depth].constant();
    if (!target.info().copies_async && copy.source.along_depth && !is_deep(width)) {
      const std::int64_t runs = *t.shape()[outer].constant() * width / copy.source.vector;
      const int threads = tile.rows / budget.warp_rows * target.warp_size();
      copy.source.rows_each = static_cast<int>(std::bit_floor<std::uint64_t>(
          std::clamp<std::int64_t>(runs / threads, 1, most_rows_each)));
    }
    return load_tile(s[t], outer, depth, copy.source, target.info());
  };

  spread(Stage(root.stage).bind(root.task, block_x), root.row, root.column);
  const Stage tiles = s[fold.tiles[0]];
  if (!ir::equal(root.row, tiles.axis(-2))) spread(tiles, tiles.axis(-2), tiles.axis(-1));
  if (fold.steps.definition()) {
    Stage steps = s[fold.steps].compute_at(root.stage, root.task);
    spread(steps, steps.axis(-2), steps.axis(-1));
  }
  for (const Tensor& t : fold.totals) {
    Stage stage = s[t].compute_at(root.stage, root.task);
    spread(stage, stage.axis(-1), stage.reduce_axis());
  }
  for (const Tensor& t : fold.lane_totals) spread(s[t], s[t].axis(1), s[t].axis(0));
  for (const Tensor& t : fold.row_maps) spread(s[t], s[t].axis(0), {});
  for (const Tensor& t : fold.row_totals) spread(s[t], s[t].axis(0), s[t].reduce_axis());
  for (const Tensor& t : fold.maps) spread(s[t], s[t].axis(1), s[t].axis(0));
  if (fold.masked.definition()) {
    Stage masked = s[fold.masked];
    const auto [warp, row] = spread(masked, masked.axis(1), masked.axis(0));
    masked.reorder({masked.reduce_axis(), row, masked.axis(0)});
  }
  for (std::size_t p = 0; p < fold.products.size(); ++p) {
    Stage product = s[fold.products[p]];
    Stage rows = s[fold.lefts[p]];
    if (is_deep(*fold.rights[p].shape()[1].constant())) {
      const auto [slab, depth] = product.split(product.reduce_axis(), slab_depth);
      multiply(product, depth, {slab});
      rows.compute_at(product, slab);
      s[fold.rights[p]].compute_at(product, slab);
      load(fold.lefts[p], 1, 0).pipeline(budget.buffers);
    } else {
      multiply(product, product.reduce_axis());
      budget.rows_in_registers ? void(spread(rows, rows.axis(1), rows.axis(0)))
                               : void(load(fold.lefts[p], 1, 0));
    }
    load(fold.rights[p], 0, 1).pipeline(budget.buffers);
  }
  if (!fold.values.definition()) return;
  Stage values = load(fold.values, 1, 0);
  if (fold.seen.definition()) {
    s[fold.seen].store_in(shared).bind(s[fold.seen].axis(0), all_threads);
  } else {
    values.pipeline(budget.buffers);
  }
  spread(s[fold.sums], s[fold.sums].axis(1), s[fold.sums].axis(0));
  multiply(s[fold.next_sums], s[fold.next_sums].reduce_axis());
}

}  // namespace warpfold::ops
