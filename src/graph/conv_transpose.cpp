// A transposed convolution as an ordinary one. Outputs whose positions agree modulo the strides use
// the same taps, so each such phase gets filters of its own, and the results are interleaved.
#include <fmt/core.h>

#include <algorithm>

#include "arith/simplify.h"
#include "graph/indexing.h"
#include "warpfold/model.h"

namespace warpfold {
namespace {

using Index = std::vector<Expr>;
using Sizes = std::vector<std::int64_t>;

constexpr std::int64_t largest = 1 << 20;

struct Spread {
  std::int64_t stride;
  std::int64_t dilation;
  std::int64_t reach;  // From the first tap to the last.
  std::int64_t crop;   // At the start.

  std::int64_t taps_in_phase() const { return reach / stride + 1; }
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
  Sizes pads;
  Expr phases = 1;
  Shape phased_shape{0, channels};
  Shape shape{x.shape()[0], groups * filters};
  for (int d = 0; d + 2 < x.rank(); ++d) {
    const auto at = [&](const Sizes& list, std::int64_t usual) {
      return list.empty() ? usual : list[d];
    };
    const std::int64_t dilation = at(window.dilations, 1);
    const Spread s{at(window.strides, 1), dilation, dilation * (size(d + 2) - 1),
                   at(window.pads_before, 0)};
    spreads.push_back(s);
    pads.push_back(s.taps_in_phase() - 1);
    phases = arith::simplify(phases * s.stride);
    phased_shape.emplace_back(s.taps_in_phase());
    shape.push_back(arith::simplify((x.shape()[d + 2] - 1) * s.stride + s.reach + 1 - s.crop -
                                    at(window.pads_after, 0) + at(output_padding, 0)));
  }
  const Expr zero = cast(x.type(), 0);

  // Its filters run over the groups, the phases and then the caller's filters.
  phased_shape[0] = arith::simplify(groups * phases * filters);
  const Tensor phased = compute("phased", phased_shape, [&](Index i) {
    Expr phase = i[0] / filters;
    Expr present = true;
    for (std::size_t d = spreads.size(); d-- > 0; phase = phase / spreads[d].stride) {
      const Spread& s = spreads[d];
      const Expr offset = phase % s.stride + (s.taps_in_phase() - 1 - i[d + 2]) * s.stride;
      present = present && offset % s.dilation == 0 && offset <= s.reach;
      i[d + 2] = offset / s.dilation;
    }
    i[1] = std::exchange(i[0], phase * channels + i[1]) % filters;
    return select(present, weights(i), zero);
  });
  const Tensor y = conv(x, phased, {{}, {}, pads, pads}, groups, result);
  return compute("interleaved", shape, [&](Index i) {
    Expr phase = i[1] / filters;
    Expr present = true;
    for (std::size_t d = 0; d < spreads.size(); ++d) {
      const Expr position = i[d + 2] + spreads[d].crop;
      phase = phase * spreads[d].stride + position % spreads[d].stride;
      i[d + 2] = position / spreads[d].stride;
      present = present && 0 <= i[d + 2] && i[d + 2] < y.shape()[d + 2];
    }
    i[1] = phase * filters + i[1] % filters;
    return select(present, y(i), cast(y.type(), 0));
  });
}

}  // namespace warpfold
