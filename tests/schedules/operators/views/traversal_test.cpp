#include <numeric>
#include <random>
#include <thread>

#include "tests/schedules/operators/views/fixture.h"

namespace warpfold::test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr double untouched = -77;

Expr larger(const Expr& a, const Expr& b) { return max(a, b); }

/// A view of a given shape, with random steps, offsets, directions and order of axes.
struct Scattered {
  Scattered(const Sizes& shape, std::mt19937& random, bool is_output) {
    std::vector<int> places(shape.size());
    std::iota(places.begin(), places.end(), 0);
    std::ranges::shuffle(places, random);
    Sizes steps;
    Sizes stored(shape.size());
    for (std::size_t d = 0; d < shape.size(); ++d) {
      steps.push_back(random() % 4 == 0 ? 2 : 1);
      stored[places[d]] = shape[d] * steps[d] + (random() % 3 == 0 ? 3 : 0);
    }
    whole = array(stored, f32, [&](std::int64_t i) { return is_output ? untouched : i % 61; });
    view = whole.permute(places);
    for (int d = 0; d < std::ssize(shape); ++d) {
      const std::int64_t end = view.shape()[d];
      view = view.slice(d, end - shape[d] * steps[d], end, steps[d]);
      if (random() % 3 == 0) view = view.reverse(d);
      if (!is_output && random() % 6 == 0) view = view.slice(d, 0, 1);
    }
    view = view.broadcast(shape);
  }

  bool kept_its_gaps() const {
    return std::ranges::count(whole.values(), untouched) == whole.size() - view.size();
  }

  Array whole;
  Array view;
};

Sizes random_shape(std::mt19937& random) {
  Sizes shape(1 + random() % 4);
  for (std::int64_t& size : shape) size = 1 + random() % (shape.size() > 2 ? 9 : 70);
  return shape;
}

class Traversals : public OnViews {
 protected:
  // Each target gets cases of its own.
  std::mt19937 random{static_cast<unsigned>(std::reduce(GetParam().begin(), GetParam().end(), 0))};
  const int rounds = (is_full_run() ? 3 : 1) * (target.is_gpu() ? 2 : 8);
};
WARPFOLD_ON_TARGETS(Traversals, true);

TEST_P(Traversals, MapOverRandomViewsLeavesTheGaps) {
  for (int round = 0; round < rounds; ++round) {
    SCOPED_TRACE(round);
    const Sizes shape = random_shape(random);
    const Scattered a(shape, random, false);
    const Scattered b(shape, random, false);
    const Scattered out(shape, random, true);
    traverse({out.view, {a.view, b.view, 3.0}, [](Expr x, Expr y, Expr s) { return x + s * y; }});
    const Values x = a.view.values();
    const Values y = b.view.values();
    EXPECT_EQ(out.view.values(),
              tabulate(out.view.size(), [&](auto i) { return x[i] + 3 * y[i]; }));
    EXPECT_TRUE(out.kept_its_gaps());
  }
}

TEST_P(Traversals, MapReduceOverRandomViewsLeavesTheGaps) {
  for (int round = 0; round < rounds; ++round) {
    SCOPED_TRACE(round);
    const Sizes shape = random_shape(random);
    Sizes kept = shape;
    std::vector<int> axes;
    for (int d = 0; d < std::ssize(shape); ++d) {
      if (random() % 2 == 0 && (!axes.empty() || d + 1 < std::ssize(shape))) continue;
      axes.push_back(d);
      kept[d] = 1;
    }
    const Scattered a(shape, random, false);
    const Scattered b(shape, random, false);
    const Scattered out(kept, random, true);
    const bool accumulate = round % 2 == 1;
    traverse({out.view,
              {a.view, b.view},
              std::multiplies(),
              {std::plus(), axes, accumulate ? Tuple{} : Tuple{5}, accumulate}});

    const Values x = a.view.values();
    const Values y = b.view.values();
    const Values destination = counting(kept).broadcast(shape).values();
    Values sums(out.view.size(), accumulate ? untouched : 5);
    for (std::size_t i = 0; i < x.size(); ++i)
      sums[static_cast<std::size_t>(destination[i])] += x[i] * y[i];
    EXPECT_EQ(out.view.values(), sums);
    map_into(out.view, {}, [] { return Expr(0); });
    EXPECT_TRUE(out.kept_its_gaps());
  }
}

