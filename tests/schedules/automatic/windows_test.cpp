// Windows in plain definitions, which the automatic schedule finds from their reads.
#include <warpfold/model.h>
#include <warpfold/ops/convolution.h>

#include <cmath>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using Index = std::vector<Expr>;
using testing::HasSubstr;

Expr within(const Expr& index, const Expr& size) { return 0 <= index && index < size; }

class Windows : public OnTarget {
 protected:
  // Right, and in register tiles on a CPU.
  void expect_convolution(const std::vector<Parameter>& parameters,
                          const CheckOptions& options = {.assemble = false}) const {
    const Operator op = auto_schedule(parameters, target);
    checked(op, {}, options);
    if (!target.is_gpu()) EXPECT_THAT(op.variants()[0].schedule.to_string(), HasSubstr("panels"));
  }

  // The same result as the library's, for no more traffic.
  void expect_like(const Operator& library, const std::vector<Parameter>& parameters) const {
    const CheckOptions options{.emulate = target.is_gpu(), .assemble = false};
    const CheckReport plain = checked(auto_schedule(parameters, target), {}, options);
    const CheckReport named =
        checked(library, {}, {.emulate = options.emulate, .assemble = false, .compare = false});
    EXPECT_LE(plain.kernels, named.kernels);
    if (!plain.counters || !named.counters) return;
    const auto bytes = [](const Counters& c) {
      return c.global_read_bytes + c.global_written_bytes;
    };
    EXPECT_LE(bytes(*plain.counters), 1.05 * bytes(*named.counters));
  }

  const Var r = reduce_axis("r", 3);
  const Var s = reduce_axis("s", 3);
  const Var c = reduce_axis("c", 8);
  const ops::Window padded{.pads_before = {1, 1}, .pads_after = {1, 1}};
};
WARPFOLD_ON_TARGETS(Windows, true);

TEST_P(Windows, AModelMayNeverSelectAConvolutionsResult) {
  const auto all_fives = [](const std::vector<std::int64_t>& shape) {
    return array(shape, f32, [](auto) { return 5; });
  };
  ModelBuilder model;
  const Tensor x = model.input("x", {1, 8, 9}, f32);
  const Tensor other = model.input("other", {1, 16, 7}, f32);
  const Tensor never = model.constant(Array::from_values({1}, boolean, {0}));
  const Tensor sums = model.conv(x, model.constant(all_fives({16, 8, 3})));
  model.output("y", compute("y", other.shape(),
                            [&](const Index& i) { return select(never(0), sums(i), other(i)); }));
  const std::vector<Array> inputs{all_fives({1, 8, 9}), all_fives({1, 16, 7})};
  EXPECT_THAT(compile(model, target, {.emulate = true})(inputs)[0].values(), testing::Each(5));
}

TEST_P(Windows, StagesBeforeAndAfterAConvolutionCostWhatTheLibrarysOptionsDo) {
  const Tensor x = placeholder("x", {2, 8, 7, 9}, f32);
  const Tensor w = placeholder("w", {16, 8, 3, 3}, f32);
  const Tensor bias = placeholder("bias", {16}, f32);
  const Tensor active = compute("active", x.shape(), [&](const Index& i) { return max(x(i), 0); });
  const Tensor wider = compute("wider", {2, 8, 9, 11}, [&](Var n, Var k, Var i, Var j) {
    return select(i < 1 || i > 7 || j < 1 || j > 9, 0, active(n, k, i - 1, j - 1));
  });
  const Tensor sums = compute("sums", {2, 16, 7, 9}, [&](Var n, Var f, Var i, Var j) {
    return reduce_sum(wider(n, c, i + r, j + s) * w(f, c, r, s), {c, r, s});
  });
  const Tensor y = compute("y", sums.shape(), [&](const Index& i) { return sums(i) + bias(i[1]); });
  const ops::ConvOptions options{
      .window = padded,
      .prologue = {{}, [](const Expr& value, const Index&) { return max(value, 0); }},
      .epilogue = {{bias}, [&](const Expr& sum, const Index& i) { return sum + bias(i[1]); }}};
  expect_like(ops::conv(x.shape(), w.shape(), f32, options, target), {x, w, bias, y});
  expect_convolution({x, w, bias, y});
}

