// How a CPU cuts a convolution into register tiles and blocks.
#pragma once

#include <cstdint>

#include "warpfold/knobs.h"
#include "warpfold/schedule.h"

namespace warpfold::ops {

inline constexpr std::int64_t most_vectors = 4;  ///< In a row of a register tile.
inline constexpr std::int64_t line_bytes = 64;

/// How a CPU cuts a product of pixels by filters. A tile of `rows` pixels by a panel of `lanes`
/// filters is summed in registers, and each panel serves a block of `tiles` tiles in turn.
struct PanelTiling {
  /// For `runs` of `pixels` each, which no tile straddles. If `exact`, panels divide the filters.
  PanelTiling(std::int64_t runs, std::int64_t pixels, std::int64_t filters,
              std::int64_t most_pixels, bool exact, DType type, const Target& target,
              std::int64_t registers);

  /// Lets the tuner change the blocks, which the packed weights do not depend on.
  PanelTiling tuned(const Knobs& knobs) const;

  /// How many steps of a sum go in one iteration. If it `prefetches`, an iteration asks for one
  /// line.
  std::int64_t unrolled_steps(std::int64_t depth, bool prefetches) const;
  /// For a loop over the filters of one panel.
  void vectorize(Stage stage, const Var& lane) const;

  /// If not, threads share each block's input and split its filters.
  bool has_blocks_for(const Target& target) const { return 2 * blocks >= target.multiprocessors(); }
  std::int64_t block() const { return tiles * rows; }
  /// The tiles in whole blocks that cover so many pixels.
  Expr tiles_for(const Expr& pixels) const { return ceil_div(pixels, block()) * tiles; }

  std::int64_t rows = 1;
  std::int64_t lanes = 1;
  std::int64_t panels = 1;
  std::int64_t tiles = 1;
  std::int64_t blocks = 1;
  double cycles = 0;  ///< An estimate, for one step of the sum over all of the product.

 private:
  std::int64_t vector_;
  std::int64_t registers_;
  std::int64_t line_elements_;
};

}  // namespace warpfold::ops
