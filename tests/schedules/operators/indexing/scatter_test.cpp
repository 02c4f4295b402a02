// Scatter stages, under the automatic schedule and under schedules of their own.
#include <warpfold/compile.h>
#include <warpfold/error.h>

#include "tests/support/on_targets.h"
#include "tests/support/stray_index.h"

namespace warpfold::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Scattered, with many repeats.
std::int64_t hashed(std::int64_t i, std::int64_t count) { return (i * i * 31 + i * 7) % count; }

Array indices(const std::vector<std::int64_t>& shape, std::int64_t count) {
  return array(shape, i64, [&](std::int64_t i) { return hashed(i, count); });
}

// Composes the maps h -> a * h + b, in order.
Reducer affine() {
  return {{cast(i32, 1), cast(i32, 0)},
          [](const Tuple& f, const Tuple& g) { return Tuple{f[0] * g[0], f[1] * g[0] + g[1]}; }};
}

class Scatter : public OnTarget {
 protected:
  CheckReport automatic(const std::vector<Parameter>& parameters,
                        const std::vector<Array>& inputs) {
    return checked(auto_schedule(parameters, target), inputs);
  }
};

TEST_P(Scatter, CombinesRepeatedIndicesInOrder) {
  const Tensor x = placeholder("x", {6}, i32);
  const Tensor to = placeholder("to", {6}, i64);
  const Var e = reduce_axis("e", 6);
  const Tensor last = compute("last", {4}, [&](Var n) {
    return scatter(Reducer::last(i32), {x(e), true}, e, {{n, to(e)}}, {.initial = {-n, true}})[0];
  });
  const std::vector<Tensor> maps =
      compute("maps", {4}, [&](Var n) { return scatter(affine(), {10, x(e)}, e, {{n, to(e)}}); });
  const auto outputs = automatic({x, to, last, maps[0], maps[1]},
                                 {Array::from_values({6}, i32, Values{1, 2, 3, 4, 5, 6}),
                                  Array::from_values({6}, i64, Values{2, 0, 2, 3, 2, 0})})
                           .outputs;
  EXPECT_EQ(outputs[0].values(), (Values{6, -1, 5, 4}));
  EXPECT_EQ(outputs[1].values(), (Values{100, 1, 1000, 10}));
  EXPECT_EQ(outputs[2].values(), (Values{26, 0, 135, 4}));
}

// Few places take private copies. On a GPU, more are compared with each update, and many take a
// sort.
TEST_P(Scatter, KeepsTheOrderOfManyUpdates) {
  for (const auto [count, places] : {std::pair{700, 3}, {600, 70}, {530, 1100}, {17000, 5}}) {
    const Tensor to = placeholder("to", {count}, i64);
    const Var e = reduce_axis("e", count);
    const Tensor y = compute("y", {places}, [&](Var n) {
      return scatter(affine(), {3, cast(i32, e)}, e, {{n, to(e)}})[1];
    });
    std::vector<std::uint32_t> sums(places);
    for (int i = 0; i < count; ++i) sums[hashed(i, places)] = sums[hashed(i, places)] * 3 + i;
    EXPECT_EQ(automatic({to, y}, {indices({count}, places)}).outputs[0].values(),
              tabulate(places, [&](std::int64_t i) { return static_cast<std::int32_t>(sums[i]); }))
        << count << " into " << places;
  }
}

TEST_P(Scatter, CountsASmallHistogramInOneKernelOrTwo) {
  const Var any("any");
  for (const auto& [size, count, bins, kernels] : {std::tuple{Expr(1500), 1500, 60, 1},
                                                   {any, 2100, 10, 2},
                                                   {any, 0, 10, 2},
                                                   {any, 90, 300, 2}}) {
    if (count < 100 && !is_full_run()) continue;
    const Tensor x = placeholder("x", {2, size}, i32);
    const Var e = reduce_axis("e", size);
    const Tensor y = compute("y", {2, bins}, [&](Var row, Var bin) {
      return scatter_sum(cast(i32, 1), e, {{bin, x(row, e)}});
    });
    Values expected(2 * bins);
    for (int i = 0; i < 2 * count; ++i) ++expected[i / count * bins + hashed(i, bins)];
    const Array input = array({2, count}, i32, [&](auto i) { return hashed(i, bins); });
    const CheckReport report = automatic({x, y}, {input});
    EXPECT_EQ(report.outputs[0].values(), expected);
    EXPECT_LE(report.kernels, kernels) << count << " into " << bins;
  }
}

