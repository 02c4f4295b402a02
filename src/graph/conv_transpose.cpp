// A transposed convolution in two steps. A pointwise convolution gives each pixel's share for every
// tap and filter, and then each output sums the shares that land on it. Nothing is multiplied by a
// padding of zeros, so a NaN or an infinity reaches only the outputs that it belongs to.
#include <fmt/core.h>

#include <algorithm>

#include "arith/simplify.h"
#include "graph/indexing.h"
#include "tensor/index.h"
#include "warpfold/model.h"

namespace warpfold {
namespace {

using Sizes = std::vector<std::int64_t>;

constexpr std::int64_t largest = 1 << 20;

// How the taps spread a pixel along one axis.
struct Spread {
  std::int64_t taps;
  std::int64_t stride;
  std::int64_t dilation;
  std::int64_t crop;  // At the start.

  std::int64_t reach() const { return dilation * (taps - 1); }
  // An output looks through the taps or through the pixels within reach, whichever are fewer.
  std::int64_t candidates() const { return std::min(taps, reach() / stride + 1); }

  struct Source {
    Expr pixel;
    Expr tap;
    Expr lands;
  };
  Source source(const Expr& output, const Expr& candidate) const {
    const Expr position = output + crop;
    if (candidates() == taps) {
      const Expr start = position - candidate * dilation;
      return {start / stride, candidate, start % stride == 0};
    }
    const Expr offset = position % stride + candidate * stride;
    const Expr tap = offset / dilation;
    return {position / stride - candidate, tap, offset % dilation == 0 && tap < taps};
  }
};

void check(const Tensor& x, const Tensor& weights, const Window& window, std::int64_t groups,
           const Sizes& output_padding) {
  const auto fits = [&](const Sizes& list, std::int64_t least) {
    return list.empty() || (std::ssize(list) == x.rank() - 2 && std::ranges::min(list) >= least &&
                            std::ranges::max(list) <= largest);
  };
  const auto is_fixed = [](const Expr& size) { return size.constant().value_or(0) > 0; };
  if (x.rank() >= 3 && weights.rank() == x.rank() &&
      std::ranges::all_of(weights.shape(), is_fixed) && groups >= 1 &&
      *weights.shape()[0].constant() % groups == 0 &&
      graph::same_size(x.shape()[1], weights.shape()[0]) && fits(window.strides, 1) &&
      fits(window.dilations, 1) && fits(window.pads_before, -largest) &&
      fits(window.pads_after, -largest) && fits(output_padding, 0)) {
    return;
  }
  throw InputError(fmt::format(
      "conv_transpose cannot take {} and {} in {} groups. The weights are [channels, filters / "
      "groups, window...], all constant, and each list has a valid entry for each spatial axis",
      x.name(), weights.name(), groups));
}

}  // namespace

Tensor ModelBuilder::conv_transpose(const Tensor& x, const Tensor& weights, const Window& window,
                                    std::int64_t groups, const Sizes& output_padding,
                                    std::optional<DType> result) {
  check(x, weights, window, groups, output_padding);
  const auto size = [&](int d) { return *weights.shape()[d].constant(); };
  const std::int64_t channels = size(0) / groups;
  const std::int64_t filters = size(1);
  std::vector<Spread> spreads;
  Expr window_size = 1;
  Shape shape{x.shape()[0], groups * filters};
  for (int d = 0; d + 2 < x.rank(); ++d) {
    const auto at = [&](const Sizes& list, std::int64_t usual) {
      return list.empty() ? usual : list[d];
    };
    const Spread s{size(d + 2), at(window.strides, 1), at(window.dilations, 1),
                   at(window.pads_before, 0)};
    spreads.push_back(s);
    window_size = arith::simplify(window_size * s.taps);
    shape.push_back(arith::simplify((x.shape()[d + 2] - 1) * s.stride + s.reach() + 1 - s.crop -
                                    at(window.pads_after, 0) + at(output_padding, 0)));
  }

  // Its filters run over the groups, the taps and then the caller's filters.
  Shape pointwise_shape(x.rank(), 1);
  pointwise_shape[0] = arith::simplify(groups * window_size * filters);
  pointwise_shape[1] = channels;
  const Tensor pointwise = compute("pointwise", pointwise_shape, [&](Index i) {
    Expr rest = i[0] / filters;
    for (std::size_t d = spreads.size(); d-- > 0; rest = rest / spreads[d].taps) {
      i[d + 2] = rest % spreads[d].taps;
    }
    i[1] = std::exchange(i[0], rest * channels + i[1]) % filters;
    return weights(i);
  });
  // Shares of f16 and bf16 stay in f32, so that their sum is rounded once.
  const bool narrow = x.type().is_float() && x.type().bits < 32;
  const Tensor shares = conv(x, pointwise, {}, groups, narrow ? f32 : result);
  return compute("gathered", shape, [&](Index i) {
    std::vector<Var> candidates;
    Expr slot = groups == 1 ? Expr(0) : i[1] / filters;
    Expr present = true;
    for (std::size_t d = 0; d < spreads.size(); ++d) {
      candidates.push_back(reduce_axis("candidate", spreads[d].candidates()));
      const auto [pixel, tap, lands] = spreads[d].source(i[d + 2], candidates.back());
      slot = slot * spreads[d].taps + tap;
      i[d + 2] = pixel;
      present = present && lands && 0 <= pixel && pixel < x.shape()[d + 2];
    }
    i[1] = slot * filters + (groups == 1 ? i[1] : i[1] % filters);
    return cast(result.value_or(x.type()), reduce_sum(select(present, shares(i), 0), candidates));
  });
}

}  // namespace warpfold
