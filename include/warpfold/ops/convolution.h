#pragma once

#include <cstdint>
#include <vector>

#include "warpfold/compile.h"
#include "warpfold/ops/epilogue.h"

namespace warpfold::ops {

/// The order of an image's axes in a kernel's argument. Shapes and indices in this header are
/// always [batch, channels, spatial...], whatever the layout.
enum class Layout : std::uint8_t {
  channels_first,  ///< NCHW.
  channels_last,   ///< NHWC.
};

/// The layout in which a target runs a chain of these operators fastest.
Layout preferred_layout(const Target& target);

/// A shape or an index, in the order of that layout's arguments.
std::vector<Expr> in_layout(std::vector<Expr> logical, Layout layout);

/// How a window moves over the spatial axes. An empty list means strides and dilations of 1, and no
/// padding.
struct Window {
  std::vector<std::int64_t> strides;
  std::vector<std::int64_t> dilations;
  std::vector<std::int64_t> pads_before;
  std::vector<std::int64_t> pads_after;
};

enum class ConvAlgorithm : std::uint8_t {
  /// Direct, unless the target has `math=fast` and Winograd's algorithm is faster.
  fastest,
  direct,
  /// For a CPU, with one group and no dilation; with a stride, for few channels. In f32 the error
  /// is within 1e-4 of the largest output, and an infinity or a NaN spoils all of its tile.
  winograd,
};

struct ConvOptions {
  Window window;
  std::int64_t groups = 1;
  Layout input = Layout::channels_first;
  Layout output = Layout::channels_first;
  /// Applied to each element of x, before the padding, in the type that sums accumulate in.
  Epilogue prologue;
  Epilogue epilogue;
  ConvAlgorithm algorithm = ConvAlgorithm::fastest;
};

/// Cross-correlation of `x` with `weights`, [filters, channels / groups, window...], in floats or
/// i32. The kernel takes x, the weights, the prologue's inputs, the epilogue's inputs and the
/// output. The fast schedules are for two spatial axes and weights of a constant shape.
Operator conv(const Shape& x, const Shape& weights, DType type, const ConvOptions& options,
              const Target& target);
Prepacked prepacked_conv(const Shape& x, const Shape& weights, DType type,
                         const ConvOptions& options, const Target& target);
Shape conv_shape(const Shape& x, const Shape& weights, const ConvOptions& options);

struct PoolOptions {
  std::vector<std::int64_t> size;  ///< One for each spatial axis. If empty, the whole image.
  Window window;
  /// Keep a last window that overhangs the padding, unless it starts past the image.
  bool ceil_mode = false;
  /// An average divides by the padded cells too, but never by those past the padding.
  bool count_padding = false;
  Layout layout = Layout::channels_first;  ///< Of the input and the output.
  Epilogue prologue;
  Epilogue epilogue;
};

/// For any type and any number of spatial axes. NaN if any element is. The kernel takes x, the
/// prologue's inputs, the epilogue's inputs and the output.
Operator max_pool(const Shape& x, DType type, const PoolOptions& options, const Target& target);
/// For floats.
Operator average_pool(const Shape& x, DType type, const PoolOptions& options, const Target& target);
Shape pool_shape(const Shape& x, const PoolOptions& options);

}  // namespace warpfold::ops
