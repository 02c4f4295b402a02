// Large images go through a CPU in bands, and give what they would give whole.
#include "tests/graph/nets.h"

namespace warpfold::test {
namespace {

using Layers = std::function<Tensor(ModelBuilder&, const Tensor&)>;

constexpr std::int64_t channels = 32;

// The image in the middle is large enough for three bands.
Sizes image_shape(std::int64_t batch, std::int64_t rows) {
  const std::int64_t row_bytes = 9 * Target("cpu").cache_bytes() / rows;
  return {batch, 3, rows, row_bytes / (channels * f32.bytes())};
}

// An image that is also an output stays whole.
void expect_same_in_bands(std::int64_t batch, std::int64_t rows, const Layers& widen,
                          const Layers& shrink) {
  const Sizes shape = image_shape(batch, rows);
  const auto build = [&](bool whole) {
    ModelBuilder m;
    const Tensor wide = widen(m, m.input("x", {Var("batch"), 3, rows, shape[3]}, f32));
    m.output("y", m.conv(shrink(m, wide), m.constant(noise({2, channels, 1, 1}))));
    if (whole) m.output("wide", wide);
    return compile(m, "cpu");
  };
  const std::vector<Array> inputs{noise(shape)};
  const Model banded = build(false);
  const std::vector<Array> expected = build(true)(inputs);
  expect_close(banded(inputs)[0], expected[0]);
  EXPECT_LT(banded.memory(inputs).arena_bytes, expected[1].size() * f32.bytes());
}

Tensor padded_conv(ModelBuilder& m, const Tensor& x, const Sizes& weights, std::int64_t groups) {
  return m.conv(x, m.constant(noise(weights)), {{}, {}, {1, 1}, {1, 1}}, groups);
}

TEST(Bands, ProloguesAndEpiloguesFollowTheirRows) {
  const auto by_row = [](ModelBuilder& m, const Tensor& x) {
    return add_along(x, 2, m.constant(noise({*x.shape()[2].constant()})));
  };
  expect_same_in_bands(
      2, 167,
      [&](ModelBuilder& m, const Tensor& x) {
        return by_row(m, padded_conv(m, by_row(m, x), {channels, 3, 3, 3}, 1));
      },
      [&](ModelBuilder& m, const Tensor& x) {
        return by_row(m, m.max_pool(x, {3, 3}, {{2, 2}, {}, {1, 1}, {1, 1}}));
      });
}

TEST(Bands, AChainKeepsItsPaddingAndItsOverhang) {
  expect_same_in_bands(
      1, 226,
      [](ModelBuilder& m, const Tensor& x) {
        const Tensor y = relu(m.conv(x, m.constant(noise({channels, 3, 1, 1}))));
        return padded_conv(m, y, {channels, 1, 3, 3}, channels);
      },
      [](ModelBuilder& m, const Tensor& x) {
        return m.avg_pool(x, {4, 3}, {{3, 2}, {}, {1, 0}, {1, 1}},
                          {.ceil_mode = true, .count_padding = true});
      });
}

}  // namespace
}  // namespace warpfold::test
