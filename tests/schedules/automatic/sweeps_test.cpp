// Attention and its kin as plain definitions, whose scores the automatic schedule never stores.
#include <warpfold/gradients.h>

#include <cmath>

#include "driver/jit.h"
#include "tests/support/matrix_chips.h"

namespace warpfold::test {
namespace {

using Score = std::function<Expr(const Expr& dot, Var head, Var i, Var j)>;

Expr masked(const Expr& seen, const Expr& score) { return select(seen, score, lowest(f32)); }
Expr causal(const Expr& dot, Var, Var i, Var j) { return masked(j <= i, dot); }

struct Plain {
  Plain(DType type, const Expr& query_count, const Expr& key_count, int key_width = 16)
      : queries(query_count),
        keys(key_count),
        width(key_width),
        q(placeholder("q", {2, queries, width}, type)),
        k(placeholder("k", {2, keys, width}, type)),
        v(placeholder("v", {2, keys, width}, type)) {}

  std::vector<Parameter> attend(const Score& score) {
    const Var d = reduce_axis("d", width);
    const Var n = reduce_axis("n", keys);
    const Tensor s = compute("s", {2, queries, keys}, [&](Var h, Var i, Var j) {
      return score(reduce_sum(cast(f32, q(h, i, d)) * cast(f32, at(k, h, j, d)), d) * 0.25, h, i,
                   j);
    });
    const Tensor m =
        compute("m", {2, queries}, [&](Var h, Var i) { return reduce_max(s(h, i, n), n); });
    const Tensor e =
        compute("e", s.shape(), [&](Var h, Var i, Var j) { return weigh(s(h, i, j), m(h, i)); });
    total = compute("total", m.shape(), [&](Var h, Var i) { return reduce_sum(e(h, i, n), n); });
    y = compute("y", q.shape(), [&](Var h, Var i, Var c) {
      return cast(q.type(), reduce_sum(e(h, i, n) / total(h, i) * cast(f32, at(v, h, n, c)), n));
    });
    std::vector<Parameter> parameters{q, k, v};
    parameters.insert(parameters.end(), more.begin(), more.end());
    parameters.emplace_back(y);
    return parameters;
  }

  Expr queries;
  Expr keys;
  int width;
  Tensor q, k, v, total, y;
  std::vector<Tensor> more;
  std::function<Expr(const Tensor&, Expr, Expr, Expr)> at = [](const Tensor& cache, Expr h, Expr j,
                                                               Expr d) { return cache(h, j, d); };
  std::function<Expr(Expr, Expr)> weigh = [](Expr score, Expr peak) { return exp(score - peak); };
};

std::int64_t workspace_of(const Operator& op, const Target& target) {
  std::int64_t bytes = 0;
  for (const ir::Buffer& buffer : driver::lower(op, target).temporaries)
    bytes += buffer->size.constant().value() * buffer->type.bytes();
  return bytes;
}

class Sweeps : public OnTarget {
 protected:
  DType type() const { return target.is_gpu() && !GetParam().starts_with("spirv,") ? f16 : f32; }

  Array wave(const Tensor& tensor, double height = 1) const {
    std::vector<std::int64_t> shape;
    for (const Expr& size : tensor.shape()) shape.push_back(*size.constant());
    return array(shape, tensor.type(), [&](auto i) { return height * std::sin(i * i % 1009 + i); });
  }

