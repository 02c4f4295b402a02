// A sweep on a CPU: both kinds of product are register tiles, with vectors along the rows.
#include <algorithm>
#include <bit>

#include "schedules/automatic/sweeps/tiles.h"
#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

// A tile of sums is this many rows of vectors, or twice as many if a row is one vector.
constexpr int tile_height = 4;

// Each vector takes a register for each row of sums, and one to be loaded in.
int most_vectors(const Target& target) {
  return std::clamp((target.vector_registers() - 1) / (tile_height + 1), 1, 4);
}

// Makes the vectorized loop the innermost.
void in_vectors(Stage stage, const Var& axis, std::int64_t width) {
  const Var lane = stage.split(axis, width)[1];
  std::vector<Var> order = stage.loops();
  std::erase_if(order, [&lane](const Var& loop) { return loop.node() == lane.node(); });
  order.push_back(lane);
  stage.reorder(order).vectorize(lane);
}

std::vector<Tensor> key_tiles(const SweepFold& fold) {
  std::vector<Tensor> tiles = fold.rights;
  if (fold.values.definition()) tiles.push_back(fold.values);
  return tiles;
}

// For decoding, which is bound by memory. Vectors run along the keys, the depth and the values, and
// the tile's rows share each load.
void tile_few_rows(const Schedule& s, const SweepFold& fold, const Target& target) {
  const int lanes = target.vector_bytes() / fold.products[0].type().bytes();
  const auto by_rows = [&](const Tensor& tile) {
    Stage stage = s[tile];
    stage.reorder_storage({1, 0});
    return stage;
  };
  // The rows are unrolled just outside the vectors.
  const auto share_loads = [](Stage stage, const Var& axis, std::int64_t width) {
    const Var row = stage.axis(1);
    const Var lane = stage.split(axis, width)[1];
    std::vector<Var> order = stage.loops();
    std::erase_if(order, [&](const Var& loop) { return ir::is_among(loop, {row, lane}); });
    order.insert(order.end(), {row, lane});
    stage.reorder(order).unroll(row).vectorize(lane);
  };
  for (const Tensor& tile : key_tiles(fold)) s[tile].compute_inline();
  for (const Tensor& left : fold.lefts) share_loads(by_rows(left), s[left].axis(0), lanes);
  for (const Tensor& map : fold.maps) share_loads(by_rows(map), s[map].axis(0), lanes);
  for (const Tensor& total : fold.row_totals) in_vectors(s[total], s[total].reduce_axis(), lanes);
  const Expr keys = fold.rights[0].shape()[0];
  for (std::size_t p = 0; p < fold.products.size(); ++p) {
    Stage product = by_rows(fold.products[p]);
    share_loads(product, product.reduce_axis(), fold.tile_rows > 1 ? lanes : 2 * lanes);
    product.prefetch(fold.rights[p](product.axis(0) + keys, product.reduce_axis()));
  }
  if (!fold.values.definition()) return;
  share_loads(by_rows(fold.sums), s[fold.sums].axis(0), lanes);
  Stage sums = by_rows(fold.next_sums);
  const int vectors = std::min(2 * tile_height, target.vector_registers() / 2 / fold.tile_rows);
  share_loads(sums, sums.axis(0),
              std::min<std::int64_t>(*fold.values.shape()[1].constant(),
                                     std::bit_floor<unsigned>(vectors) * lanes));
  sums.prefetch(fold.values(sums.reduce_axis() + keys, sums.axis(0)));
}

}  // namespace

SweepTile cpu_sweep_tile(const tensor::Sweep& sweep, std::int64_t most_rows, const Knobs& knobs,
                         const Target& target) {
  const int lanes = target.vector_bytes() / sweep.type.bytes();
  const int group = most_vectors(target) * lanes;
  if (most_rows > 0 && most_rows <= most_single_rows) {
    // The last tile and the one that is fetched ahead are mostly wasted, so a tile is short.
    return {.rows = static_cast<int>(std::min(row_multiple(sweep), most_rows)),
            .keys = knobs.choose("keys", 32, {64, 128, 256}),
            .along_keys = true};
  }
  const int most_keys = knobs.choose("keys", 64, {32, 128, 256});
  const auto keys = static_cast<int>(
      even_part(sweep.key.extent.constant().value_or(most_keys), most_keys, 2 * tile_height));
  if (most_rows > 0 && most_rows <= group)
    return {static_cast<int>(round_up(most_rows, lanes)), keys};
  const SweepWidths widths(sweep);
  const bool is_wide = 2 * group * (widths.depth + 2 * widths.values) * sweep.type.bytes() >
                       target.cache_bytes() / 2;
  const int rows = knobs.choose("groups", is_wide ? 1 : 2, {1, 2, 3, 4}) * group;
  return {static_cast<int>(even_part(most_rows > 0 ? most_rows : rows, rows, lanes)), keys};
}

void tile_sweep_on_cpu(const Schedule& s, const Stages& stages, const SweepFold& fold,
                       const SweepRoot& root, const Target& target) {
  const int lanes = target.vector_bytes() / fold.products[0].type().bytes();
  const int vectors = std::min(most_vectors(target), few_parts(fold.tile_rows, lanes));
  Stage(root.stage).parallel(root.task);
  if (fold.values.definition()) in_vectors(root.stage, root.column, vectors * lanes);
  if (fold.along_keys) return tile_few_rows(s, fold, target);

  // Both of these transpose a tile. They follow the rows of the side that is not in the cache yet.
  for (const Tensor& tile : fold.lefts) {
    Stage copy = s[tile];
    const auto [depths, depth] = copy.split(copy.axis(0), lanes);
    copy.reorder({copy.axis(1), depths, depth}).unroll(depth);
  }
  if (Stage results = s[fold.tiles[0]];
      fold.values.definition() && !ir::equal(results.axis(-1), root.column)) {
    in_vectors(results, results.axis(-1), lanes);
  }

  for (const Tensor& tile : key_tiles(fold)) {
    const bool is_plain = TileLoad(stages, tile).is_bare;
    is_plain ? void(s[tile].compute_inline()) : in_vectors(s[tile], s[tile].axis(1), lanes);
  }
  for (const std::vector<Tensor>& group :
       {fold.row_maps, fold.row_totals, fold.maps, std::vector{fold.sums, fold.careful_sums}}) {
    for (const Tensor& tile : group) {
      if (tile.definition()) in_vectors(s[tile], s[tile].axis(-1), vectors * lanes);
    }
  }
  std::vector<Tensor> products = fold.products;
  if (fold.values.definition()) products.push_back(fold.next_sums);
  for (const Tensor& tile : products) {
    Stage product = s[tile];
    const auto [rows, row] = product.split(product.axis(0), tile_height * (vectors > 1 ? 1 : 2));
    const auto [columns, vector, lane] = product.split(product.axis(1), vectors, lanes);
    const auto [depths, depth] = product.split(product.reduce_axis(), 4);
    product.reorder({rows, columns, depths, depth, row, vector, lane});
    product.unroll(depth).unroll(row).unroll(vector).vectorize(lane);
  }
  if (fold.probe.definition())
    in_vectors(s[fold.probe], s[fold.probe].reduce_axis(1), tile_height * lanes);
}

}  // namespace warpfold::ops