TEST_P(Scatter, PassesMessagesOverAnyGraph) {
  const Var nodes("nodes");
  const Var edges("edges");
  const Tensor x = placeholder("x", {nodes, 9}, f32);
  const Tensor from = placeholder("from", {edges}, i64);
  const Tensor to = placeholder("to", {edges}, i64);
  const Tensor weight = placeholder("weight", {edges}, f32);
  const Tensor message =
      compute("message", {edges, 9}, [&](Var e, Var f) { return x(from(e), f) * weight(e); });
  const Var e = reduce_axis("e", edges);
  const Tensor sum = compute(
      "sum", {nodes, 9}, [&](Var n, Var f) { return scatter_sum(message(e, f), e, {{n, to(e)}}); });
  const Tensor y =
      compute("y", {nodes, 9}, [&](Var n, Var f) { return max(sum(n, f) - x(n, f), 0); });
  const Operator op = auto_schedule({x, from, to, weight, y}, target);
  for (const auto [n, m] : {std::pair{11, 40}, {3, 0}, {0, 0}}) {
    const auto feature = [](std::int64_t i) { return i % 13 - 4; };
    Values expected = tabulate(n * 9, [&](std::int64_t i) { return -feature(i); });
    for (int i = 0; i < m * 9; ++i) {
      expected[hashed(i / 9, n) * 9 + i % 9] += feature(i / 9 % n * 9 + i % 9) * (i / 9 % 3);
    }
    for (double& value : expected) value = std::max(value, 0.0);
    const CheckReport report =
        checked(op, {array({n, 9}, f32, feature), array({m}, i64, [&](auto i) { return i % n; }),
                     indices({m}, n), array({m}, f32, [](auto i) { return i % 3; })});
    EXPECT_EQ(report.outputs[0].values(), expected);
    if (!target.is_gpu() && n > 0) EXPECT_EQ(report.kernels, 1);
  }
}

TEST_P(Scatter, DropsUpdatesWithoutReadingTheirIndices) {
  const Tensor x = placeholder("x", {600}, i32);
  const Tensor before =
      compute("before", {600}, [&](Var i) { return scan_sum(x(i) != 0, i, {.exclusive = true}); });
  const Var k = reduce_axis("k", 600);
  const Tensor nonzero = compute("nonzero", {3}, [&](Var i) {
    return scatter(Reducer::last(i64), {k, true}, k, {{i, before(k)}}, {.where = x(k) != 0})[0];
  });
  const Array input = array({600}, i32, [](auto i) { return i == 4 || i == 300 || i == 511; });
  EXPECT_EQ(automatic({x, nonzero}, {input}).outputs[0].values(), (Values{4, 300, 511}));
}

TEST_P(Scatter, TakesSeveralAxesOfUpdatesAndOfDestinations) {
  const Tensor x = placeholder("x", {2, 20, 31}, f16);
  const Tensor to = placeholder("to", {2, 20, 31}, i64);
  const Var a = reduce_axis("a", 1, 20);
  const Var b = reduce_axis("b", 31);
  const Tensor y = compute("y", {5, 2, 7}, [&](Var i, Var batch, Var j) {
    return scatter_sum(x(batch, a, b), {a, b}, {{i, a % 5}, {j, to(batch, a, b)}});
  });
  Values expected(70);
  for (int i = 0; i < 1240; ++i) {
    if (i / 31 % 20 > 0) expected[i / 31 % 5 * 14 + i / 620 * 7 + hashed(i, 7)] += i % 4;
  }
  const Array input = array({2, 20, 31}, f16, [](auto i) { return i % 4; });
  EXPECT_EQ(automatic({x, to, y}, {input, indices({2, 20, 31}, 7)}).outputs[0].values(), expected);
}

TEST_P(Scatter, ReportsAnIndexOutOfRange) {
  for (const int count : {5, 600}) {
    const Tensor to = placeholder("to", {count}, i64);
    const Var e = reduce_axis("e", count);
    const Tensor y = compute("y", {40}, [&](Var n) { return scatter_sum(1.0F, e, {{n, to(e)}}); });
    const Operator op = auto_schedule({to, y}, target);
    for (const double bad : {-1.0, 40.0, 0x1p32}) {
      const Array input = array({count}, i64, [&](auto i) { return i == 3 ? bad : 1; });
      EXPECT_TRUE(strays(op, target, {input}));
    }
  }
}