  CheckReport is_one_kernel(const std::vector<Parameter>& parameters,
                            const std::vector<Array>& inputs = {}) const {
    CheckReport report = checked(auto_schedule(parameters, target), inputs);
    EXPECT_EQ(report.kernels, 1);
    return report;
  }
};

TEST_P(Sweeps, CausalAttention) { is_one_kernel(Plain(type(), 150, 150).attend(causal)); }

TEST_P(Sweeps, ASlidingWindowWithASoftCapAndAlibi) {
  is_one_kernel(Plain(type(), 70, 200).attend([](const Expr& dot, Var h, Var i, Var j) {
    const Expr bias = exp2(cast(f32, -4 * h - 4)) * cast(f32, j - i - 130);
    return masked(abs(i + 130 - j) < 40, tanh(dot / 5) * 5 + bias);
  }));
}

TEST_P(Sweeps, HeadsThatShareTheirKeys) {
  Plain p(type(), 20, 70, 24);
  p.at = [](const Tensor& cache, Expr h, Expr j, Expr d) { return cache(h / 2, j, d); };
  is_one_kernel(p.attend([](const Expr& dot, auto...) { return dot; }));
}

TEST_P(Sweeps, PagesPastARaggedLengthAreNeverRead) {
  Plain p(type(), 3, 96);
  const Tensor table = placeholder("table", {2, 6}, i32);
  const Tensor lengths = placeholder("lengths", {2}, i32);
  p.more = {table, lengths};
  p.at = [&](const Tensor& cache, Expr h, Expr j, Expr d) {
    return select(j < lengths(h), cache(h, table(h, j / 16) * 16 + j % 16, d), 0);
  };
  const auto score = [&](const Expr& dot, Var h, Var i, Var j) {
    return masked(j <= i + lengths(h) - 3, dot);
  };
  is_one_kernel(p.attend(score),
                {wave(p.q), wave(p.k), wave(p.v),
                 Array::from_values({2, 6}, i32, Values{4, 0, 5, 2, 1, -1, 3, 99, -1, -1, -1, -1}),
                 Array::from_values({2}, i32, Values{70, 5})});
}

TEST_P(Sweeps, ARowThatSeesNoKeyGivesWhatItsFormulaDoes) {
  const auto late = [](const Expr& dot, Var, Var i, Var j) { return masked(j < i - 2, dot); };
  Plain p(type(), 20, 20);
  const Values y = is_one_kernel(p.attend(late)).outputs[0].values();
  EXPECT_TRUE(std::isnan(y[0]) && std::isfinite(y[3 * 16]));

  p.weigh = [](Expr score, Expr peak) { return exp(score - max(peak, -1e30)); };
  std::vector<Parameter> with_totals = p.attend(late);
  with_totals.emplace_back(p.total);
  EXPECT_EQ(checked(auto_schedule(with_totals, target)).outputs[1].values()[0], 0);
}

TEST_P(Sweeps, HugeScoresStayFinite) {
  Plain p(type(), 20, 70);
  const Operator op = auto_schedule(p.attend([](const Expr& dot, auto...) { return dot; }), target);
  // Each key is a multiple of the one before, so no rounding can change which score is highest.
  const Array keys = array({2, 70, 16}, type(), [](auto i) { return 512 * (i / 16 % 70); });
  const Array queries = array({2, 20, 16}, type(), [](auto i) { return i / 16 % 2 ? 6e4 : -6e4; });
  EXPECT_EQ(checked(op, {queries, keys, wave(p.v)}).error, 0);
}

TEST_P(Sweeps, AValueThatNoQuerySeesReachesNoOutput) {
  Plain p(type(), 20, 70);
  const Tensor seen = placeholder("seen", {20, 70}, boolean);
  p.more = {seen};
  const auto score = [&](const Expr& dot, Var, Var i, Var j) { return masked(seen(i, j), dot); };
  const Array values =
      array({2, 70, 16}, type(), [](auto i) { return i / 16 % 70 == 9 ? nan : 1; });
  const Array mask = array({20, 70}, boolean, [](auto i) { return i % 70 != 9 && i % 3 != 0; });
  const CheckReport report = checked(auto_schedule(p.attend(score), target),
                                     {wave(p.q), values, values, mask}, {.compare = false});
  EXPECT_THAT(report.outputs[0].values(), testing::Each(testing::DoubleNear(1, 1e-3)));
}

TEST_P(Sweeps, AKeyThatTheMaskShowsCountsEvenIfItsScoreIsMinusInfinity) {
  for (const int queries : {1, 20}) {
    Plain p(type(), queries, 70);
    const auto score = [](const Expr& dot, Var, Var i, Var j) { return masked(j <= i + 9, dot); };
    const Array ones = array({2, queries, 16}, type(), [](auto) { return 1; });
    const Array keys = array({2, 70, 16}, type(), [](auto i) { return i == 16 ? -inf : 1; });
    const CheckReport report =
        checked(auto_schedule(p.attend(score), target), {ones, keys, keys}, {.compare = false});
    EXPECT_THAT(report.outputs[0].values()[0], testing::IsNan());
    EXPECT_THAT(report.outputs[0].values()[1], testing::DoubleNear(1, 1e-3));
  }
}

TEST_P(Sweeps, ScoresThatAreComparedWithTheirPeakHaveItsBits) {
  Plain p(type(), 20, 70);
  p.weigh = [](Expr score, Expr peak) { return cast(f32, score == peak); };
  const Operator op =
      auto_schedule(p.attend([](const Expr& dot, auto...) { return dot * 0.7; }), target);
  const Array ones = array({2, 70, 16}, type(), [](auto) { return 1; });
  const CheckReport report = checked(op, {wave(p.q), wave(p.k), ones}, {.compare = false});
  EXPECT_THAT(report.outputs[0].values(), testing::Each(1));
}

TEST_P(Sweeps, RunTimeLengths) {
  const Operator op = auto_schedule(Plain(type(), Var("m"), Var("n")).attend(causal), target);
  for (const auto& [m, n] : {std::pair(70., 40.), {1, 90}, {5, 0}, {0, 5}})
    checked(op, {}, {.sizes = {{"m", m}, {"n", n}}, .assemble = false});
}

TEST_P(Sweeps, FewQueriesSplitTheirKeysOnAGpu) {
  const auto all = [](const Expr& dot, auto...) { return dot; };
  const Operator op = auto_schedule(Plain(type(), 1, 1100).attend(all), target);
  EXPECT_EQ(checked(op).kernels, target.is_gpu() ? 2 : 1);
}

std::vector<Parameter> gradients_of_attention(DType type, int length, int width) {
  Plain p(type, length, length, width);
  p.weigh = [](Expr score, Expr peak) { return exp(score - max(peak, -1e30)); };
  p.attend(causal);
  const Tensor dy = placeholder("dy", p.y.shape(), type);
  const std::vector<Tensor> d = gradients({p.y}, {p.q, p.k, p.v}, {dy});
  return {p.q, p.k, p.v, dy, d[0], d[1], d[2]};
}

TEST_P(Sweeps, TheGradientsOfAttention) {
  checked(auto_schedule(gradients_of_attention(type(), 80, 16), target));
  const auto workspace = [&](int length) {
    return workspace_of(auto_schedule(gradients_of_attention(type(), length, 64), target), target);
  };
  EXPECT_LE(workspace(32768), 2 * workspace(16384));
  EXPECT_LT(workspace(32768), 32768 * 8192);
}

std::vector<Parameter> linear_with_cross_entropy(DType type, int rows, int classes, int width) {
  const Tensor x = placeholder("x", {rows, width}, type);
  const Tensor w = placeholder("w", {classes, width}, type);
  const Tensor label = placeholder("label", {rows}, i32);
  const Tensor dy = placeholder("dy", {rows}, f32);
  const Var d = reduce_axis("d", width);
  const Var c = reduce_axis("c", classes);
  const Tensor z = compute("z", {rows, classes}, [&](Var i, Var j) {
    return reduce_sum(cast(f32, x(i, d)) * cast(f32, w(j, d)), d);
  });
  const Tensor m = compute("m", {rows}, [&](Var i) { return reduce_max(z(i, c), c); });
  const Tensor loss = compute("loss", {rows}, [&](Var i) {
    return log(reduce_sum(exp(z(i, c) - m(i)), c)) + m(i) - z(i, label(i));
  });
  const std::vector<Tensor> slopes = gradients({loss}, {x, w}, {dy});
  return {x, w, label, dy, loss, slopes[0], slopes[1]};
}

TEST_P(Sweeps, CrossEntropyAndItsGradientsNeverStoreTheLogits) {
  checked(auto_schedule(linear_with_cross_entropy(type(), 20, 150, 24), target));
  const Operator large =
      auto_schedule(linear_with_cross_entropy(type(), 4096, 128000, 256), target);
  EXPECT_LT(workspace_of(large, target), std::int64_t{4096} * 128000 / 2);
}

TEST_P(Sweeps, TheLogitsOfWideLayersAreStoredOnlyInSlices) {
  for (const int width : {512, 2048, 8192}) {
    const Operator op =
        auto_schedule(linear_with_cross_entropy(type(), 4096, 128256, width), target);
    // A slice of the logits' gradient, and two running totals of the input's.
    const std::int64_t elements = std::int64_t{4096} * (128256 / 7 + 2 * width);
    EXPECT_LT(workspace_of(op, target), elements * f32.bytes()) << width;
  }
}

TEST_P(Sweeps, ADeepProductIsTakenInSlabs) {
  // 300 is no multiple of a slab, and 140 keys take two tiles.
  const std::vector<Parameter> all = linear_with_cross_entropy(type(), 5, 140, 300);
  const Operator loss = auto_schedule({all[0], all[1], all[2], all[4]}, target);
  EXPECT_LT(workspace_of(loss, target), 5 * 140 * f32.bytes());
  checked(loss);
}

// The weights are never stored whole. The first result has a part for each slice of the rows, and
// the second adds those slices up.
TEST(SlicedProducts, ServeSumsWhoseWidthIsKnownOnlyAtRunTime) {
  const Var width("width");
  const Tensor a = placeholder("a", {20000, 2}, f32);
  const Tensor b = placeholder("b", {40, 2}, f32);
  const Tensor u = placeholder("u", {40, width}, f32);
  const Tensor v = placeholder("v", {20000, width}, f32);
  const Var d = reduce_axis("d", 2);
  const Var row = reduce_axis("row", 20000);
  const Var key = reduce_axis("key", 40);
  const Tensor z =
      compute("z", {20000, 40}, [&](Var i, Var j) { return reduce_sum(a(i, d) * b(j, d), d); });
  const Tensor w =
      compute("w", z.shape(), [&](Var i, Var j) { return select(j <= i / 400, tanh(z(i, j)), 0); });
  const Tensor along = compute("along", v.shape(), [&](Var i, Var c) {
    return reduce_sum(w(i, key) * u(key, c), key) + cast(f32, i % 7);
  });
  const Tensor across = compute("across", u.shape(), [&](Var j, Var c) {
    return reduce_sum(w(row, j) * v(row, c), row) / 2;
  });
  const Operator op = auto_schedule({a, b, u, v, along, across}, "cpu");
  for (const ir::Buffer& buffer : driver::lower(op, "cpu").temporaries)
    EXPECT_LE(buffer->size.constant().value_or(0), 20000 * 40 / 7) << buffer->name;
  const CheckReport report = check(op, "cpu", {}, {.sizes = {{"width", 20}}});
  EXPECT_TRUE(report.ok) << report.to_string();
}

// Weights of one product, summed along its rows and along its keys. A row sees the 20 keys up to
// its own, and heads share their keys in pairs.
struct BothWays {
  explicit BothWays(const Expr& heads, int length = 300) {
    const Tensor q = placeholder("q", {heads, length, 2}, f32);
    const Tensor k = placeholder("k", {4, length, 2}, f32);
    u = placeholder("u", {heads, length, 3}, f32);
    const Var d = reduce_axis("d", 2);
    const Var n = reduce_axis("n", length);
    const Tensor z = compute("z", {heads, length, length}, [&](Var h, Var i, Var j) {
      return reduce_sum(q(h, i, d) * k(h / 2 % 4, j, d), d);
    });
    const auto term = [&](Var h, Var i, Var j, const Expr& value) {
      return select(j <= i && i - j < 20, tanh(z(h, i, j)) * value, 0);
    };
    along = compute("along", u.shape(),
                    [&](Var h, Var i, Var c) { return reduce_sum(term(h, i, n, u(h, n, c)), n); });
    across = compute("across", u.shape(), [&](Var h, Var j, Var c) {
      return reduce_sum(term(h, n, j, u(h, n, c)), n) / 2;
    });
    chained = compute("chained", u.shape(), [&](Var h, Var j, Var c) {
      return reduce_sum(term(h, n, j, along(h, n, c)), n);
    });
    inputs = {q, k, u};
  }

