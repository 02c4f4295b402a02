#include "warpfold/gradients.h"

#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "schedules/automatic/products/match.h"
#include "schedules/automatic/windows/window.h"
#include "tensor/index.h"
#include "tensor/reads.h"
#include "tensor/reference.h"
#include "tests/support/on_targets.h"
#include "warpfold/compile.h"
#include "warpfold/error.h"
#include "warpfold/ops/gradients.h"

namespace warpfold {
namespace {

using test::Values;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Tensors = std::vector<Tensor>;

// An input of constant shape, with its elements.
struct Input {
  Input(const Shape& shape, Values values, DType type = f64)
      : tensor(placeholder("x", shape, type)), values(std::move(values)) {}
  // Random ones.
  explicit Input(const Shape& shape, double low = -1, double high = 1) : Input(shape, Values()) {
    std::mt19937 random(size_of(shape) + shape.size());
    std::uniform_real_distribution<double> draw(low, high);
    values = test::tabulate(size_of(shape), [&](std::int64_t) { return draw(random); });
  }

  static std::int64_t size_of(const Shape& shape) {
    std::int64_t size = 1;
    for (const Expr& length : shape) size *= *length.constant();
    return size;
  }
  template <class... Indices>
  Expr operator()(const Indices&... indices) const {
    return tensor(indices...);
  }

  Tensor tensor;
  Values values;
};
using Inputs = std::vector<Input>;

std::vector<Values> evaluated(const Inputs& inputs, const Tensors& outputs) {
  std::vector<Parameter> parameters;
  std::vector<Array> arrays;
  for (const Input& input : inputs) {
    std::vector<std::int64_t> sizes;
    for (const Expr& size : input.tensor.shape()) sizes.push_back(*size.constant());
    parameters.emplace_back(input.tensor);
    arrays.push_back(Array::from_values(sizes, input.tensor.type(), input.values));
  }
  parameters.insert(parameters.end(), outputs.begin(), outputs.end());
  const std::vector<Argument> arguments(arrays.begin(), arrays.end());
  std::vector<Values> results;
  for (const Array& result : tensor::evaluate(parameters, arguments)) {
    results.push_back(result.values());
  }
  return results;
}

Tensor ones_like(const Tensor& y) {
  return compute("ones", y.shape(), [&](const Index&) { return cast(y.type(), 1); });
}

// The gradient of the sum of `y` by the first input.
Values gradient_of_sum(const Tensor& y, const Inputs& inputs) {
  return evaluated(inputs, gradients({y}, {inputs[0].tensor}, {ones_like(y)}))[0];
}

// For every element of every input of floats.
void expect_finite_differences(const Tensor& y, Inputs inputs) {
  SCOPED_TRACE(y.name());
  constexpr double step = 1e-6;
  const Input dy(y.shape());
  const auto loss_with = [&](double& element, double change) {
    const double old = std::exchange(element, element + change);
    const Values result = evaluated(inputs, {y})[0];
    element = old;
    return std::inner_product(result.begin(), result.end(), dy.values.begin(), 0.0);
  };
  Inputs with_cotangent = inputs;
  with_cotangent.push_back(dy);
  for (Input& input : inputs) {
    if (input.tensor.type() != f64) continue;
    Values expected;
    for (double& element : input.values) {
      expected.push_back((loss_with(element, step) - loss_with(element, -step)) / (2 * step));
    }
    EXPECT_THAT(evaluated(with_cotangent, gradients({y}, {input.tensor}, {dy.tensor}))[0],
                testing::Pointwise(testing::DoubleNear(1e-6), expected));
  }
}

// The reductions, scans and scatters that the gradients need, forward ones included.
std::vector<tensor::Definition> reductions_in(const Tensor& y, const Tensors& inputs) {
  std::vector<tensor::Definition> found;
  const Tensor dy = placeholder("dy", y.shape(), y.type());
  for (const auto& stage : tensor::dependencies(gradients({y}, inputs, {dy}))) {
    if (stage->reduction) found.push_back(*stage);
  }
  return found;
}

std::vector<std::string> names_of(const std::vector<tensor::Definition>& stages) {
  std::vector<std::string> names;
  for (const tensor::Definition& stage : stages) names.push_back(stage.name);
  return names;
}

// The parts of softmax along the last axis.
struct Softmax {
  explicit Softmax(const Tensor& x) {
    const Shape rows = without(x.shape(), x.rank() - 1);
    const Var k = reduce_axis("k", x.shape().back());
    peak = compute("peak", rows, [&](const Index& i) { return reduce_max(x(joined(i, {k})), k); });
    e = compute("e", x.shape(), [&](const Index& i) { return exp(x(i) - peak(row_of(i))); });
    total =
        compute("total", rows, [&](const Index& i) { return reduce_sum(e(joined(i, {k})), k); });
    y = compute("y", x.shape(), [&](const Index& i) { return e(i) / total(row_of(i)); });
  }
  static Index row_of(const Index& i) { return part(i, 0, i.size() - 1); }

