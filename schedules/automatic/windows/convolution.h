// A windowed sum of products in one normal form, and the ways to compute it on a CPU.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>

#include "schedules/automatic/products/match.h"
#include "schedules/automatic/windows/tiling.h"
#include "schedules/tiling/dots.h"
#include "tensor/index.h"
#include "warpfold/knobs.h"

namespace warpfold::ops {

/// A convolution over two spatial axes, with constant numbers of channels, filters and taps.
/// Whatever the definition's axes, indices here are [batch, channel or filter, row, column]. One
/// spatial axis becomes a single row. With three, the first joins the batch and its taps join the
/// channels. Where the CPU has a dot product for them, several channels make one word, and a
/// channel here is such a word.
class Convolution {
 public:
  /// Nothing if the window has no such form, or if one of its reads may be out of range.
  static std::optional<Convolution> of(const WindowedReduction& window, const Tensor& result,
                                       const Context& context);

  std::int64_t taps(int axis) const { return *slides[axis].taps.constant(); }
  const Expr& outputs(int axis) const { return slides[axis].outputs; }
  /// The size to plan for: that one, if it is a modest constant.
  std::int64_t likely_outputs(int axis) const;
  bool is_padded() const { return slides[0].is_padded() || slides[1].is_padded(); }
  /// The conditions under which tiles may divide by its run-time sizes.
  std::vector<Expr> nonempty() const;
  Expr is_inside(const Expr& row, const Expr& column) const;

  /// An element of the image, after the prologue.
  Expr pixel(const Index& index) const;
  /// The same, or 0 outside the image.
  Expr padded_pixel(const Index& index) const;
  /// 0 past the last filter of the group.
  Expr weight(const Expr& group, const Expr& filter, const Expr& channel, const Expr& row,
              const Expr& column) const;
  /// A term of the sum.
  Expr times(const Expr& pixel, const Expr& weight) const {
    return dot ? dot->times(pixel, weight) : pixel * weight;
  }
  /// Has it take its channels in words, if the target can.
  void use_dots();
  /// Those that are left for a tile's sums and operands.
  std::int64_t registers() const;
  /// The weights as [group, panel, row, column, channel, lane].
  Tiled in_panels(std::int64_t lanes) const;
  /// `packed`, or an input with its values if the weights are constants.
  Tiled held(const Tiled& packed) const { return hold_if_constant(packed, weight_, *context_); }

  /// The result, given the sum at each index: a stage that applies the epilogue.
  Tensor output(const std::function<Expr(const Index&)>& sum) const;
  /// Gives that stage a loop for each part of an index, and returns them. Filters run innermost.
  std::array<Var, 4> output_loops(Stage stage) const;
  /// Prefetches the result some columns and filters ahead of each store.
  void prefetch_output(Stage stage, std::int64_t columns, std::int64_t filters_ahead) const;

  std::array<Slide, 2> slides;
  Expr batch;
  std::int64_t groups = 1;
  std::int64_t channels = 1;  ///< Of one group, as are the filters.
  std::int64_t filters = 1;
  DType type;                 ///< Of the sums.
  std::int64_t vector = 1;    ///< How many of them fill a register.
  bool reads_last = false;    ///< Whether the image's channels are contiguous.
  bool writes_last = false;   ///< Whether the result's filters are.
  bool is_bare = false;       ///< Whether a pixel is just a load, which an inner loop may repeat.
  bool is_masked = false;     ///< Whether terms in the padding are absent, rather than 0 * weight.
  bool is_prepacked = false;  ///< If not, each call packs the weights.
  std::optional<Dot> dot;
  Knobs knobs;
  Tensor result;

 private:
  bool find_pixel(const WindowedReduction& window);
  bool sort_axes(const WindowedReduction& window);
  void find_group_of_filter();
  Expr at_channel(const Expr& e, const Expr& channel, ir::ExprMap<Expr> values) const;

  const Context* context_ = nullptr;
  tensor::Definition definition_;
  AxisList batch_axes_;
  AxisList group_axes_;
  AxisList filter_axes_;  // With the group's axes first.
  AxisList channel_axes_;
  std::array<Var, 2> positions_{Var("row"), Var("column")};
  Expr pixel_;  // Over the positions, and the axes of the batch, the group and the channel.
  Expr weight_;
};

/// Register tiles of pixels by filters.
Tiled direct(const Convolution& conv, const Target& target);

/// Register tiles of filters by neighbouring pixels of one row, which read the image in place and
/// skip its padding. Nothing if the image must be converted first, or its size is not a constant.
std::optional<Tiled> direct_in_rows(const Convolution& conv, const Target& target);

/// Nothing if it cannot apply or, unless `insist`, would be slower than `direct` with so many
/// steps for each tap.
std::optional<Tiled> winograd(const Convolution& conv, const Target& target, bool insist,
                              std::int64_t direct_steps);

}  // namespace warpfold::ops
