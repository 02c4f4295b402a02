// The ways to compute a convolution.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "schedules/windows.h"

namespace warpfold::ops {

struct Conv : Images {
  /// Throws InputError unless the shapes and options agree.
  Conv(const Shape& x_shape, const Shape& weight_shape, DType type, const ConvOptions& options);

  /// Whether it has two spatial axes, and every size but the batch is a positive constant. The
  /// members below are for those that do.
  bool is_regular() const;
  /// These two count one group's.
  std::int64_t channels() const { return *weights.shape()[1].constant(); }
  std::int64_t filters() const { return *weights.shape()[0].constant() / groups; }
  std::int64_t taps(int axis) const { return *slides[axis].taps.constant(); }
  std::int64_t outputs(int axis) const { return *slides[axis].outputs.constant(); }
  /// In the type `wide`, and 0 past the last filter of the group.
  Expr weight(const Expr& group, const Expr& filter, const Expr& channel, const Expr& row,
              const Expr& column) const;

  Tensor weights;
  std::int64_t groups;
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

/// How a CPU cuts a product of pixels by filters. A tile of `rows` pixels by a panel of `lanes`
/// filters is summed in registers, and each panel serves a block of `tiles` tiles in turn.
struct PanelTiling {
  /// Blocks hold about `block_pixels` at most. `filters` is a multiple of the panel if `exact`.
  PanelTiling(std::int64_t pixels, std::int64_t filters, std::int64_t block_pixels, bool exact,
              DType type, const Target& target);

  std::int64_t block() const { return tiles * rows; }

  std::int64_t rows = 1;
  std::int64_t lanes = 1;
  std::int64_t panels = 1;
  std::int64_t tiles = 1;
  std::int64_t blocks = 1;
  double cycles = 0;  ///< An estimate, for one step of the sum over all of the product.
};

/// x after the prologue as a kernel of its own, with zeros round it if `padded`.
Tiled staged_image(const Conv& conv, Layout layout, bool padded, const Target& target);

std::int64_t knob(const char* name, std::int64_t otherwise);

}  // namespace warpfold::ops