  Tensor peak, e, total, y;
};

Tensor cross_entropy(const Tensor& x, const Tensor& labels) {
  const Softmax parts(x);
  return compute("loss", labels.shape(), [&](Var i) {
    return select(labels(i) < 0, 0, parts.peak(i) - x(i, labels(i)) + log(parts.total(i)));
  });
}

Tensor layer_norm(const Tensor& x, const Tensor& scale, const Tensor& bias) {
  const Expr n = x.shape()[1];
  const Var k = reduce_axis("k", n);
  const Tensor mean =
      compute("mean", {x.shape()[0]}, [&](Var i) { return reduce_sum(x(i, k), k) / n; });
  const Tensor gain = compute("gain", mean.shape(), [&](Var i) {
    return rsqrt(reduce_sum((x(i, k) - mean(i)) * (x(i, k) - mean(i)), k) / n + 1e-5);
  });
  return compute("y", x.shape(),
                 [&](Var i, Var j) { return (x(i, j) - mean(i)) * gain(i) * scale(j) + bias(j); });
}

// Query `i` sees the keys for which `sees(i, j)`.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v,
                 const std::function<Expr(const Expr&, const Expr&)>& sees) {
  const DType wide = q.type() == f64 ? f64 : f32;
  const Var d = reduce_axis("d", q.shape()[1]);
  const Var key = reduce_axis("key", k.shape()[0]);
  const Tensor scores = compute("scores", {q.shape()[0], k.shape()[0]}, [&](Var i, Var j) {
    return cast(wide, reduce_sum(q(i, d) * k(j, d), d)) * 0.25;
  });
  const Softmax parts(compute("masked", scores.shape(), [&](Var i, Var j) {
    return select(sees(i, j), scores(i, j), lowest(wide));
  }));
  const Tensor p = compute("p", scores.shape(), [&](Var i, Var j) {
    return cast(q.type(), parts.e(i, j) / parts.total(i));
  });
  return compute("o", {q.shape()[0], v.shape()[1]},
                 [&](Var i, Var c) { return reduce_sum(p(i, key) * v(key, c), key); });
}
Expr causal(const Expr& i, const Expr& j) { return j <= i; }

// Of an image [size, channel] and weights [filter, tap, channel], padded by one.
Tensor convolution(const Tensor& x, const Tensor& w, int stride, int dilation, int groups = 1) {
  const Expr size = x.shape()[0];
  const Tensor padded = compute("padded", {size + 2, x.shape()[1]}, [&](Var i, Var c) {
    return select(1 <= i && i <= size, x(i - 1, c), 0);
  });
  const Var r = reduce_axis("r", w.shape()[1]);
  const Var c = reduce_axis("c", w.shape()[2]);
  const Expr outputs = (size + 1 - (w.shape()[1] - 1) * dilation) / stride + 1;
  return compute("y", {outputs, w.shape()[0]}, [&](Var i, Var f) {
    const Expr first = groups == 1 ? 0 : f / (w.shape()[0] / groups) * w.shape()[2];
    return reduce_sum(padded(i * stride + r * dilation, first + c) * w(f, r, c), {r, c});
  });
}

Tensor recurrence(const Tensor& a, const Tensor& b, ScanOptions options = {}) {
  const Reducer steps({cast(a.type(), 1), cast(a.type(), 0)}, [](const Tuple& f, const Tuple& g) {
    return Tuple{f[0] * g[0], fma(g[0], f[1], g[1])};
  });
  return compute("h", a.shape(),
                 [&](Var i, Var t) { return scan(steps, {a(i, t), b(i, t)}, t, options)[1]; });
}

TEST(Gradients, OfEachOperation) {
  const Input x({5}, 0.2, 1.7);
  const Input y({5, 1}, -2, 2);
  using Unary = Expr (*)(const Expr&);
  for (const Unary f : std::initializer_list<Unary>{operator-, abs, floor, ceil, round, sqrt, rsqrt,
                                                    exp, exp2, expm1, log, log1p, tanh, erf,
                                                    sigmoid, sin, cos, fast_exp, fast_reciprocal}) {
    expect_finite_differences(compute(f(x(0)).to_string(), {5}, [&](Var i) { return f(x(i)); }),
                              {x});
  }
  using Binary = Expr (*)(const Expr&, const Expr&);
  for (const Binary f : std::initializer_list<Binary>{operator+, operator-, operator*, operator/,
                                                      min, max, min_number, max_number, pow}) {
    const auto body = [&](Var i) { return f(x(i), y(i, 0)); };
    expect_finite_differences(compute(body(Var("i")).to_string(), {5}, body), {x, y});
  }
  expect_finite_differences(compute("mixed", {5},
                                    [&](Var i) {
                                      return fma(x(i), y(i, 0), pow(y(i, 0), 3)) +
                                             sigmoid(y(i, 0)) * abs(y(i, 0)) + cast(i32, x(i));
                                    }),
                            {x, y});
}

TEST(Gradients, AtTiesAndCornersArePyTorchs) {
  const Input x({3}, Values{-1, 0, 2});
  const auto of = [&](const auto& f) {
    return gradient_of_sum(compute("y", {3}, [&](Var i) { return f(x(i)); }), {x});
  };
  EXPECT_THAT(of([](const Expr& v) { return max(v, 0); }), ElementsAre(0, 0.5, 1));
  EXPECT_THAT(of([](const Expr& v) { return min(0, v); }), ElementsAre(1, 0.5, 0));
  EXPECT_THAT(of([](const Expr& v) { return max_number(v, 0); }), ElementsAre(0, 0.5, 1));
  EXPECT_THAT(of([](const Expr& v) { return abs(v); }), ElementsAre(-1, 0, 1));
  EXPECT_THAT(of([](const Expr& v) { return pow(v, 0); }), ElementsAre(0, 0, 0));
  EXPECT_THAT(of([](const Expr& v) { return pow(0, v + 1); }), ElementsAre(0, 0, 0));

  const Input tied({4}, Values{3, 1, 3, 2});
  const Var k = reduce_axis("k", 4);
  const Tensor peak = compute("peak", {1}, [&](Var) { return reduce_max(tied(k), k); });
  EXPECT_THAT(gradient_of_sum(peak, {tied}), ElementsAre(0.5, 0, 0.5, 0));
  const Tensor first =
      compute("first", {1}, [&](Var) { return reduce(Reducer::argmax(f64), {tied(k), k}, k)[0]; });
  EXPECT_THAT(gradient_of_sum(first, {tied}), ElementsAre(1, 0, 0, 0));
  const Tensor running =
      compute("running", {4}, [&](Var i) { return scan(Reducer::max(f64), {tied(i)}, i)[0]; });
  EXPECT_THAT(gradient_of_sum(running, {tied}), ElementsAre(2, 0, 2, 0));
}

TEST(Gradients, OfViewsNeedNoSumOrScatter) {
  const Input x({4, 6});
  for (const Tensor& y : {
           compute("transposed", {6, 4}, [&](Var i, Var j) { return x(j, i); }),
           compute("sliced", {2, 3}, [&](Var i, Var j) { return x(i + 1, j * 2 + 1); }),
           compute("reversed", {4, 3}, [&](Var i, Var j) { return x(3 - i, 5 - j * 2); }),
           compute("diagonal", {4}, [&](Var i) { return x(i, i); }),
           compute("flat", {24}, [&](Var i) { return x(i / 6, i % 6); }),
           compute("split", {4, 2, 3}, [&](Var i, Var j, Var k) { return x(i, j * 3 + k); }),
           compute("reshaped", {3, 8},
                   [&](Var i, Var j) { return x(unflatten(i * 8 + j, {4, 6})); }),
       }) {
    expect_finite_differences(y, {x});
    EXPECT_THAT(names_of(reductions_in(y, {x.tensor})), testing::IsEmpty()) << y.name();
  }
}

TEST(Gradients, OfAReshapeWithRunTimeSizesNeedNoScatter) {
  const Var n("n");
  const Var m("m");
  const Tensor x = placeholder("x", {n, m}, f32);
  const Tensor y = compute("y", {n * m}, [&](Var i) { return x(i / m, i % m); });
  EXPECT_THAT(names_of(reductions_in(y, {x})), testing::IsEmpty());
}

TEST(Gradients, OfBroadcastsAndReductions) {
  const Input x({3, 4});
  const Input b({4});
  const Input zeros({3, 4}, Values{2, 3, 4, 5, 2, 0, 4, 5, 0, 3, 0, 5});
  const Var k = reduce_axis("k", 4);
  for (const Tensor& y : {
           compute("broadcast", {2, 3, 4},
                   [&](Var, Var i, Var j) { return x(i, j) * b(j) + b(0); }),
           compute("repeated", {8}, [&](Var i) { return b(i / 2) * b(i % 4); }),
           compute("norm", {3}, [&](Var i) { return sqrt(reduce_sum(x(i, k) * x(i, k), k)); }),
           compute("least", {3}, [&](Var i) { return reduce_min(x(i, k) * b(k), k) * b(i); }),
           compute("product", {3}, [&](Var i) { return reduce_prod(zeros(i, k), k); }),
           compute("empty", {3}, [&](Var i) { return reduce_sum(b(i), reduce_axis("none", 0)); }),
           compute("in_a_branch", {4},
                   [&](Var i) { return select(i > 0, exp(reduce_sum(x(i - 1, k), k)), b(0)); }),
           compute("triangle", {3},
                   [&](Var i) {
                     const Var j = reduce_axis("j", i, i * 2);
                     return reduce_sum(x(i, j) * b(j), j);
                   }),
           compute("variance", {3},
                   [&](Var i) {
                     const Reducer sums({cast(f64, 0), cast(f64, 0)},
                                        [](const Tuple& p, const Tuple& q) {
                                          return Tuple{p[0] + q[0], p[1] + q[1]};
                                        });
                     const Tuple s = reduce(sums, {x(i, k), x(i, k) * x(i, k)}, k);
                     return s[1] / 4 - s[0] * s[0] / 16;
                   }),
       }) {
    expect_finite_differences(y, {x, b, zeros});
  }
}

TEST(Gradients, OfAConvolutionAreAWindowAndAProduct) {
  const Input x({9, 4});
  const Input w({6, 3, 4});
  for (const auto& [stride, dilation] : {std::pair(1, 1), {2, 1}, {1, 2}, {2, 3}}) {
    const Tensor y = convolution(x.tensor, w.tensor, stride, dilation);
    expect_finite_differences(y, {x, w});
    const auto stages = reductions_in(y, {x.tensor, w.tensor});
    ASSERT_EQ(stages.size(), 2);
    EXPECT_TRUE(ops::is_product(stages[0]) && ops::is_product(stages[1]));
    EXPECT_TRUE(stride > 1 || ops::match_window(stages[0]));
  }
  const Input grouped({6, 3, 2});
  const Tensor y = convolution(x.tensor, grouped.tensor, 2, 1, 2);
  expect_finite_differences(y, {x, grouped});
  EXPECT_TRUE(std::ranges::none_of(reductions_in(y, {x.tensor}), &tensor::Definition::is_scatter));
}

TEST(Gradients, OfScans) {
  const Input a({2, 4}, Values{0.5, 0, 2, -1, 3, 0.25, 0, 0});
  const Input b({2, 4});
  for (const ScanOptions options : {ScanOptions{}, {true, false}, {false, true}, {true, true}}) {
    expect_finite_differences(recurrence(a.tensor, b.tensor, options), {a, b});
    for (const Reducer& reducer : {Reducer::sum(f64), Reducer::prod(f64)}) {
      expect_finite_differences(
          compute("running", {2, 4},
                  [&](Var i, Var t) { return scan(reducer, {a(i, t)}, t, options)[0]; }),
          {a});
    }
  }
}

TEST(Gradients, OfGathersAndScatters) {
  const Input x({4, 2});
  const Input updates({5, 2});
  const Input to({5}, Values{2, 0, 2, 3, 2}, i64);
  const Var e = reduce_axis("e", 5);
  const Var k = reduce_axis("k", 2);
  const auto scattered = [&](const Reducer& reducer, const Tuple& rest) {
    return compute("scattered", {4, 2}, [&](Var n, Var f) {
      return scatter(reducer, joined({updates(e, f)}, rest), e, {{n, to(e)}},
                     {.initial = joined({x(n, f)}, rest), .where = e != 3})[0];
    });
  };
  for (const Tensor& y : {
           compute("gathered", {5, 2}, [&](Var i, Var f) { return x(to(i), f) * updates(i, f); }),
           compute("projected", {5, 3},
                   [&](Var i, Var j) { return reduce_sum(x(to(i), k) * x(j, k), k); }),
           scattered(Reducer::sum(f64), {}),
           scattered(Reducer::prod(f64), {}),
           scattered(Reducer::max(f64), {}),
           scattered(Reducer::last(f64), {true}),
       }) {
    expect_finite_differences(y, {x, updates, to});
  }
}

TEST(Gradients, OfRowsAndAttention) {
  const Input x({3, 4});
  const Input k({5, 4});
  const Input v({5, 2});
  const Input scale({4}, 1, 2);
  const Input bias({4});
  const Input labels({3}, Values{2, -100, 0}, i64);
  expect_finite_differences(Softmax(x.tensor).y, {x});
  expect_finite_differences(cross_entropy(x.tensor, labels.tensor), {x, labels});
  expect_finite_differences(layer_norm(x.tensor, scale.tensor, bias.tensor), {x, scale, bias});
  expect_finite_differences(attention(x.tensor, k.tensor, v.tensor, causal), {x, k, v});
}

TEST(Gradients, CanBeDifferentiatedAgain) {
  const Input x({3, 4});
  const Input dy({3}, Values{0.5, 0, -2});
  const Input labels({3}, Values{2, 1, -100}, i64);
  const Tensor dx = gradients({cross_entropy(x.tensor, labels.tensor)}, {x.tensor}, {dy.tensor})[0];
  expect_finite_differences(dx, {x, dy, labels});
}

TEST(Gradients, LeaveOutAMaximumOnlyIfItCancels) {
  const Input x({3, 4});
  const Softmax parts(x.tensor);
  const Tensor dx = gradients({parts.y}, {x.tensor}, {placeholder("dy", {3, 4}, f64)})[0];
  EXPECT_EQ(dx.definition()->body[0].to_string(), "y(i, j) * (dy(i, j) - d_total_sum(i))");
  const Tensor logsumexp =
      compute("lse", {3}, [&](Var i) { return parts.peak(i) + log(parts.total(i)); });
  EXPECT_THAT(names_of(reductions_in(logsumexp, {x.tensor})), ElementsAre("peak", "total"));

  expect_finite_differences(compute("kept", {3}, [&](Var i) { return log(parts.total(i)); }), {x});
  expect_finite_differences(
      compute("crossed", {3, 4}, [&](Var i, Var j) { return parts.e(i, j) / parts.total(2 - i); }),
      {x});
}

TEST(Gradients, OfAttentionAreFiveProductsAndARowTerm) {
  for (const DType type : {f32, f16}) {
    const Tensor q = placeholder("q", {8, 4}, type);
    const Tensor k = placeholder("k", {6, 4}, type);
    const Tensor v = placeholder("v", {6, 4}, type);
    const auto stages = reductions_in(attention(q, k, v, causal), {q, k, v});
    // The row term, `d_total_sum`, reads the forward result `o`.
    ASSERT_THAT(names_of(stages),
                testing::UnorderedElementsAre("peak", "total", "o", "d_total_sum", "scores",
                                              "d_p_sum", "d_q", "d_k", "d_v"));
    for (const tensor::Definition& stage : stages) {
      if (stage.shape.size() == 1) continue;
      EXPECT_TRUE(ops::is_product(stage)) << stage.name;
      for (const Expr& read : tensor::reads_of(stage)) EXPECT_EQ(read.type(), type) << stage.name;
    }
  }
}

TEST(Gradients, TakeNoNaNFromABranchThatIsNotTaken) {
  const Input x({3}, Values{-1, 0, 4});
  const Tensor root = compute("root", {3}, [&](Var i) { return sqrt(x(i)); });
  const Var k = reduce_axis("k", 2);
  EXPECT_THAT(gradient_of_sum(
                  compute("y", {3}, [&](Var i) { return select(x(i) > 0, sqrt(x(i)), 0); }), {x}),
              ElementsAre(0, 0, 0.25));
  EXPECT_THAT(
      gradient_of_sum(compute("y", {3}, [&](Var i) { return select(x(i) > 0, root(i), 0); }), {x}),
      ElementsAre(0, 0, 0.25));
  EXPECT_THAT(
      gradient_of_sum(
          compute("y", {3}, [&](Var i) { return reduce_sum(select(i + k > 2, root(i), 0), k); }),
          {x}),
      ElementsAre(0, 0, 0.25));

  // A key that no query sees.
  const Input q({2, 2});
  const Input v({3, 2});
  const auto with_last_key = [&](double value) {
    const Input keys({3, 2}, Values{1, 2, -1, 0.5, value, value});
    const auto sees = [](const Expr&, const Expr& j) { return j < 2; };
    return gradient_of_sum(attention(q.tensor, keys.tensor, v.tensor, sees), {q, keys, v});
  };
  EXPECT_EQ(with_last_key(test::nan), with_last_key(0));
}

TEST(Gradients, OfHalvesAreSummedInF32) {
  const Input x({1}, Values{1}, f16);
  const Tensor y = compute("y", {5000}, [&](Var i) { return select(i >= 0, x(i / 5000), 0); });
  EXPECT_EQ(gradients({y}, {x.tensor}, {ones_like(y)})[0].type(), f16);
  EXPECT_THAT(gradient_of_sum(y, {x}), ElementsAre(5000));  // A sum in f16 would stop at 2,048.
}

TEST(Gradients, AddOverOutputsAndAreZeroWhereNothingDepends) {
  const Input x({2}, Values{1, 2});
  const Input unused({2}, Values{1, 2});
  const Tensor square = compute("square", {2}, [&](Var i) { return x(i) * x(i); });
  const Tensor y = compute("y", {2}, [&](Var i) { return cast(f32, square(i) * 3); });
  const Tensors found =
      gradients({y, square}, {x.tensor, square, unused.tensor}, {ones_like(y), ones_like(square)});
  EXPECT_THAT(evaluated({x, unused}, found),
              ElementsAre(Values{8, 16}, Values{4, 4}, Values{0, 0}));
}

TEST(Gradients, OfLongChainsStaySmall) {
  const Input x({2});
  Tensor y = x.tensor;
  for (int i = 0; i < 300; ++i) {
    y = compute("step", {2}, [&](Var j) {
      return y(j) + 0.01 * select(y(j) < 0.1, tanh(y(1 - j)), y(j) * sin(y(j)));
    });
  }
  expect_finite_differences(y, {x});
  EXPECT_LT(tensor::dependencies(gradients({y}, {x.tensor}, {ones_like(y)})).size(), 1000);
}

TEST(Gradients, RefuseBadArguments) {
  const Tensor x = placeholder("x", {3}, f32);
  const Tensor counts = placeholder("counts", {3}, i32);
  const auto refuses = [](const Tensors& y, const Tensors& of, const Tensors& dy, const char* why) {
    EXPECT_THAT([&] { gradients(y, of, dy); }, ThrowsMessage<InputError>(HasSubstr(why)));
  };
  refuses({x}, {x}, {}, "a cotangent for each output");
  refuses({x}, {x}, {placeholder("dy", {4}, f32)}, "shape [3], but its cotangent dy has [4]");
  refuses({x}, {counts}, {x}, "the input counts is i32");
  refuses({counts}, {x}, {x}, "the output counts is i32");
  refuses({x}, {x}, {counts}, "the cotangent counts is i32");
  refuses({x}, {Tensor()}, {x}, "before it is defined");
}

TEST(Gradients, NameAStageWithNoDerivative) {
  const Tensor x = placeholder("x", {3}, f32);
  const Tensor other = placeholder("other", {3}, f32);
  const Var k = reduce_axis("k", 3);
  const Reducer length({cast(f32, 0)}, [](const Tuple& a, const Tuple& b) {
    return Tuple{sqrt(a[0] * a[0] + b[0] * b[0])};
  });
  for (const Tensor& stage : {
           compute("bits", {3}, [&](Var i) { return bitcast(f32, bitcast(i32, x(i)) + 1); }),
           compute("phase", {3}, [&](Var i) { return make_complex(x(i), 1); }),
           compute("length", {3}, [&](Var) { return reduce(length, {x(k)}, k)[0]; }),
           compute("folded", {3},
                   [&](Var i) {
                     return fold({x(i)}, 2,
                                 [](const Var&, const Tuple& s) { return Tuple{s[0] * s[0]}; })[0];
                   }),
       }) {
    const Tensor y = compute("y", {3}, [&](Var i) { return real(stage(i)) * other(i); });
    const std::string named = stage.type().is_complex() ? "y" : stage.name();
    EXPECT_THAT([&] { gradients({y}, {x}, {other}); },
                ThrowsMessage<InputError>(HasSubstr("the stage " + named + " has no derivative")));
    EXPECT_NO_THROW(gradients({y}, {other}, {other}));
  }
}

class CompiledGradients : public test::OnTarget {
 protected:
  // Checks the kernels against the reference evaluator, and counts them.
  int kernels(const Tensor& y, const Tensors& inputs, const Tensors& indices = {}) const {
    const Tensor dy = placeholder("dy", y.shape(), y.type());
    std::vector<Parameter> parameters;
    for (const Tensors& list : {inputs, indices, Tensors{dy}, gradients({y}, inputs, {dy})}) {
      parameters.insert(parameters.end(), list.begin(), list.end());
    }
    return checked(auto_schedule(parameters, target)).kernels;
  }
};
WARPFOLD_ON_TARGETS(CompiledGradients, true);

TEST_P(CompiledGradients, OfRowsTakeNoMoreKernelsThanTheLibrarys) {
  const Tensor x = placeholder("x", {12, 72}, f32);
  const Tensor scale = placeholder("scale", {72}, f32);
  const Tensor bias = placeholder("bias", {72}, f32);
  const Tensor labels = placeholder("labels", {12}, i64);
  EXPECT_EQ(kernels(Softmax(x).y, {x}), 1);
  EXPECT_EQ(kernels(cross_entropy(x, labels), {x}, {labels}), 1);
  EXPECT_LE(kernels(layer_norm(x, scale, bias), {x, scale, bias}),
            checked(ops::layer_norm_backward(x.shape(), f32, {-1}, 1e-5, target)).kernels);
}

TEST_P(CompiledGradients, OfAConvolutionAGatherAndARecurrence) {
  const Tensor x = placeholder("x", {9, 4}, f32);
  const Tensor w = placeholder("w", {6, 3, 4}, f32);
  const Tensor rows = placeholder("rows", {9}, i64);
  const Tensor gathered =
      compute("gathered", x.shape(), [&](Var i, Var c) { return x(rows(i), c); });
  kernels(convolution(recurrence(x, gathered), w, 2, 1), {x, w}, {rows});
}

}  // namespace
}  // namespace warpfold
