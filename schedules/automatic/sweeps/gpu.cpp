// A sweep on a GPU's multiply-adds, with every factor in shared memory.
#include <algorithm>

#include "ir/matrix_unit.h"
#include "schedules/automatic/sweeps/tiles.h"

namespace warpfold::ops {
namespace {

// A thread has this many rows, and this many threads share out their keys.
constexpr int rows_each = 4;
constexpr int lanes = 16;
constexpr int longest_side = 64;
constexpr int slab_depth = 32;
// Shared memory for the warps of a block to combine one value.
constexpr int exchange_bytes = 256;

// Threads along y share out the rows, and those along x the keys or the columns. Returns the loops
// that are left to each.
std::vector<Var> spread(Stage stage, const Var& rows, const Var& other = {}) {
  const auto [group, row] = stage.split(rows, rows_each);
  stage.bind(group, thread_y).unroll(row);
  if (!other.defined()) return {row};
  const auto [step, lane] = stage.split(other, lanes);
  stage.bind(lane, thread_x).unroll(step).reorder({group, lane, step, row});
  return {step, row};
}

}  // namespace

std::optional<SweepTile> gpu_sweep_tile(const tensor::Sweep& sweep, const Target& target) {
  const auto bytes_of = [](const Expr& factor) { return ir::unwidened(factor)->type.bytes(); };
  SweepTile tile{longest_side, longest_side};
  const auto needed = [&] {
    const std::int64_t row = tile.rows + rows_each;
    std::int64_t bytes = exchange_bytes;
    for (const tensor::Sweep::Product& product : sweep.products) {
      const std::int64_t whole = *product.depth.extent.constant();
      const std::int64_t depth = is_deep(whole) ? slab_depth : whole;
      bytes +=
          depth * row * bytes_of(product.left) + tile.keys * (depth * bytes_of(product.right) + 4);
    }
    const tensor::Sweep::Sum* const wide = sweep.wide_sum();
    if (wide == nullptr) return bytes;
    return bytes + tile.keys * (*sweep.column.extent.constant() * bytes_of(wide->value) +
                                row * sweep.type.bytes());
  };
  while (needed() > target.cache_bytes()) {
    if (tile.rows == rows_each) return std::nullopt;
    (tile.keys >= tile.rows && tile.keys > lanes ? tile.keys : tile.rows) /= 2;
  }
  return tile;
}

void tile_sweep_on_gpu(const Schedule& s, const SweepFold& fold, const SweepRoot& root) {
  spread(Stage(root.stage).bind(root.task, block_x), root.row, root.column);
  const Stage tiles = s[fold.tiles[0]];
  if (!ir::equal(root.row, tiles.axis(-2))) spread(tiles, tiles.axis(-2), tiles.axis(-1));
  for (const Tensor& t : fold.row_maps) spread(s[t], s[t].axis(0));
  for (const Tensor& t : fold.row_totals) spread(s[t], s[t].axis(0), s[t].reduce_axis());
  for (const Tensor& t : fold.maps) spread(s[t], s[t].axis(1), s[t].axis(0));
  std::vector<Tensor> products = fold.products;
  products.insert(products.end(), {fold.next_sums, fold.skipping.careful});
  for (const Tensor& t : products) {
    if (!t.definition()) continue;
    const std::vector<Var> inner = spread(s[t], s[t].axis(1), s[t].axis(0));
    s[t].reorder({s[t].reduce_axis(), inner[0], inner[1]});
  }
  for (std::size_t p = 0; p < fold.products.size(); ++p) {
    if (!is_deep(*fold.rights[p].shape()[1].constant())) continue;
    Stage product = s[fold.products[p]];
    const Var slab = product.split(product.reduce_axis(), slab_depth)[0];
    for (const Tensor& t : {fold.lefts[p], fold.rights[p]}) s[t].compute_at(product, slab);
  }

  const auto share_out = [&](Stage stage, const Var& slow, const Var& fast) {
    stage.bind(stage.split(slow, fold.tile_rows / rows_each)[1], thread_y);
    stage.bind(stage.split(fast, lanes)[1], thread_x);
  };
  // Neighbouring threads load neighbouring elements. Padding keeps them in different banks.
  const auto load = [&](const Tensor& t, int row, int padding) {
    share_out(s[t].store_in(shared).pad_storage(1, padding), s[t].axis(row), s[t].axis(1 - row));
  };
  for (const Tensor& t : fold.lefts) load(t, 1, rows_each);
  for (const Tensor& t : fold.rights) load(t, 0, std::max(f32.bytes() / t.type().bytes(), 1));
  if (!fold.values.definition()) return;
  load(fold.values, 0, 0);
  spread(s[fold.sums], s[fold.sums].axis(1), s[fold.sums].axis(0));
  s[fold.weights].store_in(shared).pad_storage(1, rows_each);
  if (!fold.skipping.probe.definition()) return;
  const Stage probe = s[fold.skipping.probe];
  share_out(probe, probe.reduce_axis(0), probe.reduce_axis(1));
}

}  // namespace warpfold::ops
