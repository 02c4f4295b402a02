// Max and average pooling.
#include <fmt/core.h>

#include "schedules/operators/convolution/windows.h"

namespace warpfold::ops {
namespace {

std::vector<Slide> pool_slides(const std::string& op, const Shape& x, const PoolOptions& options) {
  if (!options.size.empty()) {
    return slides_of(op, x, {options.size.begin(), options.size.end()}, options.window,
                     options.ceil_mode);
  }
  std::vector<Slide> slides =
      slides_of(op, x, Shape(std::max<std::size_t>(x.size(), 2) - 2, 1), options.window);
  for (Slide& slide : slides) {
    if (slide.stride != 1 || slide.dilation != 1 || slide.before != 0 || slide.after != 0) {
      throw InputError(op + " has strides, dilations or pads, but no window size. Give one");
    }
    slide.taps = slide.size;
    slide.outputs = 1;
  }
  return slides;
}

// `pooled` reduces the elements under some taps to the output at an index.
template <class Pooled>
Operator pool(const std::string& op, const Shape& x, DType type, const PoolOptions& options,
              const Target& target, const Pooled& pooled) {
  Images images(x, type, options.layout, options.prologue);
  images.slides = pool_slides(op, x, options);
  images.result_shape = output_shape(x[0], x[1], images.slides);
  images.epilogue = options.epilogue;
  // A whole image is a row for threads or lanes to share, unless the channels can fill a vector.
  const bool rows =
      options.size.empty() && (target.is_gpu() || options.layout == Layout::channels_first);
  const Tensor y = images.output(op, [&](const Index& index) {
    Taps taps(images.slides, index);
    for (std::size_t d = 0; d < taps.axes.size() && options.size.empty(); ++d) {
      taps.index[d + 2] = taps.axes[d] = reduce_axis("tap", x[d + 2]);
    }
    return pooled(images, taps, index);
  });
  if (rows) return auto_schedule(images.parameters({}, y), target);
  Schedule schedule({y});
  tile_windows(schedule, y, images, target);
  return {schedule, images.parameters({}, y)};
}

}  // namespace

Operator max_pool(const Shape& x, DType type, const PoolOptions& options, const Target& target) {
  return pool("max_pool", x, type, options, target,
              [](const Images& images, const Taps& taps, const Index& /*index*/) {
                return reduce_max(images.read_padded(taps.index, lowest(images.wide)), taps.axes);
              });
}

Operator average_pool(const Shape& x, DType type, const PoolOptions& options,
                      const Target& target) {
  if (!type.is_float()) {
    throw InputError(fmt::format("average_pool takes floats, not {}. Cast x first", type.name()));
  }
  const auto average = [&](const Images& images, const Taps& taps, const Index& index) {
    Expr count = 1;
    for (std::size_t d = 0; d < images.slides.size(); ++d) {
      const Slide& slide = images.slides[d];
      const Expr& at = index[d + 2];
      count = count * (options.count_padding
                           ? slide.taps_before(at, slide.size + slide.after)
                           : slide.taps_before(at, slide.size) - slide.taps_before(at, 0));
    }
    return reduce_sum(images.read_padded(taps.index, 0), taps.axes) / cast(images.wide, count);
  };
  return pool("average_pool", x, type, options, target, average);
}

Shape pool_shape(const Shape& x, const PoolOptions& options) {
  const std::vector<Slide> slides = pool_slides("pooling", x, options);
  return output_shape(x[0], x[1], slides);
}

}  // namespace warpfold::ops