  Operator with(const Tensor& other) const {
    return auto_schedule({inputs[0], inputs[1], u, along, other}, "cpu");
  }

  std::vector<Tensor> inputs;
  Tensor u, along, across, chained;
};

std::ptrdiff_t count_sweeps(const Operator& op) {
  return std::ranges::count_if(driver::lower(op, "cpu").functions, [](const ir::Function& kernel) {
    const auto is_product = [](const ir::Buffer& b) { return b->name == "product"; };
    return std::ranges::any_of(kernel.allocations, is_product);
  });
}

TEST(CrossSums, TakeOneSweepAndKeepAHiddenNaNOut) {
  const BothWays sums(4);
  const Operator op = sums.with(sums.across);
  EXPECT_EQ(count_sweeps(op), 1);
  const auto ripple = [](auto i) { return std::sin(i); };
  const Array q = array({4, 300, 2}, f32, ripple);
  const Array u = array({4, 300, 3}, f32, [&](auto i) { return i == 299 * 3 ? nan : ripple(i); });
  const CheckReport report = check(op, "cpu", {q, q, u});
  EXPECT_TRUE(report.ok) << report.to_string();
  const auto is_nan = [](double x) { return std::isnan(x); };
  EXPECT_EQ(std::ranges::count_if(report.outputs[1].values(), is_nan), 20);
}

TEST(CrossSums, AreNotMadeOfASumThatReadsTheOther) {
  const BothWays sums(8, 70);
  EXPECT_EQ(count_sweeps(sums.with(sums.across)), 1);
  const Operator op = sums.with(sums.chained);
  EXPECT_EQ(count_sweeps(op), 2);
  EXPECT_TRUE(check(op, "cpu").ok);
}

TEST(CrossSums, ServeABatchThatIsKnownOnlyAtRunTime) {
  const BothWays sums(Var("heads"), 70);
  const Operator op = sums.with(sums.across);
  for (const int heads : {0, 3, 9})
    EXPECT_TRUE(check(op, "cpu", {}, {.sizes = {{"heads", heads}}}).ok) << heads;
}

std::vector<std::string> sweep_targets() {
  std::vector<std::string> names = matrix_chips();
  for (const std::string& name : target_names()) {
    if (name == "spirv,warp=16" || !Target(name).is_gpu()) names.push_back(name);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(On, Sweeps, testing::ValuesIn(sweep_targets()), test_name);

}  // namespace
}  // namespace warpfold::test
