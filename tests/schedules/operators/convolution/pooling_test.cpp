// Pooling, against plain loops and values worked out by hand.
#include <algorithm>

#include "tests/schedules/operators/convolution/images.h"

namespace warpfold::test {
namespace {

using ops::PoolOptions;

double pixel(const Position& p) { return scrambled(p) - 4; }

double pooled(const Sizes& x, const PoolOptions& options, const Position& y, bool average) {
  const ops::Window& w = options.window;
  double peak = -inf;
  double sum = 0;
  double count = 0;
  for (std::int64_t r = 0; r < options.size[0]; ++r) {
    for (std::int64_t s = 0; s < options.size[1]; ++s) {
      const std::int64_t row = y[2] * w.strides[0] + r * w.dilations[0] - w.pads_before[0];
      const std::int64_t column = y[3] * w.strides[1] + s * w.dilations[1] - w.pads_before[1];
      if (row >= x[2] + w.pads_after[0] || column >= x[3] + w.pads_after[1]) continue;
      const bool inside = row >= 0 && row < x[2] && column >= 0 && column < x[3];
      if (inside || options.count_padding) ++count;
      if (!inside) continue;
      sum += pixel({y[0], y[1], row, column});
      peak = std::max(peak, pixel({y[0], y[1], row, column}));
    }
  }
  return average ? sum / count : peak;
}

class Pooling : public OnTarget {
 protected:
  Values result(const Operator& op, const Array& x) const {
    return checked(op, {x}).outputs.at(0).values();
  }

  void expect_pooled(const Shape& shape, const Sizes& x, const PoolOptions& options, const Sizes& y,
                     bool average) const {
    const Operator op = (average ? ops::average_pool : ops::max_pool)(shape, f32, options, target);
    PoolOptions spelled = options;
    if (options.size.empty()) spelled = {{x[2], x[3]}, {{1, 1}, {1, 1}, {0, 0}, {0, 0}}};
    const Array expected = image(y, f32, options.layout,
                                 [&](const Position& p) { return pooled(x, spelled, p, average); });
    EXPECT_THAT(result(op, image(x, f32, options.layout, pixel)),
                testing::Pointwise(testing::DoubleNear(2e-6), expected.values()));
  }
};
WARPFOLD_ON_TARGETS(Pooling, true);

TEST_P(Pooling, MatchesPlainLoopsAtRaggedSizes) {
  const Sizes x{2, 20, 10, 19};
  const ops::Window halving{{2, 2}, {1, 1}, {1, 1}, {1, 1}};
  const ops::Window uneven{{3, 2}, {2, 3}, {1, 2}, {0, 1}};
  expect_pooled(shape_of(x), x, {.size = {3, 3}, .window = halving, .layout = nhwc}, {2, 20, 5, 10},
                false);
  expect_pooled(shape_of(x), x, {.size = {3, 2}, .window = uneven, .ceil_mode = true},
                {2, 20, 3, 10}, false);
  expect_pooled(shape_of(x), x, {.size = {3, 3}, .window = uneven, .layout = nhwc}, {2, 20, 3, 8},
                true);
}

TEST_P(Pooling, CountsPaddingButNotTheOverhang) {
  const Array x = Array::from_values({1, 1, 6}, f32, {2, 4, 6, 8, 10, 12});
  PoolOptions options{.size = {3}, .window = {{2}, {}, {1}, {1}}, .ceil_mode = true};
  EXPECT_THAT(result(ops::average_pool({1, 1, 6}, f32, options, target), x),
              same_values({3, 6, 10, 12}));
  options.count_padding = true;
  EXPECT_THAT(result(ops::average_pool({1, 1, 6}, f32, options, target), x),
              same_values({2, 6, 10, 6}));
}

TEST_P(Pooling, TakesWholeImagesAndRunTimeSizes) {
  const Sizes x{2, 44, 5, 7};
  const Shape any{Var("n"), 44, Var("h"), Var("w")};
  expect_pooled(any, x, {.layout = nhwc}, {2, 44, 1, 1}, true);
  expect_pooled(shape_of(x), x, {}, {2, 44, 1, 1}, false);
  const ops::Window window{{2, 2}, {1, 1}, {0, 0}, {0, 0}};
  expect_pooled(any, x, {.size = {2, 2}, .window = window, .ceil_mode = true, .layout = nhwc},
                {2, 44, 3, 4}, true);
  expect_pooled({0, 44, 5, 7}, {0, 44, 5, 7}, {.size = {2, 2}, .window = window}, {0, 44, 2, 3},
                false);
}

TEST_P(Pooling, KeepsNanAndTakesIntegers) {
  const PoolOptions pairs{.size = {2}, .window = {{2}, {}, {1}, {0}}};
  EXPECT_THAT(result(ops::max_pool({1, 1, 5}, f16, pairs, target),
                     Array::from_values({1, 1, 5}, f16, {-inf, nan, 1, -2, -3})),
              same_values({-inf, nan, -2}));
  EXPECT_THAT(result(ops::max_pool({1, 1, 5}, i8, pairs, target),
                     Array::from_values({1, 1, 5}, i8, {-128, 7, 127, -2, -3})),
              same_values({-128, 127, -2}));
}

TEST(PoolShape, DropsALastWindowThatStartsPastTheImage) {
  const auto length = [](std::int64_t size, const PoolOptions& options) {
    return ops::pool_shape({1, 1, size}, options)[2].constant();
  };
  EXPECT_EQ(length(5, {.size = {2}, .window = {{2}, {}, {1}, {1}}, .ceil_mode = true}), 3);
  EXPECT_EQ(length(2, {.size = {1}, .window = {{2}}, .ceil_mode = true}), 1);
  EXPECT_EQ(length(5, {.size = {2}, .window = {{2}}, .ceil_mode = true}), 3);
  EXPECT_EQ(length(5, {.size = {2}, .window = {{2}}}), 2);
  EXPECT_EQ(length(1, {.size = {4}}), 0);
}

TEST(PoolInput, IsRefused) {
  EXPECT_THROW(ops::max_pool({4, 4}, f32, {.size = {2}}, "cpu"), InputError);
  EXPECT_THROW(ops::max_pool({1, 1, 4, 4}, f32, {.size = {2}}, "cpu"), InputError);
  EXPECT_THROW(ops::max_pool({1, 1, 4}, f32, {.size = {0}}, "cpu"), InputError);
  EXPECT_THROW(ops::max_pool({1, 1, 4}, f32, {.window = {{2}}}, "cpu"), InputError);
  EXPECT_THROW(ops::average_pool({1, 1, 4}, i32, {.size = {2}}, "cpu"), InputError);
}

}  // namespace
}  // namespace warpfold::test
