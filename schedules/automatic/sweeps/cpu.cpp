// A sweep on a CPU: both kinds of product are register tiles, with vectors along the rows.
#include <algorithm>
#include <bit>

#include "schedules/automatic/sweeps/tiles.h"
#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

// A tile of sums is usually this many rows of vectors, and at most twice as many.
constexpr int tile_height = 4;
// Rescaling the sums, once in each step, costs about as much as this many keys.
constexpr int keys_per_rescaling = 6;
// The tiles may have one row that is not needed for this many that are.
constexpr int most_waste = 16;
// A step reads and writes the totals of a cross sum, which is little beside the work of these rows.
constexpr int rows_beside_cross_sums = 64;

// Each vector takes a register for each row of sums, and one to be loaded in. A power of two of
// them can go through the elementwise stages side by side, which hides an exponential's latency.
int most_vectors(const Target& target) {
  const unsigned fit = std::clamp((target.vector_registers() - 1) / (tile_height + 1), 1, 4);
  return static_cast<int>(std::bit_floor(fit));
}

// The registers' share of a product. It divides the sweep's tile, so that no multiply-add is idle.
struct RegisterTile {
  RegisterTile(int all_vectors, const Target& target) : vectors(most_vectors(target)) {
    while (all_vectors % vectors != 0) --vectors;
    const unsigned fits = (target.vector_registers() - 1) / vectors - 1;
    height = std::min(static_cast<int>(std::bit_floor(fits)), 2 * tile_height);
  }

  int vectors;
  int height = 1;
};

// Of up to `most` keys in a step, the number that wastes least on the last step and on rescaling.
int keys_per_step(std::int64_t all, int most) {
  const auto cost = [&](int keys) { return divide_up(all, keys) * (keys + keys_per_rescaling); };
  int best = most;
  for (int keys = most; keys > 0; keys -= 2 * tile_height) {
    if (cost(keys) < cost(best)) best = keys;
  }
  return best;
}

// Makes the vectorized loop the innermost.
void in_vectors(Stage stage, const Var& axis, std::int64_t width) {
  const Var lane = stage.split(axis, width)[1];
  std::vector<Var> order = stage.loops();
  std::erase_if(order, [&lane](const Var& loop) { return loop.node() == lane.node(); });
  order.push_back(lane);
  stage.reorder(order).vectorize(lane);
}

// Computes each square of a tile in vectors along its first axis, and stores it along the second.
void transpose_in_registers(Schedule s, const Tensor& tile, int lanes) {
  const Tensor square = s.cache_write(tile, local);
  Stage stage = s[tile];
  const auto [rows, row] = stage.split(stage.axis(1), lanes);
  const auto [columns, column] = stage.split(stage.axis(0), lanes);
  stage.reorder({rows, columns, column, row}).unroll(column).vectorize(row);
  Stage own = s[square].compute_at(stage, columns).reorder_storage({1, 0});
  own.reorder({own.axis(1), own.axis(0)}).unroll(own.axis(1)).vectorize(own.axis(0));
}

// The vectors run along the product's second axis.
void in_register_tiles(Stage product, const RegisterTile& registers, int lanes) {
  const auto [rows, row] = product.split(product.axis(0), registers.height);
  const auto [columns, vector, lane] = product.split(product.axis(1), registers.vectors, lanes);
  const auto [depths, depth] = product.split(product.reduce_axis(), 4);
  product.reorder({columns, rows, depths, depth, row, vector, lane});
  product.unroll(depth).unroll(row).unroll(vector).vectorize(lane);
}

void tile_skipping(const Schedule& s, const SkippingSum& sum, int width, int lanes) {
  if (!sum.probe.definition()) return;
  in_vectors(s[sum.careful], s[sum.careful].axis(1), width);
  in_vectors(s[sum.probe], s[sum.probe].reduce_axis(1), tile_height * lanes);
}

// Here the vectors run along the columns, as the totals lie.
void tile_cross_sum(const Schedule& s, const SweepFold::Cross& cross, int lanes,
                    const Target& target) {
  in_vectors(s[cross.values], s[cross.values].axis(1), lanes);
  tile_skipping(s, cross.skipping, lanes, lanes);
  const RegisterTile registers(few_parts(*cross.share.shape()[1].constant(), lanes), target);
  in_register_tiles(s[cross.share], registers, lanes);
  Stage zeros = s[cross.totals];
  const std::vector<Var> loops = zeros.loops();
  zeros.parallel(zeros.fuse({loops.begin(), loops.end() - 2}));
  in_vectors(zeros, loops.back(), lanes);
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
  const int keys = keys_per_step(sweep.key.extent.constant().value_or(most_keys), most_keys);
  if (!sweep.crossing.empty()) {
    const int rows = std::max(rows_beside_cross_sums, group);
    return {static_cast<int>(even_part(most_rows > 0 ? most_rows : rows, rows, group)), keys};
  }
  if (most_rows > 0 && most_rows <= group)
    return {static_cast<int>(round_up(most_rows, lanes)), keys};
  // One group's tiles fit the first cache. Fewer rows may leave much less of the last tile empty.
  const bool wastes = (round_up(most_rows, group) - most_rows) * most_waste > most_rows;
  const int groups = knobs.choose("groups", 1, {2, 3, 4});
  return {wastes && groups == 1 ? std::min(group, 2 * lanes) : groups * group, keys};
}

void tile_sweep_on_cpu(const Schedule& s, const Stages& stages, const SweepFold& fold,
                       const SweepRoot& root, const Target& target) {
  const int lanes = target.vector_bytes() / fold.products[0].type().bytes();
  const RegisterTile registers(few_parts(fold.tile_rows, lanes), target);
  const int vectors = registers.vectors;
  Stage(root.stage).parallel(root.task);
  if (fold.values.definition()) in_vectors(root.stage, root.column, 2 * lanes);
  if (fold.along_keys) return tile_few_rows(s, fold, target);

  for (const Tensor& tile : fold.lefts) {
    TileLoad(stages, tile).along == 1 ? in_vectors(s[tile], s[tile].axis(1), lanes)
                                      : transpose_in_registers(s, tile, lanes);
  }
  if (Stage results = s[fold.tiles[0]];
      fold.values.definition() && !ir::equal(results.axis(-1), root.column)) {
    in_vectors(results, results.axis(-1), lanes);
  }

  for (const Tensor& tile : key_tiles(fold)) {
    const bool is_plain = TileLoad(stages, tile).is_bare;
    is_plain ? void(s[tile].compute_inline()) : in_vectors(s[tile], s[tile].axis(1), lanes);
  }
  // LLVM takes a vector apart if its length is no power of two.
  const int width = std::has_single_bit<unsigned>(vectors) ? vectors * lanes : lanes;
  for (const std::vector<Tensor>& group :
       {fold.row_maps, fold.row_totals, fold.maps, std::vector{fold.sums}}) {
    for (const Tensor& tile : group) {
      if (tile.definition()) in_vectors(s[tile], s[tile].axis(-1), width);
    }
  }
  for (const Tensor& tile : fold.products) in_register_tiles(s[tile], registers, lanes);
  if (fold.values.definition()) in_register_tiles(s[fold.next_sums], registers, lanes);
  tile_skipping(s, fold.skipping, width, lanes);
  for (const SweepFold::Cross& cross : fold.crossing) tile_cross_sum(s, cross, lanes, target);
}

}  // namespace warpfold::ops