TEST_P(Scatter, GivesTheSameResultUnderAnySchedule) {
  const Tensor x = placeholder("x", {50, 6}, i32);
  const Tensor to = placeholder("to", {50}, i64);
  const Var e = reduce_axis("e", 50);
  const Tensor y = compute("y", {11, 6}, [&](Var n, Var f) {
    return scatter(affine(), {2, x(e, f)}, e, {{n, to(e)}}, {.initial = {1, cast(i32, n)}})[1] + 1;
  });
  const Tensor z = compute("z", {11, 6}, [&](Var n, Var f) { return y(n, f); });
  const std::vector<std::function<void(Schedule&, Stage)>> schedules{
      [](Schedule&, Stage) {},
      [](Schedule&, Stage own) { own.compute_inline(); },
      [&](Schedule&, Stage own) {
        own.unroll(own.split(e, 4)[1]).unroll(own.split(own.axis(0), 3)[1]);
        own.vectorize(own.split(own.axis(1), 4)[1]);
      },
      [&](Schedule&, Stage own) { spread(own, own.axis(1), thread_x); },
      [&](Schedule&, Stage own) { spread(own, own.split(own.axis(0), 2)[0], block_x); },
      [&](Schedule&, Stage own) { spread(own, own.split(e, 16)[0], block_x); },
      [&](Schedule& s, Stage own) { s.rfactor(y, own.split(e, 16)[0]); },
      [&](Schedule& s, Stage own) { own.compute_at(s[z], s[z].axis(0)); },
  };
  Values expected = tabulate(66, [](auto i) { return i / 6; });
  for (int i = 0; i < 300; ++i) {
    double& value = expected[hashed(i / 6, 11) * 6 + i % 6];
    value = value * 2 + i % 5;
  }
  for (double& value : expected) ++value;
  for (std::size_t i = 0; i < schedules.size(); ++i) {
    SCOPED_TRACE(i);
    Schedule s({z});
    schedules[i](s, s[y]);
    const Array input = array({50, 6}, i32, [](auto j) { return j % 5; });
    EXPECT_EQ(run(s, {x, to, z}, {input, indices({50}, 11)}), expected);
  }
}

WARPFOLD_ON_TARGETS(Scatter, true);

TEST(ScatterOnThreads, GivesTheSameBitsForAnyNumberOfThem) {
  const Var count("count");
  const Tensor x = placeholder("x", {count}, f32);
  const Tensor to = placeholder("to", {count}, i64);
  const Var e = reduce_axis("e", count);
  const Tensor y = compute("y", {101}, [&](Var n) { return scatter_sum(x(e), e, {{n, to(e)}}); });
  const Schedule s({y});
  s[y].parallel(s[y].axis(0));
  const Kernel kernel = compile(s, {x, to, y}, "cpu");
  const auto term = [](std::int64_t i) { return 1.0F / static_cast<float>(i + 1); };
  std::vector<float> sums(101);
  for (int i = 0; i < 3000; ++i) sums[hashed(i, 101)] += term(i);
  const Array terms = array({3000}, f32, term);
  const Array places = indices({3000}, 101);
  for (const int threads : {1, 2, 3, 7}) {
    const Array result = array({101}, f32, [](auto) { return nan; });
    kernel.run(std::vector<Argument>{terms, places, result}, {.threads = threads});
    EXPECT_EQ(result.values(), Values(sums.begin(), sums.end())) << threads;
  }
}

TEST(ScatterOnCpu, FetchesLongInputsAheadAndDropsUpdatesInAnyRound) {
  const Var count("count");
  const Tensor x = placeholder("x", {count}, i32);
  const Tensor to = placeholder("to", {count}, i64);
  const Var e = reduce_axis("e", count);
  const Tensor y = compute("y", {7}, [&](Var n) {
    return scatter(affine(), {3, x(e)}, e, {{n, to(e)}}, {.where = x(e) % 19 != 0})[1];
  });
  const Operator op = auto_schedule({x, to, y}, "cpu");
  const std::string text = emit(op, "cpu", Format::ir);
  EXPECT_THAT(text, testing::AllOf(HasSubstr("prefetch x["), HasSubstr("prefetch to[")));

  std::vector<std::uint32_t> sums(7);
  for (int i = 0; i < 101; ++i) {
    if (i % 19 != 0) sums[hashed(i, 7)] = sums[hashed(i, 7)] * 3 + i;
  }
  // The index of a dropped update may be anything.
  const Array places = array({101}, i64, [](auto i) { return i % 19 == 0 ? -5 : hashed(i, 7); });
  const Array result({7}, i32);
  compile(op, "cpu")(array({101}, i32, std::identity()), places, result);
  EXPECT_EQ(result.values(),
            tabulate(7, [&](auto i) { return static_cast<std::int32_t>(sums[i]); }));
}

TEST(ScatterDefinition, RefusesWhatHasNoMeaning) {
  const Tensor x = placeholder("x", {4}, i64);
  const Var e = reduce_axis("e", 4);
  const auto refuses = [](const std::function<Expr(Var)>& body, const std::string& message) {
    EXPECT_THAT([&] { compute("y", {4}, body); }, ThrowsMessage<InputError>(HasSubstr(message)));
  };
  refuses([&](const Var& n) { return scatter_sum(x(e), e, {{n + 1, x(e)}}); }, "own axes");
  refuses([&](const Var& n) { return scatter_sum(x(e), e, {{n, e}, {n, e}}); }, "named twice");
  refuses([&](const Var& n) { return scatter_sum(x(n), e, {{n, x(e)}}); }, "cannot use that axis");
  refuses([&](const Var& n) { return scatter_sum(x(e), e, {{n, 0.5F}}); }, "must be an integer");
  refuses([&](const Var&) { return scatter_sum(x(e), e, {}); }, "a destination");
  refuses([&](const Var& n) { return scatter_sum(1, reduce_axis("k", x(0)), {{n, 0}}); },
          "not sizes");
}

}  // namespace
}  // namespace warpfold::test
