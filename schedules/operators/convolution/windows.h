// What convolution and pooling share: a window that slides over an image.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tensor/index.h"
#include "warpfold/ops/convolution.h"

namespace warpfold::ops {

/// A window's movement along one spatial axis.
struct Slide {
  /// Where a tap of the window for one output falls in the image.
  Expr position(const Expr& output, const Expr& tap) const {
    return output * stride + tap * dilation - before;
  }
  Expr holds(const Expr& position) const { return 0 <= position && position < size; }
  /// How many of that window's taps fall before `limit`.
  Expr taps_before(const Expr& output, const Expr& limit) const;

  Expr size;
  Expr taps;
  Expr outputs;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t before = 0;
  std::int64_t after = 0;
};

/// One for each spatial axis of `x`. Throws InputError, naming `op`, unless the lists fit it.
std::vector<Slide> slides_of(const std::string& op, const Shape& x, const Shape& taps,
                             const Window& window, bool ceil_mode = false);
Shape output_shape(const Expr& batch, const Expr& channels, const std::vector<Slide>& slides);

/// A stage, and how to tile it and the stages that it brings along.
struct Tiled {
  Tensor tensor;
  std::function<void(Schedule&)> tile;
};

/// An operator's input and output. Its indices are [batch, channel, spatial...].
struct Images {
  Images(Shape input_shape, DType type, Layout layout, Epilogue before_work);

  /// An element of x after the prologue, in the type `wide`.
  Expr read(const Index& index) const;
  /// The same, or `padding` outside the image.
  Expr read_padded(const Index& index, const Expr& padding) const;
  /// The stage that stores each `value` after the epilogue.
  Tensor output(const std::string& name, const std::function<Expr(const Index&)>& value) const;
  /// The loops of that stage, in the order of an index.
  std::vector<Var> output_axes(const Stage& stage) const;
  /// `weights` may be empty.
  std::vector<Parameter> parameters(const std::vector<Tensor>& weights, const Tensor& y) const;

  Tensor x;
  DType wide;
  Shape shape;
  Layout input_layout;
  Epilogue prologue;
  std::vector<Slide> slides;
  Shape result_shape;
  Layout output_layout;
  Epilogue epilogue;
};

/// The taps of one output's window, as reduction axes.
struct Taps {
  Taps(const std::vector<Slide>& slides, const Index& output);

  std::vector<Var> axes;
  Index index;  ///< Of x, with the output's own batch and channel.
};

/// Tiles `y`, the output, whose elements each reduce over their Taps and then any other axes.
void tile_windows(Schedule& schedule, const Tensor& y, const Images& images, const Target& target);

/// Gives each element of a stage a GPU thread, or spreads its rows over CPU threads.
void spread_rows(Stage stage, const Target& target);

}  // namespace warpfold::ops
