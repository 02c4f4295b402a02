#include "schedules/operators/convolution/definitions.h"

#include <fmt/core.h>

#include <algorithm>

#include "schedules/automatic/windows/window.h"
#include "tensor/index.h"

namespace warpfold::ops {
namespace {

constexpr std::int64_t largest_setting = std::int64_t{1} << 24;

Expr count_outputs(const Slide& slide, bool ceil_mode) {
  const auto taps = slide.taps.constant();
  const auto size = slide.size.constant();
  if (!taps) {
    const Expr span = (slide.taps - 1) * slide.dilation + 1;
    return max((slide.size + (slide.before + slide.after) - span) / slide.stride + 1, 0);
  }
  // The last window starts at or before `size + spare` of the padded image.
  std::int64_t spare = slide.before + slide.after - (*taps - 1) * slide.dilation - 1;
  if (ceil_mode) spare = std::max(spare, std::min(spare + slide.stride, slide.before) - 1);
  const std::int64_t added = spare + slide.stride;
  if (size) return std::max<std::int64_t>(*size + added, 0) / slide.stride;
  Expr count = added == 0 ? slide.size : slide.size + added;
  if (added < 0) count = max(count, 0);
  return slide.stride == 1 ? count : count / slide.stride;
}

// One for each spatial axis of `x`. Throws InputError, naming `op`, unless the lists fit it.
std::vector<Slide> slides_of(const std::string& op, const Shape& x, const Shape& taps,
                             const Window& window, bool ceil_mode = false) {
  if (x.size() < 3) {
    throw InputError(fmt::format("{} takes x as [batch, channels, spatial...], but it has {} axes",
                                 op, x.size()));
  }
  const std::size_t rank = x.size() - 2;
  const auto check_count = [&](const char* what, std::size_t count) {
    if (count == rank) return;
    throw InputError(fmt::format("{} has {} {}, but x has {} spatial axes. Give one for each", op,
                                 count, what, rank));
  };
  const auto checked = [&](const char* what, std::int64_t value, std::int64_t least) {
    if (value >= least && value <= largest_setting) return value;
    throw InputError(fmt::format("the {} of {} must be from {} to {}, not {}", what, op, least,
                                 largest_setting, value));
  };
  check_count("window sizes", taps.size());
  std::vector<Slide> slides;
  for (std::size_t d = 0; d < rank; ++d) {
    const auto setting = [&](const char* what, const auto& list, std::int64_t least) {
      if (list.empty()) return least;
      check_count(what, list.size());
      return checked(what, list[d], least);
    };
    checked("window sizes", taps[d].constant().value_or(1), 1);
    Slide& slide = slides.emplace_back(Slide{.size = x[d + 2],
                                             .taps = taps[d],
                                             .stride = setting("strides", window.strides, 1),
                                             .dilation = setting("dilations", window.dilations, 1),
                                             .before = setting("pads", window.pads_before, 0),
                                             .after = setting("pads", window.pads_after, 0)});
    slide.outputs = count_outputs(slide, ceil_mode);
  }
  return slides;
}

Shape output_shape(const Expr& batch, const Expr& channels, const std::vector<Slide>& slides) {
  Shape shape{batch, channels};
  for (const Slide& slide : slides) shape.push_back(slide.outputs);
  return shape;
}

std::vector<Slide> conv_slides(const Shape& x, const Shape& weights, const ConvOptions& options) {
  if (weights.size() != x.size() || x.size() < 3) {
    throw InputError(fmt::format(
        "conv takes x as [batch, channels, spatial...] and weights as [filters, channels / groups, "
        "window...], but they have {} and {} axes",
        x.size(), weights.size()));
  }
  const std::int64_t groups = options.groups;
  if (groups < 1 || weights[0].constant().value_or(0) % groups != 0) {
    throw InputError(fmt::format("conv cannot share {} filters among {} groups",
                                 weights[0].to_string(), groups));
  }
  const auto channels = x[1].constant();
  const auto each = weights[1].constant();
  if (channels && (*channels % groups != 0 || (each && *channels / groups != *each))) {
    throw InputError(
        fmt::format("x has {} channels, but the weights of conv take {} in each of {} groups",
                    *channels, weights[1].to_string(), groups));
  }
  return slides_of("conv", x, {weights.begin() + 2, weights.end()}, options.window);
}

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

DType sum_type(DType type) { return type.is_float() && type != f64 ? f32 : type; }

// The window of one output, whose taps are reduction axes. Unless it `moves`, it is the whole
// image.
struct Patch {
  Patch(const std::vector<Slide>& slides, const Index& output, bool moves)
      : index{output[0], output[1]} {
    for (std::size_t d = 0; d < slides.size(); ++d) {
      const Slide& slide = slides[d];
      const Var& tap = taps.emplace_back(reduce_axis("tap", slide.taps));
      index.push_back(moves ? slide.position(output[d + 2], tap) : Expr(tap));
      if (moves) inside = inside && slide.holds(index.back());
    }
  }

