// The automatic schedule.
#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

class Automatic : public OnTarget {
 protected:
  int kernels(const std::vector<Parameter>& parameters) const {
    return checked(auto_schedule(parameters, target)).kernels;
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

TEST_P(Automatic, SiblingsShareAKernel) {
  const Tensor sum = compute("sum", x.shape(), [&](Var i, Var j) { return x(i, j) + r(i, j); });
  const Tensor gap = compute("gap", x.shape(), [&](Var i, Var j) { return x(i, j) - r(i, j); });
  EXPECT_EQ(kernels({x, r, sum, gap}), 1);
  const Tensor low = compute("low", {9}, [&](Var i) { return reduce_min(x(i, k), k); });
  const Tensor high = compute("high", {9}, [&](Var i) { return reduce_max(x(i, k), k); });
  EXPECT_EQ(kernels({x, low, high}), 1);
  EXPECT_EQ(kernels({x, r, low, gap}), 1);
}

TEST_P(Automatic, ReductionsShareAKernelWithTheStageThatJoinsThem) {
  for (const auto& [length, axis] : {std::pair(12, 1), {9000, 1}, {70, 0}}) {
    const Shape shape = axis == 1 ? Shape{11, length} : Shape{length, 11};
    const Tensor a = placeholder("a", shape, f32);
    const Tensor b = placeholder("b", shape, f32);
    const Var n = reduce_axis("n", length);
    const auto dot = [&, axis = axis](const Tensor& u, const Tensor& v) {
      return compute("dot", {11}, [&](Var i) {
        return reduce_sum(axis == 1 ? u(i, n) * v(i, n) : u(n, i) * v(n, i), n);
      });
    };
    const Tensor ab = dot(a, b);
    const Tensor aa = dot(a, a);
    const Tensor bb = dot(b, b);
    const Tensor y = compute("y", {11}, [&](Var i) { return ab(i) / sqrt(aa(i) * bb(i)); });
    const CheckReport report = checked(auto_schedule({a, b, y}, target));
    EXPECT_EQ(report.kernels, 1);
    if (report.counters) EXPECT_EQ(report.counters->global_read_bytes, 2 * 11 * length * 4);
  }
}

TEST_P(Automatic, ReshapesConcatenationsAndBroadcastsAreOneKernel) {
  const Tensor gain = placeholder("gain", {3}, f32);
  const Tensor joined = compute(
      "joined", {9, 400}, [&](Var i, Var j) { return select(j < 200, x(i, j), r(i, j - 200)); });
  const Tensor y = compute("y", {30, 1, 40, 3}, [&](Var a, Var /*one*/, Var b, Var c) {
    const Expr flat = (a * 40 + b) * 3 + c;
    return joined(flat / 400, flat % 400) * gain(c);
  });
  const Array first = array({9, 200}, f32, [](auto i) { return i / 200 * 400 + i % 200; });
  const Array second = array({9, 200}, f32, [](auto i) { return i / 200 * 400 + i % 200 + 200; });
  const CheckReport report = checked(auto_schedule({x, r, gain, y}, target),
                                     {first, second, Array::from_values({3}, f32, {1, 2, 3})});
  EXPECT_EQ(report.kernels, 1);
  EXPECT_EQ(report.outputs.at(0).values(), tabulate(3600, [](auto i) { return i * (i % 3 + 1); }));
}

TEST_P(Automatic, AShortLastAxisIsMergedIntoWholeVectors) {
  const Tensor a = placeholder("a", {64, 7, 3}, f32);
  const Tensor y = compute("y", a.shape(), [&](const std::vector<Expr>& i) { return -a(i); });
  const Operator op = auto_schedule({a, y}, target);
  const CheckReport report = checked(op);
  if (report.counters) EXPECT_EQ(report.counters->narrowest_access, target.vector_bytes());
  if (!target.is_gpu()) {
    const std::string lanes = std::to_string(target.vector_bytes());
    EXPECT_THAT(emit(op, target, Format::source), testing::HasSubstr(", 1, " + lanes + ")"));
  }
}

TEST_P(Automatic, ScalarsAndEmptyTensorsNeedNoLoops) {
  const Tensor one = placeholder("one", {}, f32);
  const Tensor twice = compute("twice", {}, [&] { return one() * 2; });
  EXPECT_EQ(kernels({one, twice}), 1);
  const Tensor none = placeholder("none", {0, 4}, f32);
  const Tensor negated = compute("negated", {0, 4}, [&](Var i, Var j) { return -none(i, j); });
  EXPECT_EQ(kernels({none, negated}), 0);
}

TEST_P(Automatic, AChainOfStencilsIsNotInlinedWithoutEnd) {
  const Tensor a = placeholder("a", {100}, i32);
  Tensor y = a;
  for (int size = 98; size >= 60; size -= 2) {
    y = compute("y", {size}, [&](Var i) { return y(i) + y(i + 1) - y(i + 2); });
  }
  EXPECT_THAT(kernels({a, y}), testing::AllOf(testing::Gt(1), testing::Lt(20)));
}

TEST_P(Automatic, KernelsOverTheSameRunTimeLengthShareTheirVariants) {
  const Var n("n");
  const Tensor a = placeholder("a", {6, n}, f32);
  const auto centred = [&](const Tensor& t) {
    const Var j = reduce_axis("j", n);
    const Tensor peak = compute("peak", {6}, [&](Var i) { return reduce_max(t(5 - i, j), j); });
    return compute("centred", {6, n}, [&](Var i, Var c) { return t(i, c) - peak(i); });
  };
  const Tensor once = centred(a);
  const Operator twice = auto_schedule({a, once, centred(once)}, target);
  EXPECT_EQ(twice.variants().size(), auto_schedule({a, once}, target).variants().size());
  EXPECT_EQ(checked(twice, {}, {.sizes = {{"n", 333}}, .assemble = false}).kernels, 2);
}

WARPFOLD_ON_TARGETS(Automatic, true);

}  // namespace
}  // namespace warpfold::test
