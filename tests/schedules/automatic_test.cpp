// The automatic schedule, and the operators that rest on it.
#include <cmath>

#include "tests/on_targets.h"
#include "warpfold/ops/norms.h"
#include "warpfold/ops/reductions.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;
using Reduce = Operator (*)(const Shape&, DType, const ops::Axes&, const Target&);

class Automatic : public OnTarget {
 protected:
  int kernels(const std::vector<Parameter>& parameters) const {
    return checked(auto_schedule(parameters, target)).kernels;
  }

  Values result(const Operator& op, const std::vector<Array>& inputs) const {
    return checked(op, inputs).outputs.at(0).values();
  }

  const Tensor x = placeholder("x", {9, 200}, f32);
  const Tensor r = placeholder("r", {9, 200}, f32);
  const Var k = reduce_axis("k", 200);
};

TEST_P(Automatic, StagesAlongTheSameRowsShareAKernelThatReadsEachByteOnce) {
  const Tensor h = compute("h", x.shape(), [&](Var i, Var j) { return x(i, j) + r(i, j); });
  const Tensor peak = compute("peak", {9}, [&](Var i) { return reduce_max(h(i, k), k); });
  const Tensor e = compute("e", x.shape(), [&](Var i, Var j) { return exp(h(i, j) - peak(i)); });
  const Tensor total = compute("total", {9}, [&](Var i) { return reduce_sum(e(i, k), k); });
  const Tensor running =
      compute("running", x.shape(), [&](Var i, Var j) { return scan_sum(e(i, j), j); });
  const Tensor y =
      compute("y", x.shape(), [&](Var i, Var j) { return running(i, j) / total(i) + h(i, j); });
  const CheckReport report = checked(auto_schedule({x, r, h, y}, target));
  EXPECT_EQ(report.kernels, 1);
  if (!report.counters) return;
  EXPECT_EQ(report.counters->global_read_bytes, 2 * 9 * 200 * 4);
  EXPECT_EQ(report.counters->global_written_bytes, 2 * 9 * 200 * 4);
}

TEST_P(Automatic, RowsAndColumnsNeedAKernelEach) {
  const Var m = reduce_axis("m", 9);
  const Tensor rows = compute("rows", {9}, [&](Var i) { return reduce_sum(x(i, k), k); });
  const Tensor columns = compute("columns", {200}, [&](Var j) { return reduce_max(x(m, j), m); });
  const Tensor y =
      compute("y", x.shape(), [&](Var i, Var j) { return x(i, j) * rows(i) - columns(j); });
  EXPECT_EQ(kernels({x, y}), 2);
}

TEST_P(Automatic, TransposesHalosAndRaggedRowsStayRight) {
  const Tensor a = placeholder("a", {37, 37}, f32);
  const Var n = reduce_axis("n", 37);
  const Tensor both =
      compute("both", a.shape(), [&](Var i, Var j) { return tanh(a(i, j) + a(j, i)); });
  const Tensor sums = compute("sums", {37}, [&](Var i) { return reduce_sum(both(i, n), n); });
  const Tensor slope =
      compute("slope", {37, 36}, [&](Var i, Var j) { return both(i, j + 1) - sums(j); });
  const Tensor causal = compute("causal", {36}, [&](Var i) {
    const Var t = reduce_axis("t", i + 1);
    return reduce_max(slope(i, t), t);
  });
  EXPECT_EQ(kernels({a, causal}), 3);
}

TEST_P(Automatic, OrderedReducersKeepTheirOrder) {
  const Reducer affine({cast(u32, 1), cast(u32, 0)}, [](const Tuple& f, const Tuple& g) {
    return Tuple{g[0] * f[0], g[0] * f[1] + g[1]};
  });
  const Tensor b = placeholder("b", {9, 200}, u32);
  const Tensor last =
      compute("last", {9}, [&](Var i) { return reduce(affine, {3, b(i, k)}, k)[1]; });
  const Tensor back = compute("back", b.shape(), [&](Var i, Var j) {
    return scan(affine, {5, b(i, j)}, j, {.reverse = true})[1];
  });
  const Tensor y = compute("y", b.shape(), [&](Var i, Var j) { return back(i, j) - last(i); });
  EXPECT_EQ(kernels({b, last}), 1);
  EXPECT_EQ(kernels({b, y}), 2);
}

TEST_P(Automatic, ItsResultIsAnOrdinarySchedule) {
  const Tensor y = compute("y", {9}, [&](Var i) { return reduce_sum(x(i, k), k); });
  const Operator op = auto_schedule({x, y}, target);
  const Schedule s = op.variants().at(0).schedule;
  s[y].prefetch(x(s[y].axis(0) + 1, k));
  EXPECT_THAT(s.to_string(), testing::HasSubstr("prefetch x["));
  checked(op);
}

