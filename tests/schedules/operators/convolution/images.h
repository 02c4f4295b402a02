// Arrays of images for the tests, in either layout.
#pragma once

#include <warpfold/ops/convolution.h>

#include <array>
#include <cstdint>
#include <vector>

#include "tests/support/on_targets.h"

namespace warpfold::test {

using Sizes = std::vector<std::int64_t>;
using Position = std::array<std::int64_t, 4>;

inline constexpr auto nchw = ops::Layout::channels_first;
inline constexpr auto nhwc = ops::Layout::channels_last;

inline Shape shape_of(const Sizes& sizes) { return {sizes.begin(), sizes.end()}; }

/// `value` of each [batch, channel, row, column].
template <class Value>
Array image(const Sizes& size, DType type, ops::Layout layout, const Value& value) {
  const Sizes stored = layout == nchw ? size : Sizes{size[0], size[2], size[3], size[1]};
  return array(stored, type, [&](std::int64_t flat) {
    Position p{};
    for (int d = 3; d >= 0; flat /= stored[d--]) p[d] = flat % stored[d];
    return value(layout == nchw ? p : Position{p[0], p[3], p[1], p[2]});
  });
}

/// A whole number from -3 to 3 with no pattern, so that sums of products are exact.
inline double scrambled(const Position& p, std::uint64_t seed = 0) {
  for (const std::int64_t coordinate : p) {
    seed = (seed + coordinate + 1) * 0x9e3779b97f4a7c15;
    seed ^= seed >> 29;
  }
  return static_cast<double>(seed % 7) - 3;
}

}  // namespace warpfold::test