TEST_P(Traversals, TheSameViewMayBeInputAndOutput) {
  const Array whole = counting({3, 8});
  const Array odd = whole.slice(1, 1, 8, 2).permute({1, 0});
  traverse({odd,
            {odd, whole.slice(1, 0, 8, 2).permute({1, 0}), odd},
            [](Expr x, Expr even, Expr again) { return x * again - even; }});
  EXPECT_EQ(whole.values(), tabulate(24, [](auto i) { return i % 2 ? i * i - (i - 1) : i; }));

  const Array y = counting({37, 70});
  traverse({y, {y, counting({70, 37}).permute({1, 0})}, std::plus()});
  EXPECT_EQ(y.values(), tabulate(y.size(), [](auto i) { return i + i % 70 * 37 + i / 70; }));
}

TEST_P(Traversals, AnOrderedReducerMeetsTheElementsInTheViewsOrder) {
  const Reducer digits({cast(i64, 0), cast(i64, 1)}, [](const Tuple& a, const Tuple& b) {
    return Tuple{a[0] * b[1] + b[0], a[1] * b[1]};
  });
  const Array number({}, i64);
  const Array scale({}, i64);
  traverse({{number, scale},
            {counting({3, 3}, u8).permute({1, 0}).reverse(1)},
            [](Expr digit) { return Tuple{digit, 10}; },
            {.reducer = digits, .initial = {9, 1}}});
  EXPECT_THAT(number.values(), ElementsAre(9'630'741'852));
  EXPECT_THAT(scale.values(), ElementsAre(1e9));
}

TEST_P(Traversals, AnEmptyReductionGivesTheIdentityOrKeepsTheOutput) {
  const Array none({3, 0}, f32);
  const Array out = filled({3}, 99);
  traverse({out, {none}, same, {.reducer = std::plus(), .axes = {1}, .accumulate = true}});
  EXPECT_THAT(out.values(), ElementsAre(99, 99, 99));
  traverse({out, {none}, same, {std::plus(), {1}}});
  EXPECT_THAT(out.values(), ElementsAre(0, 0, 0));
  traverse({out, {none, counting({3, 1})}, std::plus(), {larger, {-1}}});
  EXPECT_THAT(out.values(), Each(-inf));
}

TEST_P(Traversals, ALongAccumulationAddsTheOutputOnce) {
  const Array total = filled({}, 1000);
  traverse({total, {filled({70001}, 1)}, same, {.reducer = std::plus(), .accumulate = true}});
  EXPECT_THAT(total.values(), ElementsAre(71001));
}

TEST_P(Traversals, RunOnTheDeviceOfTheirViews) {
  const Array a = counting({40, 50}).to(device);
  const Array sums = filled({50}, 1).to(device);
  const Array turned({50, 40}, f32, device);
  map_into(turned, {a.permute({1, 0})}, [](Expr x) { return 2 * x; });
  map_reduce_into(sums, {turned.slice(1, 0, 40, 13)}, same, {std::plus(), {1}, {}, true});
  EXPECT_EQ(sums.values(), tabulate(50, [](auto j) { return 1 + 2 * (78 * 50 + 4 * j); }));
}

TEST(Traversal, MergesAndOrdersItsLoops) {
  const auto shapes = [](const Traversal& traversal) {
    std::vector<Sizes> all;
    for (const Argument& a : traversal.arguments())
      all.emplace_back(a.shape.begin(), a.shape.end());
    return all;
  };
  const Array a = counting({2, 3, 4, 5});
  const Array b = counting({2, 3, 4, 5});
  const auto turned = [](const Array& x) { return x.permute({2, 0, 3, 1}).reverse(1); };
  EXPECT_THAT(shapes({turned(b), {turned(a)}, same}), Each(Sizes{120}));
  EXPECT_THAT(shapes({b.slice(2, 0, 3), {a.slice(2, 1, 4)}, same}), Each(Sizes{6, 15}));
  EXPECT_THAT(shapes({b, {counting({4, 5, 2, 3}).permute({2, 3, 0, 1})}, same}),
              ElementsAre(Sizes{20, 6}, Sizes{6, 20}));
  EXPECT_THAT(shapes({b, {counting({5})}, same}), ElementsAre(Sizes{5}, Sizes{24, 5}));
  EXPECT_THAT(shapes({Array({}, f32), {turned(a)}, same, {std::plus()}}),
              ElementsAre(Sizes{120}, Sizes{}));
}

TEST(Traversal, SharesAKernelAcrossSizesStridesAndNumbers) {
  const auto kernel = [](std::int64_t n, std::int64_t step, double scale, double start) {
    const Array x = counting({n, step * 7}).slice(1, 0, step * 7, step);
    const Array out({n}, f32);
    const Traversal sum(out, {x, scale}, std::multiplies(), {std::plus(), {1}, {start}});
    sum.run();
    EXPECT_EQ(out.values()[0], start + scale * static_cast<double>(21 * step));
    return &sum.kernel().executable();
  };
  EXPECT_EQ(kernel(5, 2, 2, 1), kernel(900, 3, 0.5, -4));
  EXPECT_NE(kernel(5, 2, 2, 1), kernel(5, 1, 2, 1));

  // Functions are told apart by what they compute.
  const Array out({2}, f32);
  for (const float shift : {0.0F, 1.0F, 1.0000001F}) {
    map_into(out, {counting({2})}, [&](Expr x) { return x + shift; });
    EXPECT_EQ(out.values()[0], shift);
  }
}

TEST(Traversal, ALargeOneKnowsTheLengthOfAShortRun) {
  const auto kernel = [](std::int64_t rows, std::int64_t columns) {
    const Array out({rows, columns}, f32);
    const Traversal fill(out, {counting({columns})}, same);
    fill.run();
    EXPECT_EQ(out.values(), tabulate(out.size(), [&](auto i) { return i % columns; }));
    return &fill.kernel().executable();
  };
  EXPECT_EQ(kernel(5, 3), kernel(1000, 70));
  EXPECT_EQ(kernel(30000, 3), kernel(40000, 3));
  EXPECT_NE(kernel(30000, 3), kernel(30000, 4));
}

TEST(Traversal, RunsFromManyThreads) {
  std::vector<std::jthread> threads;
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([t] {
      const Array out({3 + t}, i32);
      map_into(out, {counting({3 + t}, i32), t}, std::minus());
      EXPECT_EQ(out.values(), tabulate(3 + t, [&](auto i) { return i - t; }));
    });
  }
}

TEST(Traversal, KnowsTheIdentitiesOfTheUsualReducers) {
  const auto reduced = [](const Array& x, DType type, const auto& reducer) {
    const Array out({1}, type);
    map_reduce_into(out, {x}, same, {reducer});
    return out.values()[0];
  };
  const Array x = Array::from_values({3}, i8, {-100, -6, -3});
  EXPECT_EQ(reduced(x, i32, std::multiplies()), -1800);
  EXPECT_EQ(reduced(x, i8, larger), -3);
  EXPECT_EQ(reduced(x, i8, [](Expr a, Expr b) { return b & a; }), -100 & -6 & -3);
  EXPECT_EQ(reduced(x, i8, std::bit_xor()), -100 ^ -6 ^ -3);
  EXPECT_EQ(reduced(filled({3}, 1, boolean), boolean, std::logical_and()), 1);
  EXPECT_EQ(reduced(filled({5000}, 1, f16), f16, std::plus()), 5000);
}

TEST(Traversal, TakesScalarsEmptyViewsAndSeveralOutputs) {
  const Array one({}, f64);
  map_into(one, {filled({}, 1, f64), 0.1}, std::plus());
  EXPECT_THAT(one.values(), ElementsAre(1.1));
  map_into(Array({0, 4}, f32), {counting({4})}, same);

  const Array whole({2, 3}, i32);
  map_into({whole.slice(0, 0, 1), whole.slice(0, 1, 2).reverse(1)}, {counting({3}), 10},
           [](const Tuple& x) { return Tuple{x[0] + x[1], -x[0]}; });
  EXPECT_THAT(whole.values(), ElementsAre(10, 11, 12, -2, -1, 0));

  const Array column({3}, f32);
  map_reduce_into(column, {counting({3, 1})}, same, {larger, {1}, {1}});
  EXPECT_THAT(column.values(), ElementsAre(1, 1, 2));
}

TEST(Traversal, RefusesUnsafeOverlaps) {
  const Array a = counting({4, 4});
  const Array row = a.slice(0, 0, 1);
  const auto shifted = [&] { map_into(a.slice(1, 1, 4), {a.slice(1, 0, 3)}, same); };
  EXPECT_THAT(shifted, refused("input 0 overlaps output 0"));
  EXPECT_THAT([&] { map_into(a, {a, a.adjoint()}, std::plus()); }, refused("input 1 overlaps"));
  EXPECT_THAT([&] { map_into(a, {row}, same); }, refused("input 0 overlaps"));
  EXPECT_THAT([&] { map_reduce_into(row, {a}, same, {std::plus(), {0}}); },
              refused("or set accumulate"));
  EXPECT_THAT([&] { map_into(row.broadcast({2, 4}), {1}, same); },
              refused("elements that overlap"));
  EXPECT_THAT([&] { map_into({a, a}, {1}, same); }, refused("output 1 overlaps output 0"));
  EXPECT_THAT([&] { map_into(a.read_only(), {1}, same); }, refused("output 0 is read-only"));
  EXPECT_EQ(a.values(), counting({16}).values());
}

TEST(Traversal, RefusesWhatDoesNotFit) {
  const Array a = counting({2, 3});
  const Array out({2}, f32);
  const auto reduce_with = [&](const ViewReduction& reduction) {
    return [&, reduction] { map_reduce_into(out, {a}, same, reduction); };
  };
  EXPECT_THAT(reduce_with({[](Expr x, Expr y) { return x + y - x * y; }, {1}}),
              refused("has no known identity. Give a Reducer"));
  EXPECT_THAT(reduce_with({std::minus(), {1}}), refused("a - b over f32 has no known identity"));
  EXPECT_THAT(reduce_with({std::plus(), {0}}), refused("shape [3] or [1, 3], but has [2]"));
  EXPECT_THAT(reduce_with({std::plus(), {1, -1}}), refused("at most once"));
  EXPECT_THAT(reduce_with({std::plus(), {2}}), refused("from -2 to 1"));
  EXPECT_THAT(reduce_with({std::plus(), {1}, {0}, true}), refused("either one initial value"));
  EXPECT_THAT(reduce_with({Reducer::argmax(f32), {1}}), refused("combines 2 values for 1"));

  const Array elsewhere = Array::view(a.data(), {2}, f32, {Device::Kind::rocm, 1});
  EXPECT_THAT([&] { map_into(out, {1, elsewhere}, std::plus()); },
              refused("input 1 is on rocm:1, but output 0 is on cpu"));
  EXPECT_THAT([&] { map_into(out, {a}, same); }, refused("cannot broadcast"));
  EXPECT_THAT([&] { map_reduce_into(Array({}, f32), {a, out}, std::plus(), {std::plus()}); },
              refused("input 1 has the shape [2], which does not broadcast"));
  EXPECT_THAT([&] { map_into(out, {1, 2}, same); }, refused("takes 1 element, but is given 2"));
  EXPECT_THAT([&] { map_into(out, {Array()}, same); }, refused("input 0 has no data"));
}

}  // namespace
}  // namespace warpfold::test
