// What the CPU's and the GPU's tilings of a product share.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "schedules/automatic/products/tiles.h"
#include "schedules/tiling/counts.h"
#include "warpfold/knobs.h"

namespace warpfold::ops {

/// A number of rows, columns or steps, as far as a schedule can know it.
struct Count {
  static constexpr std::int64_t unbounded = 1 << 20;

  bool is_multiple_of(std::int64_t unit) const { return (is_exact ? most : factor) % unit == 0; }

  std::int64_t most = 1;  ///< At least 1.
  bool is_exact = true;
  std::int64_t factor = 1;  ///< Of a count that is not exact.
};

/// An operand, with the result's axes that run along it. Tilings treat the two sides alike.
struct Side : ProductOperand {
  /// The stage's last two axes, as positions from 0.
  int outer_axis = 0;
  int depth_axis = 0;
  std::vector<Var> axes;  ///< Of the result.
  Var loop;               ///< Over all of those.
  Count count;

  bool is_skinny() const { return count.most <= most_skinny; }
};

/// Leaves the result with the loops batch..., rows, columns and depth.
struct ProductNest {
  ProductNest(Schedule& owner, const Product& whole, const Target& target);

  /// Makes these loops, after the batch, the result's outermost.
  void reorder(const std::vector<Var>& loops);
  /// Joins the batch and these loops, which follow it.
  Var fuse_batch(const std::vector<Var>& loops);
  /// Into how many parts, up to `most`, the depth is worth cutting for split-K.
  std::int64_t parts_of_depth(std::int64_t most) const;
  /// Gives each of those parts, a multiple of `unit`, to other blocks. Returns the loop over one.
  Var share_depth(std::int64_t most_parts, std::int64_t unit);
  /// Has the last tile repeat the side's last row in place of those that it lacks, if it may.
  void clamp(const Side& side);
  /// For a product in which one side is skinny: that side, and then the other.
  std::pair<Side, Side> narrow_and_wide() const;

  Schedule& schedule;
  const Product& product;
  Stage result;
  Side left;
  Side right;
  std::vector<Var> batch;
  std::int64_t batch_count = 1;  ///< A run-time size counts as 1.
  Var depth;
  Count depth_count;
  /// Whether each sum must go straight through the depth, whatever the other sizes are.
  bool in_one_order;
  Knobs knobs;
};

void tile_on_cpu(ProductNest& nest, const Target& target);
void tile_on_gpu(ProductNest& nest, const Target& target);
void tile_for_matrix_unit(ProductNest& nest, const Target& target);

}  // namespace warpfold::ops