  Expr pixel(const Tensor& x, Layout layout, const Epilogue& prologue, const Expr& padding) const {
    const DType wide = sum_type(x.type());
    Expr value = cast(wide, x(in_layout(index, layout)));
    if (prologue.apply) value = cast(wide, prologue.apply(value, index));
    return ir::is_true(inside) ? value : select(inside, value, cast(wide, padding));
  }

  std::vector<Var> taps;
  Index index;  // Of the image, with the output's own batch and channel.
  Expr inside = true;
};

// The stage that stores each `value` after the epilogue.
Tensor output(const std::string& name, const Shape& shape, Layout layout, DType type,
              const Epilogue& epilogue, const std::function<Expr(const Index&)>& value) {
  return compute(name, in_layout(shape, layout), [&](const Index& stored) {
    const Index index = logical(stored, layout);
    return cast(epilogue.type.value_or(type),
                epilogue.apply ? epilogue.apply(value(index), index) : value(index));
  });
}

Tensor pool_of(const std::string& op, const Tensor& x, const PoolOptions& options, bool average) {
  const Shape shape = logical(x.shape(), options.layout);
  const std::vector<Slide> slides = pool_slides(op, shape, options);
  const auto pooled = [&](const Index& index) {
    const Patch patch(slides, index, !options.size.empty());
    const Expr padding = average ? 0 : lowest(sum_type(x.type()));
    const Expr pixel = patch.pixel(x, options.layout, options.prologue, padding);
    if (!average) return reduce_max(pixel, patch.taps);
    Expr count = 1;
    for (std::size_t d = 0; d < slides.size(); ++d) {
      const Slide& slide = slides[d];
      const Expr& at = index[d + 2];
      count = count * (options.count_padding
                           ? slide.taps_before(at, slide.size + slide.after)
                           : slide.taps_before(at, slide.size) - slide.taps_before(at, 0));
    }
    return reduce_sum(pixel, patch.taps) / cast(pixel->type, count);
  };
  return output(op, output_shape(shape[0], shape[1], slides), options.layout, x.type(),
                options.epilogue, pooled);
}

}  // namespace

std::vector<Expr> in_layout(std::vector<Expr> logical, Layout layout) {
  if (layout == Layout::channels_last && logical.size() > 2) {
    std::rotate(logical.begin() + 1, logical.begin() + 2, logical.end());
  }
  return logical;
}

Index logical(Index stored, Layout layout) {
  if (layout == Layout::channels_last && stored.size() > 2) {
    std::rotate(stored.begin() + 1, stored.end() - 1, stored.end());
  }
  return stored;
}

Shape conv_shape(const Shape& x, const Shape& weights, const ConvOptions& options) {
  const std::vector<Slide> slides = conv_slides(x, weights, options);
  return output_shape(x[0], weights[0], slides);
}

Shape pool_shape(const Shape& x, const PoolOptions& options) {
  const std::vector<Slide> slides = pool_slides("pooling", x, options);
  return output_shape(x[0], x[1], slides);
}

Tensor conv_of(const Tensor& x, const Tensor& weights, const ConvOptions& options) {
  if (!x.type().is_float() && x.type() != i32) {
    throw InputError(fmt::format("conv takes f16, bf16, f32, f64 or i32, not {}", x.type().name()));
  }
  const Shape shape = logical(x.shape(), options.input);
  const Shape& filters = weights.shape();
  const std::vector<Slide> slides = conv_slides(shape, filters, options);
  const auto sum = [&](const Index& index) {
    Patch patch(slides, index, true);
    const Var channel = reduce_axis("channel", filters[1]);
    const Expr group = options.groups == 1 ? 0 : index[1] / (filters[0] / options.groups);
    patch.index[1] = group * filters[1] + channel;
    Index at{index[1], channel};
    at.insert(at.end(), patch.taps.begin(), patch.taps.end());
    patch.taps.push_back(channel);
    const Expr pixel = patch.pixel(x, options.input, options.prologue, 0);
    return reduce_sum(pixel * cast(pixel->type, weights(at)), patch.taps);
  };
  return output("conv", output_shape(shape[0], filters[0], slides), options.output, x.type(),
                options.epilogue, sum);
}

Tensor max_pool_of(const Tensor& x, const PoolOptions& options) {
  return pool_of("max_pool", x, options, false);
}

Tensor average_pool_of(const Tensor& x, const PoolOptions& options) {
  if (!x.type().is_float()) {
    throw InputError(
        fmt::format("average_pool takes floats, not {}. Cast x first", x.type().name()));
  }
  return pool_of("average_pool", x, options, true);
}

}  // namespace warpfold::ops
