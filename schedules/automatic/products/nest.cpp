#include "schedules/automatic/products/nest.h"

#include <algorithm>

#include "scheduling/graph.h"

namespace warpfold::ops {
namespace {

constexpr std::int64_t least_part = 256;  // Of the depth, for a block that sums only that.

Count count_of(const Shape& sizes, std::int64_t bound) {
  Count count;
  for (const Expr& size : sizes) {
    if (!size.constant()) return {bound > 0 ? bound : Count::unbounded, false};
    count.most *= std::clamp<std::int64_t>(*size.constant(), 1, Count::unbounded);
    count.most = std::min(count.most, Count::unbounded);
  }
  count.is_exact = count.most < Count::unbounded;
  return count;
}

}  // namespace

ProductNest::ProductNest(Schedule& owner, const Product& whole, const Target& target)
    : schedule(owner),
      product(whole),
      result(owner[whole.result]),
      left{whole.left, whole.left.stage.rank() - 2, whole.left.stage.rank() - 1},
      right{whole.right, whole.right.stage.rank() - 1, whole.right.stage.rank() - 2},
      depth(result.reduce_axis()),
      depth_count(count_of({left.stage.shape().back()}, whole.most_depth)),
      in_one_order(target.is_batch_invariant()),
      // A product of packed weights has other tiles, and so other tuning records.
      knobs("product", {stage_of(owner.graph().find(whole.result.definition())->definition)},
            target) {
  depth_count.factor = product.depth_factor;
  const Shape& shape = product.result.shape();
  for (int d = 0; d < std::ssize(shape); ++d) {
    if (std::ranges::count(product.row_axes, d) + std::ranges::count(product.column_axes, d) > 0)
      continue;
    batch.push_back(result.axis(d));
    batch_count = std::min(batch_count * shape[d].constant().value_or(1), Count::unbounded);
  }
  batch_count = std::max<std::int64_t>(batch_count, 1);

  std::vector<Var> order;
  for (const auto& [side, positions] :
       {std::pair(&left, &product.row_axes), {&right, &product.column_axes}}) {
    Shape sizes;
    for (const int d : *positions) {
      order.push_back(side->axes.emplace_back(result.axis(d)));
      sizes.push_back(shape[d]);
    }
    side->count = count_of(sizes, side->most);
  }
  reorder(order);
  for (Side* side : {&left, &right}) {
    if (!side->axes.empty()) side->loop = result.fuse(side->axes);
  }
  // A vector gets a loop that runs once.
  if (left.axes.empty()) {
    const auto [columns, once] = result.split(right.loop, 1);
    right.loop = columns;
    left.loop = once;
  }
}

void ProductNest::reorder(const std::vector<Var>& loops) {
  std::vector<Var> order = batch;
  order.insert(order.end(), loops.begin(), loops.end());
  result.reorder(order);
}

Var ProductNest::fuse_batch(const std::vector<Var>& loops) {
  std::vector<Var> all = batch;
  all.insert(all.end(), loops.begin(), loops.end());
  return result.fuse(all);
}

std::int64_t ProductNest::parts_of_depth(std::int64_t most) const {
  return in_one_order ? 1
                      : std::max<std::int64_t>(std::min(most, depth_count.most / least_part), 1);
}

Var ProductNest::share_depth(std::int64_t most_parts, std::int64_t unit) {
  const std::int64_t parts = parts_of_depth(most_parts);
  if (parts == 1) return depth;
  const std::int64_t each =
      depth_count.is_exact ? divide_up(depth_count.most, parts) : 4 * least_part;
  const auto [part, rest] = result.split(depth, round_up(each, unit));
  result.bind(part, block_z);
  return rest;
}

void ProductNest::clamp(const Side& side) {
  if (product.in_place) return;
  for (const Var& axis : side.axes) result.clamp(axis);
}

std::pair<Side, Side> ProductNest::narrow_and_wide() const {
  const auto width = [](const Side& side) { return side.axes.empty() ? 0 : side.count.most; };
  return width(left) <= width(right) ? std::pair(left, right) : std::pair(right, left);
}

void tile_product(Schedule& schedule, const Product& product, const Target& target) {
  ProductNest nest(schedule, product, target);
  target.is_gpu() ? tile_on_gpu(nest, target) : tile_on_cpu(nest, target);
}

}  // namespace warpfold::ops
