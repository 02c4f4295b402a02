// The ways to compute a convolution.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "schedules/automatic/products/nest.h"
#include "schedules/operators/convolution/windows.h"
#include "warpfold/knobs.h"

namespace warpfold::ops {

struct Conv : Images {
  /// Throws InputError unless the shapes and options agree.
  Conv(const Shape& x_shape, const Shape& weight_shape, DType type, const ConvOptions& options,
       const Target& target);

  /// Whether it has two spatial axes, weights of a constant shape, and no image that is known to be
  /// empty. The members below are for those that do.
  bool is_regular() const;
  /// These two count one group's.
  std::int64_t channels() const { return *weights.shape()[1].constant(); }
  std::int64_t filters() const { return *weights.shape()[0].constant() / groups; }
  std::int64_t taps(int axis) const { return *slides[axis].taps.constant(); }
  const Expr& outputs(int axis) const { return slides[axis].outputs; }
  /// The size to plan for: that one, if it is a modest constant.
  std::int64_t likely_outputs(int axis) const;
  /// In the type `wide`, and 0 past the last filter of the group.
  Expr weight(const Expr& group, const Expr& filter, const Expr& channel, const Expr& row,
              const Expr& column) const;

  Tensor weights;
  std::int64_t groups;
  Knobs knobs;
  bool prepacked = false;  ///< If not, each call packs the weights.
};

struct ConvMethod {
  Tiled packed;  ///< The weights, as `output` reads them.
  std::function<Tiled(const Tensor& packed)> output;
};

/// A GPU's product of [pixels, taps * channels] and the weights, gathered a tile at a time.
ConvMethod implicit_product(const Conv& conv, const Target& target);

/// A CPU's register tiles of pixels by filters.
ConvMethod direct(const Conv& conv, const Target& target);

/// Nothing if it cannot apply or, unless `insist`, would be slower than `direct`.
std::optional<ConvMethod> winograd(const Conv& conv, const Target& target, bool insist);

/// With fewer blocks of pixels than this, CPU threads share each block's input and split its
/// filters.
inline constexpr std::int64_t enough_pixel_blocks = 4;

/// How a CPU cuts a product of pixels by filters. A tile of `rows` pixels by a panel of `lanes`
/// filters is summed in registers, and each panel serves a block of `tiles` tiles in turn.
struct PanelTiling {
  /// For `runs` of `pixels` each, which no tile straddles. If `exact`, panels divide the filters.
  PanelTiling(std::int64_t runs, std::int64_t pixels, std::int64_t filters,
              std::int64_t most_pixels, bool exact, DType type, const Target& target);

  /// Lets the tuner change the blocks, which the packed weights do not depend on.
  PanelTiling tuned(const Knobs& knobs) const;

  /// How many steps of a sum go in one iteration. If it `prefetches`, an iteration asks for one
  /// line.
  std::int64_t unrolled_steps(std::int64_t depth, bool prefetches) const;
  /// For a loop over the filters of one panel.
  void vectorize(Stage stage, const Var& lane) const;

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