TEST_P(Windows, DepthwiseLayersAndPoolsCostWhatTheLibrarysDo) {
  const Tensor x = placeholder("x", {1, 9, 10, 32}, f32);
  const Tensor w = placeholder("w", {32, 3, 3}, f32);
  const auto pixel = [&](const Index& i, const Expr& padding) {
    const Expr row = i[1] * 2 + r - 1;
    const Expr column = i[2] * 2 + s - 1;
    return select(within(row, 9) && within(column, 10), x(i[0], row, column, i[3]), padding);
  };
  const Tensor y = compute("y", {1, 5, 5, 32}, [&](const Index& i) {
    return reduce_sum(w(i[3], r, s) * pixel(i, 0), {r, s});
  });
  const Tensor peaks = compute("peaks", y.shape(), [&](const Index& i) {
    return reduce_max(pixel(i, lowest(f32)), {r, s});
  });
  const ops::Window halving{{2, 2}, {}, {1, 1}, {1, 1}};
  const auto last = ops::Layout::channels_last;
  expect_like(ops::conv({1, 32, 9, 10}, {32, 1, 3, 3}, f32, {halving, 32, last, last}, target),
              {x, w, y});
  expect_like(ops::max_pool({1, 32, 9, 10}, f32,
                            {.size = {3, 3}, .window = halving, .layout = last}, target),
              {x, peaks});
}

TEST_P(Windows, TakesAnyOrderOfAxesWithOrWithoutABatch) {
  const Tensor x = placeholder("x", {11, 14, 8}, f16);
  const Tensor w = placeholder("w", {3, 3, 8, 20}, f16);
  const Tensor y = compute("y", {20, 7, 6}, [&](Var f, Var i, Var j) {
    return reduce_sum(w(r, s, c, f) * x(i + 2 * r, 2 * j + s + 1, c), {s, c, r});
  });
  expect_convolution({x, w, y});
}

TEST_P(Windows, TakesOneSpatialAxisWithTapsThatRunBackwards) {
  const Tensor x = placeholder("x", {2, 3, 30, 8}, f32);
  const Tensor w = placeholder("w", {32, 8, 5}, f32);
  const Var lag = reduce_axis("lag", -2, 3);
  const Tensor y = compute("y", {2, 3, 30, 32}, [&](Var a, Var b, Var t, Var f) {
    return reduce_sum(select(within(t - lag, 30), x(a, b, t - lag, c), 0) * w(f, c, lag + 2),
                      {c, lag});
  });
  expect_convolution({x, w, y});
}

TEST_P(Windows, TakesThreeSpatialAxes) {
  const Tensor x = placeholder("x", {2, 3, 4, 5, 8}, f32);
  const Tensor w = placeholder("w", {2, 3, 3, 8, 16}, f32);
  const Var q = reduce_axis("q", 2);
  const Tensor y = compute("y", {2, 3, 4, 3, 16}, [&](Var n, Var d, Var i, Var j, Var f) {
    const Expr inside = d + q < 3 && within(i + r - 1, 4);
    return reduce_sum(select(inside, x(n, d + q, i + r - 1, j + s, c), 0) * w(q, r, s, c, f),
                      {q, r, s, c});
  });
  expect_convolution({x, w, y});
}

TEST_P(Windows, TakesGroupsAsAnAxisOrAsAQuotient) {
  const Tensor x = placeholder("x", {24, 5, 6}, f32);
  const Tensor w = placeholder("w", {3, 12, 8, 3, 3}, f32);
  const auto sum = [&](const Expr& g, const Expr& f, const Expr& i, const Expr& j) {
    return reduce_sum(x(g * 8 + c, i + r, j + s) * w(g, f, c, r, s), {c, r, s});
  };
  expect_convolution({x, w, compute("y", {3, 4, 3, 12}, [&](Var i, Var j, Var g, Var f) {
                        return sum(g, f, i, j);
                      })});
  expect_convolution({x, w, compute("y", {36, 3, 4}, [&](Var f, Var i, Var j) {
                        return sum(f / 12, f % 12, i, j);
                      })});
}

TEST_P(Windows, KeepsABorderThatIsNotZero) {
  const Tensor x = placeholder("x", {6, 7, 8}, f32);
  const Tensor w = placeholder("w", {16, 8, 3, 3}, f32);
  const Tensor y = compute("y", {6, 7, 16}, [&](Var i, Var j, Var f) {
    const Expr nearest = x(min(max(i + r - 1, 0), 5), j + s - 1, c);
    return reduce_sum(select(within(j + s - 1, 7), nearest, 1) * w(f, c, r, s), {c, r, s});
  });
  expect_convolution({x, w, y});
}

TEST_P(Windows, TakesRunTimeImages) {
  const Var h("h");
  const Var width("width");
  const Tensor x = placeholder("x", {Var("n"), 8, h, width}, f32);
  const Tensor w = placeholder("w", {16, 8, 3, 3}, f32);
  const Tensor y =
      compute("y", {x.shape()[0], 16, h - 2, (width - 3) / 2 + 1}, [&](Var n, Var f, Var i, Var j) {
        return reduce_sum(x(n, c, i + r, j * 2 + s) * w(f, c, r, s), {c, r, s});
      });
  for (const double rows : {2, 7}) {
    expect_convolution({x, w, y},
                       {.sizes = {{"n", 2}, {"h", rows}, {"width", 12}}, .assemble = false});
  }
}