TEST_P(Automatic, EachOperatorGivesItsKnownAnswer) {
  const Array a = Array::from_values({2, 3}, f32, {1, 2, 6, -4, 0, -4});
  const auto near = [](const Values& expected) {
    return testing::Pointwise(testing::DoubleNear(2e-6), expected);
  };
  const auto rows = [&](Reduce op) { return result(op({2, 3}, f32, {-1}, target), {a}); };
  EXPECT_THAT(rows(ops::sum), ElementsAre(9, -8));
  EXPECT_THAT(rows(ops::prod), ElementsAre(12, 0));
  EXPECT_THAT(rows(ops::max), ElementsAre(6, 0));
  EXPECT_THAT(rows(ops::min), ElementsAre(1, -4));
  EXPECT_THAT(rows(ops::mean), near({3, -8.0 / 3}));
  EXPECT_THAT(rows(ops::var), near({14.0 / 3, 32.0 / 9}));
  EXPECT_THAT(rows(ops::logsumexp), near({std::log(std::exp(1) + std::exp(2) + std::exp(6)),
                                          std::log(1 + 2 * std::exp(-4))}));
  EXPECT_THAT(result(ops::argmax({2, 3}, f32, 1, target), {a}), ElementsAre(2, 1));
  EXPECT_THAT(result(ops::argmin({2, 3}, f32, 1, target), {a}), ElementsAre(0, 0));
  EXPECT_THAT(result(ops::cumsum({2, 3}, f32, 0, target), {a}), ElementsAre(1, 2, 6, -3, 2, 2));

  const Array pair = Array::from_values({2}, f32, {1, 7});
  const Array scale = Array::from_values({2}, f32, {10, 20});
  EXPECT_THAT(result(ops::layer_norm({2}, f32, {-1}, 16, target), {pair, scale, pair}),
              near({-5, 19}));
  EXPECT_THAT(result(ops::rms_norm({2}, f32, {-1}, 0, target), {pair, scale}), near({2, 28}));
}

TEST_P(Automatic, VarianceIsCentredAndLogsumexpKeepsInfinities) {
  EXPECT_THAT(result(ops::var({4}, f32, {0}, target),
                     {Array::from_values({4}, f32, {1e6 - 1, 1e6 + 1, 1e6 - 1, 1e6 + 1})}),
              ElementsAre(1));
  EXPECT_THAT(result(ops::logsumexp({4, 2}, f32, {1}, target),
                     {Array::from_values({4, 2}, f32, {-inf, -inf, 0, inf, nan, 1, 1e4, -inf})}),
              same_values({-inf, inf, nan, 1e4}));
}

TEST_P(Automatic, AnyAxesTypesAndLengths) {
  for (const ops::Axes& axes : std::vector<ops::Axes>{{0}, {0, 2}, {1, 2}, {0, 1, 2}, {}}) {
    checked(ops::var({5, 6, 20}, f32, axes, target));
  }
  checked(ops::sum({3, 70}, boolean, {1}, target));
  checked(ops::layer_norm({3, 2, 1030}, bf16, {-1}, 1e-5, target));
  checked(ops::rms_norm({2, 40000}, f16, {-1}, 1e-5, target));
  checked(ops::argmax({3000, 6}, i16, 0, target));
  checked(ops::cumsum({2, 40001}, i64, 1, target));
  checked(ops::cumsum({700, 5}, i32, 0, target));
  const Operator any_size = ops::layer_norm({Var("m"), Var("n")}, f32, {-1}, 1e-5, target);
  for (const double n : {12, 333})
    checked(any_size, {}, {.sizes = {{"m", 3}, {"n", n}}, .assemble = false});
}

TEST_P(Automatic, AnEmptyAxisGivesTheIdentityOrAnError) {
  const Array empty({3, 0}, f32);
  EXPECT_THAT(result(ops::sum({3, 0}, f32, {1}, target), {empty}), ElementsAre(0, 0, 0));
  EXPECT_THAT(result(ops::max({3, Var("n")}, f32, {1}, target), {empty}), testing::Each(-inf));
  EXPECT_THROW(ops::argmax({3, 0}, f32, 1, target), InputError);
  EXPECT_THROW(check(ops::argmax({3, Var("n")}, f32, 1, target), target, {empty}), InputError);
  EXPECT_THROW(ops::sum({3, 4}, f32, {1, -1}, target), InputError);
}

TEST_P(Automatic, ViewsMayStepBackwardsOrStartOffAlignment) {
  const Array buffer = array({16}, f32, std::identity());
  float* const b = buffer.data<float>();
  EXPECT_THAT(
      result(ops::cumsum({2, 3}, f32, 1, target), {Array::view(b + 2, {2, 3}, f32, {}, {3, -1})}),
      ElementsAre(2, 3, 3, 5, 9, 12));
  EXPECT_THAT(result(ops::sum({2, 5}, f32, {1}, target), {Array::view(b, {2, 5}, f32)}),
              ElementsAre(10, 35));
  EXPECT_THAT(result(ops::sum({4}, f32, {0}, target), {Array::view(b + 3, {4}, f32)}),
              ElementsAre(18));
  EXPECT_THAT(
      result(ops::sum({1, 5}, f32, {1}, target), {Array::view(b, {1, 5}, f32, {}, {999, 1})}),
      ElementsAre(10));
}

TEST_P(Automatic, OffsetsPastTwoToThe31OnTheCpuAndInTheEmulator) {
  const std::int64_t stride = std::int64_t{1} << 30;
  const Array pages({2 * stride + 4}, u8);  // Only three of its pages are ever touched.
  for (int row = 0; row < 3; ++row) std::fill_n(pages.data<char>() + row * stride, 4, row + 1);
  const Array sums({3}, u8);
  compile(ops::sum({3, 4}, u8, {1}, target), target, {.emulate = true})(
      Array::view(pages.data(), {3, 4}, u8, {}, {stride, 1}), sums);
  EXPECT_THAT(sums.values(), ElementsAre(4, 8, 12));
}

WARPFOLD_ON_TARGETS(Automatic, true);

}  // namespace
}  // namespace warpfold::test
