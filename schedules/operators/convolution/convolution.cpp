// Convolution's definition, and the choice of a way to compute it.
#include "schedules/operators/convolution/convolution.h"

#include <fmt/core.h>

#include <algorithm>

#include "schedules/automatic/windows/cpu_rows.h"

namespace warpfold::ops {
namespace {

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

// For any sizes and any number of axes, and the fastest way for depthwise convolutions.
ConvMethod sliding(const Conv& conv, const Target& target) {
  const Shape& shape = conv.weights.shape();
  Shape turned(shape.begin() + 2, shape.end());
  turned.insert(turned.end(), {shape[1], shape[0]});
  const Tensor packed = compute("packed", turned, [&](Index index) {
    std::rotate(index.begin(), index.end() - 2, index.end());
    std::swap(index[0], index[1]);
    return conv.weights(index);
  });
  const auto output = [=](const Tensor& weights) {
    const Tensor y = conv.output("conv", [&](const Index& index) {
      Taps taps(conv.slides, index);
      const Var channel = reduce_axis("channel", shape[1]);
      const Expr group = conv.groups == 1 ? 0 : index[1] / (shape[0] / conv.groups);
      taps.index[1] = group * shape[1] + channel;
      taps.axes.push_back(channel);
      Index tap(taps.axes.begin(), taps.axes.end());
      tap.push_back(index[1]);
      return reduce_sum(conv.read_padded(taps.index, 0) * cast(conv.wide, weights(tap)), taps.axes);
    });
    return Tiled{y, [=](Schedule& s) { tile_windows(s, y, conv, target); }};
  };
  return {{packed, [=](Schedule& s) { spread_rows(s[packed], target); }}, output};
}

ConvMethod choose(const Conv& conv, ConvAlgorithm algorithm, const Target& target) {
  const bool insist = algorithm == ConvAlgorithm::winograd;
  const bool allowed = algorithm == ConvAlgorithm::fastest && target.math() != Math::strict;
  if (conv.is_regular() && !target.is_gpu() && (insist || allowed)) {
    if (const auto method = winograd(conv, target, insist)) return *method;
  }
  if (insist) {
    throw InputError(
        "Winograd needs a CPU, two spatial axes, weights of a constant shape, one group, no "
        "dilation, at most 8 taps, and few channels if there is a stride. Choose another "
        "algorithm");
  }
  if (!conv.is_regular()) return sliding(conv, target);
  if (target.is_gpu())
    return conv.groups == 1 ? implicit_product(conv, target) : sliding(conv, target);
  if (conv.groups > 1 && conv.channels() == 1) return sliding(conv, target);
  const std::optional<ConvMethod> in_rows = direct_in_rows(conv, target);
  return in_rows ? *in_rows : direct(conv, target);
}

Operator finish(const Conv& conv, const Tensor& weights, const std::vector<Tiled>& stages) {
  const Tensor& y = stages.back().tensor;
  const Shape& shape = conv.weights.shape();
  const auto variant = [&] {
    Schedule schedule({y});
    if (!shape[0].constant()) schedule.assume(shape[0] % conv.groups == 0);
    if (!shape[1].constant() || !conv.shape[1].constant())
      schedule.assume(conv.shape[1] == shape[1] * conv.groups);
    return Variant{schedule, conv.parameters({weights}, y)};
  };
  std::vector<Variant> variants{variant()};
  for (const Tiled& stage : stages) stage.tile(variants[0].schedule);
  // Tiles find their pixels by dividing by the width, which is simple only if it is not 0.
  // Otherwise there is nothing to compute, and no need for tiles.
  const auto is_open = [](const Slide& slide) { return !slide.outputs.constant(); };
  if (conv.is_regular() && std::ranges::any_of(conv.slides, is_open)) {
    for (const Slide& slide : conv.slides) variants[0].schedule.assume(slide.outputs > 0);
    variants.push_back(variant());
  }
  return Operator(std::move(variants));
}

}  // namespace

Conv::Conv(const Shape& x_shape, const Shape& weight_shape, DType type, const ConvOptions& options,
           const Target& target)
    : Images(x_shape, type, options.input, options.prologue),
      weights(placeholder("weights", weight_shape, type)),
      groups(options.groups) {
  if (!type.is_float() && type != i32) {
    throw InputError(fmt::format("conv takes f16, bf16, f32, f64 or i32, not {}", type.name()));
  }
  slides = conv_slides(x_shape, weight_shape, options);
  result_shape = output_shape(x_shape[0], weight_shape[0], slides);
  output_layout = options.output;
  epilogue = options.epilogue;
  knobs = Knobs(
      "conv", {x, weights, placeholder("y", in_layout(result_shape, output_layout), type)}, target);
}

bool Conv::is_regular() const {
  const auto positive = [](const Expr& size) { return size.constant().value_or(0) > 0; };
  const auto filled = [](const Slide& s) {
    return s.size.constant() != 0 && s.outputs.constant() != 0;
  };
  return slides.size() == 2 && positive(shape[1]) &&
         std::ranges::all_of(weights.shape(), positive) && std::ranges::all_of(slides, filled);
}

// A network's images shrink as their channels grow. A plan for a small one suits a large one too.
std::int64_t Conv::likely_outputs(int axis) const {
  constexpr std::int64_t smallest = 7;
  constexpr std::int64_t most_channels = 512;
  constexpr std::int64_t largest = 4096;
  if (const auto size = outputs(axis).constant()) return std::min(*size, largest);
  return smallest * std::clamp<std::int64_t>(most_channels / std::max(channels(), filters()), 1, 8);
}

Expr Conv::weight(const Expr& group, const Expr& filter, const Expr& channel, const Expr& row,
                  const Expr& column) const {
  const Expr value = weights(group * filters() + filter, channel, row, column);
  return select(filter < filters(), cast(wide, value), 0);
}

Operator conv(const Shape& x, const Shape& weights, DType type, const ConvOptions& options,
              const Target& target) {
  const Conv problem(x, weights, type, options, target);
  const ConvMethod method = choose(problem, options.algorithm, target);
  return finish(problem, problem.weights, {method.packed, method.output(method.packed.tensor)});
}

Prepacked prepacked_conv(const Shape& x, const Shape& weights, DType type,
                         const ConvOptions& options, const Target& target) {
  Conv problem(x, weights, type, options, target);
  problem.prepacked = true;
  const ConvMethod method = choose(problem, options.algorithm, target);
  const Tensor& packed = method.packed.tensor;
  Schedule packing({packed});
  method.packed.tile(packing);
  const Tensor given = placeholder("packed", packed.shape(), packed.type());
  return {{packing, {problem.weights, packed}}, finish(problem, given, {method.output(given)})};
}

Shape conv_shape(const Shape& x, const Shape& weights, const ConvOptions& options) {
  const std::vector<Slide> slides = conv_slides(x, weights, options);
  return output_shape(x[0], weights[0], slides);
}

}  // namespace warpfold::ops