// Zero times infinity is NaN, but a term that a select leaves out is nothing.
TEST_P(Windows, AnInfiniteWeightMeetsThePaddingAsTheDefinitionSays) {
  for (const bool last : {true, false}) {
    for (const bool masked : {true, false}) {
      const Tensor x = placeholder("x", last ? Shape{4, 12, 8} : Shape{8, 4, 12}, f32);
      const Tensor w = placeholder("w", {32, 8, 3, 3}, f32);
      const Tensor y = compute("y", {4, 12, 32}, [&](Var i, Var j, Var f) {
        const Expr inside = within(i + r - 1, 4) && within(j + s - 1, 12);
        const Expr pixel = last ? x(i + r - 1, j + s - 1, c) : x(c, i + r - 1, j + s - 1);
        return reduce_sum(masked ? select(inside, pixel * w(f, c, r, s), 0)
                                 : select(inside, pixel, 0) * w(f, c, r, s),
                          {c, r, s});
      });
      const Array ones =
          array(last ? std::vector<std::int64_t>{4, 12, 8} : std::vector<std::int64_t>{8, 4, 12},
                f32, [](auto) { return 1; });
      // The first tap of the first filter.
      const Array weights = array({32, 8, 3, 3}, f32, [](auto i) { return i == 0 ? inf : 1; });
      const Values sums =
          checked(auto_schedule({x, w, y}, target), {ones, weights}).outputs.at(0).values();
      const Values first_filter{sums[0], sums[5 * 32], sums[12 * 32], sums[13 * 32]};
      EXPECT_THAT(first_filter,
                  same_values(masked ? Values{32, 48, 48, inf} : Values{nan, nan, nan, inf}));
      EXPECT_EQ(sums[1], 32);
    }
  }
}

TEST_P(Windows, StillReportsAWindowThatLeavesTheImage) {
  const Tensor x = placeholder("x", {6, 12, 8}, f32);
  const Tensor w = placeholder("w", {32, 8, 3, 3}, f32);
  const Tensor y = compute("y", {5, 10, 32}, [&](Var i, Var j, Var f) {
    return reduce_sum(x(i + r, j + s, c) * w(f, c, r, s), {c, r, s});
  });
  const CheckReport report =
      check(auto_schedule({x, w, y}, target), target, {}, {.assemble = false});
  ASSERT_FALSE(report.faults.empty());
  EXPECT_EQ(report.faults[0].kind, Fault::Kind::out_of_range);
}

TEST_P(Windows, SlidesAnyReducer) {
  const Tensor x = placeholder("x", {9, 11, 12}, f32);
  const std::vector<Tensor> best = compute("best", {4, 5, 12}, [&](Var i, Var j, Var k) {
    return reduce(Reducer::argmax(f32), {x(2 * i + r, 2 * j + s, k), r * 3 + s}, {r, s});
  });
  checked(auto_schedule({x, best[0], best[1]}, target));
  const std::vector<Tensor> latest = compute("latest", {9, 11, 12}, [&](Var i, Var j, Var k) {
    const Expr value = select(i + r < 9 && j + s < 11, x(i + r, j + s, k), 0);
    return reduce(Reducer::last(f32), {value, value > 0}, {s, r});
  });
  checked(auto_schedule({x, latest[0], latest[1]}, target));
  const Tensor line = placeholder("line", {100}, i32);
  const Tensor moving = compute("moving", {93}, [&](Var i) { return reduce_sum(line(i + c), c); });
  checked(auto_schedule({line, moving}, target));
}

TEST(CpuWindows, TakeWinogradsAlgorithmOnlyWithFastMath) {
  const Tensor x = placeholder("x", {26, 26, 32}, f32);
  const Tensor w = placeholder("w", {3, 3, 32, 32}, f32);
  const Tensor y = compute("y", {24, 24, 32}, [&](Var i, Var j, Var f) {
    const Var r = reduce_axis("r", 3);
    const Var s = reduce_axis("s", 3);
    const Var c = reduce_axis("c", 32);
    return reduce_sum(x(i + r, j + s, c) * w(r, s, c, f), {r, s, c});
  });
  for (const Target target : {"cpu", "cpu,math=fast"}) {
    const Operator op = auto_schedule({x, w, y}, target);
    const bool transforms =
        op.variants()[0].schedule.to_string().find("points") != std::string::npos;
    EXPECT_EQ(transforms, target.math() == Math::fast);
    EXPECT_TRUE(check(op, target, {}, {.absolute_tolerance = 1e-3}).ok);
  }
}

}  // namespace
}  // namespace warpfold::test
