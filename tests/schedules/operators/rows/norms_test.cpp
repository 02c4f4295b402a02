// Normalisations, cross entropy and their backward passes, against plain loops in f64.
#include <warpfold/ops/gradients.h>
#include <warpfold/ops/norms.h>

#include <cmath>
#include <numeric>

#include "tests/support/on_targets.h"
#include "tests/support/stray_index.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Sizes = std::vector<std::int64_t>;

constexpr double epsilon = 0.25;

// Rows run along `count` adjacent axes from `first` on.
struct Problem {
  Sizes sizes;
  int first;
  int count = 1;
  DType type = f32;
  bool run_time = false;

  Shape shape() const {
    Shape result(sizes.begin(), sizes.end());
    for (std::size_t d = 0; run_time && d < sizes.size(); ++d) {
      result[d] = Var("n" + std::to_string(d));
    }
    return result;
  }
  ops::Axes axes() const {
    ops::Axes result(count);
    std::iota(result.begin(), result.end(), first);
    return result;
  }
  Sizes factor_sizes() const { return {sizes.begin() + first, sizes.begin() + first + count}; }
  Sizes row_sizes() const {
    Sizes result = sizes;
    result.erase(result.begin() + first, result.begin() + first + count);
    return result;
  }
  static std::int64_t product(const Sizes& list) {
    return std::accumulate(list.begin(), list.end(), std::int64_t{1}, std::multiplies());
  }
  std::int64_t length() const { return product(factor_sizes()); }
  std::int64_t rows() const { return product(row_sizes()); }

  Array noise(const Sizes& of, int seed) const {
    return array(of, type,
                 [&](auto i) { return 3 * std::sin(seed + 0.37 * seed * (i * i % 1009)); });
  }
  Array noise(int seed) const { return noise(sizes, seed); }
  Array factor(int seed) const { return noise(factor_sizes(), seed); }
  Array labels() const {
    return array(row_sizes(), i64, [&](auto i) { return (i * 7 + length() - 1) % length(); });
  }

  std::int64_t position(std::int64_t row, std::int64_t k) const {
    const std::int64_t inner = product({sizes.begin() + first + count, sizes.end()});
    return (row / inner * length() + k) * inner + row % inner;
  }
  std::vector<Values> split(const Array& tensor) const {
    const Values flat = tensor.values();
    std::vector<Values> result;
    for (std::int64_t row = 0; row < rows(); ++row) {
      result.push_back(tabulate(length(), [&](auto k) { return flat[position(row, k)]; }));
    }
    return result;
  }
  // From `row_of(row)` for each row.
  template <class Row>
  Values join(const Row& row_of) const {
    Values flat(rows() * length());
    for (std::int64_t row = 0; row < rows(); ++row) {
      const Values values = row_of(row);
      for (std::int64_t k = 0; k < length(); ++k) flat[position(row, k)] = values[k];
    }
    return flat;
  }

  void expect_near(const Array& actual, const Values& wanted) const {
    const double relative = type == bf16 ? 8e-3 : type == f16 ? 1e-3 : type == f32 ? 2e-5 : 1e-12;
    double largest = 0;
    for (const double value : wanted) largest = std::max(largest, std::abs(value));
    EXPECT_THAT(actual.values(),
                testing::Pointwise(testing::DoubleNear(relative * largest), wanted));
  }
};

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}
double sum(const Values& a) { return std::accumulate(a.begin(), a.end(), 0.0); }

Values normalised(Values row, bool centred) {
  const auto n = static_cast<double>(row.size());
  const double mean = centred ? sum(row) / n : 0;
  for (double& value : row) value -= mean;
  const double deviation = std::sqrt(dot(row, row) / n + epsilon);
  for (double& value : row) value /= deviation;
  return row;
}

Values probabilities(Values row) {
  for (double& value : row) value = std::exp(value);
  const double total = sum(row);
  for (double& value : row) value /= total;
  return row;
}

class Norms : public OnTarget {
 protected:
  // A default run gives each operator a few of these, in turn.
  static std::vector<Problem> problems(int turn) {
    std::vector<Problem> all{
        {{45, 37}, 1},
        {{2, 3, 1032}, 2, 1, bf16},
        {{3, 5, 6}, 1, 2, f64},
        {{7, 20}, 1, 1, f32, true},
        {{2, 33, 12}, 1, 1, f16},
        {{2, 8200}, 1},
        {{70}, 0},
        {{300, 3}, 1},
        {{2, 3, 4, 67}, 2, 2, f32, true},
        {{37, 8}, 0, 1, f32, true},
        {{3, 2, 600}, 2, 1, f16, true},
        {{2, 40000}, 1, 1, f16},
    };
    if (is_full_run()) return all;
    return {all[0], all[1 + turn % (all.size() - 2)]};
  }
  static std::vector<Problem> one_axis(int turn) {
    std::vector<Problem> chosen = problems(turn);
    for (Problem& p : chosen) p.count = 1;
    return chosen;
  }

  void test_forward(const Problem& p, bool centred) const {
    std::vector<Array> inputs{p.noise(1), p.factor(2)};
    if (centred) inputs.push_back(p.factor(3));
    const auto make = centred ? ops::layer_norm : ops::rms_norm;
    const auto report = checked(make(p.shape(), p.type, p.axes(), epsilon, target), inputs);
    const std::vector<Values> x = p.split(inputs[0]);
    const Values scale = inputs[1].values();
    const Values bias = centred ? inputs[2].values() : Values(scale.size());
    p.expect_near(report.outputs.at(0), p.join([&](auto row) {
      const Values n = normalised(x[row], centred);
      return tabulate(p.length(), [&](auto k) { return n[k] * scale[k] + bias[k]; });
    }));
  }

  void test_backward(const Problem& p, bool centred) const {
    const std::vector<Array> inputs{p.noise(1), p.factor(2), p.noise(3)};
    const auto make = centred ? ops::layer_norm_backward : ops::rms_norm_backward;
    const auto report = checked(make(p.shape(), p.type, p.axes(), epsilon, target), inputs);
    const std::vector<Values> x = p.split(inputs[0]);
    const std::vector<Values> dy = p.split(inputs[2]);
    const Values scale = inputs[1].values();
    const auto n = static_cast<double>(p.length());
    Values dscale(p.length());
    Values dbias(p.length());
    p.expect_near(report.outputs.at(0), p.join([&](auto row) {
      const Values y = normalised(x[row], centred);
      const Values g = tabulate(p.length(), [&](auto k) { return dy[row][k] * scale[k]; });
      const double mean = centred ? sum(x[row]) / n : 0;
      const double gain = 1 / std::sqrt(dot(x[row], x[row]) / n - mean * mean + epsilon);
      const double shift = centred ? sum(g) / n : 0;
      const double slope = dot(g, y) / n;
      return tabulate(p.length(), [&](auto k) {
        dscale[k] += dy[row][k] * y[k];
        dbias[k] += dy[row][k];
        return gain * (g[k] - shift - y[k] * slope);
      });
    }));
    p.expect_near(report.outputs.at(1), dscale);
    if (centred) p.expect_near(report.outputs.at(2), dbias);
  }
};
WARPFOLD_ON_TARGETS(Norms, true);

TEST_P(Norms, LayerNorm) {
  for (const Problem& p : problems(0)) test_forward(p, true);
}

TEST_P(Norms, RmsNorm) {
  for (const Problem& p : problems(1)) test_forward(p, false);
}

TEST_P(Norms, LayerNormBackward) {
  for (const Problem& p : problems(2)) test_backward(p, true);
}

TEST_P(Norms, RmsNormBackward) {
  for (const Problem& p : problems(3)) test_backward(p, false);
}

TEST_P(Norms, AddRmsNormUpdatesBothBuffers) {
  for (const Problem& p : problems(4)) {
    const std::vector<Array> inputs{p.noise(1), p.noise(2), p.factor(3)};
    const auto report =
        checked(ops::add_rms_norm(p.shape(), p.type, p.axes(), epsilon, target), inputs);
    const Values x = inputs[0].values();
    const Values residual = inputs[1].values();
    const Values scale = inputs[2].values();
    const Array total = array(p.sizes, p.type, [&](auto i) { return x[i] + residual[i]; });
    const std::vector<Values> rows = p.split(total);
    EXPECT_EQ(report.outputs.at(1).values(), total.values());
    p.expect_near(report.outputs.at(0), p.join([&](auto row) {
      const Values n = normalised(rows[row], false);
      return tabulate(p.length(), [&](auto k) { return n[k] * scale[k]; });
    }));
  }
}

TEST_P(Norms, L2Normalize) {
  for (const Problem& p : problems(5)) {
    const auto report =
        checked(ops::l2_normalize(p.shape(), p.type, p.axes(), epsilon, target), {p.noise(1)});
    const std::vector<Values> x = p.split(p.noise(1));
    p.expect_near(report.outputs.at(0), p.join([&](auto row) {
      const double norm = std::max(std::sqrt(dot(x[row], x[row])), epsilon);
      return tabulate(p.length(), [&](auto k) { return x[row][k] / norm; });
    }));
  }
}

TEST_P(Norms, GroupNorm) {
  std::vector<Problem> all{
      {{2, 6, 5, 7}, 0}, {{3, 12}, 0, 1, bf16}, {{2, 9, 3, 4}, 0, 1, f32, true}};
  if (is_full_run()) {
    all.insert(all.end(), {{{2, 6, 1000}, 0},
                           {{3, 12, 64}, 0, 1, f32, true},
                           {{2, 15, 301}, 0, 1, f16, true},
                           {{3, 12}, 0, 1, f32, true}});
  }
  for (const Problem& p : all) {
    const std::int64_t channels = p.sizes[1];
    const std::vector<Array> inputs{p.noise(1), p.noise({channels}, 2), p.noise({channels}, 3)};
    const auto report = checked(ops::group_norm(p.shape(), p.type, 3, epsilon, target), inputs);
    EXPECT_EQ(report.kernels, 1);
    const Problem groups{{p.sizes[0] * 3, inputs[0].size() / p.sizes[0] / 3}, 1};
    const std::vector<Values> x = groups.split(inputs[0]);
    const Values scale = inputs[1].values();
    const Values bias = inputs[2].values();
    p.expect_near(report.outputs.at(0), groups.join([&](auto row) {
      const Values n = normalised(x[row], true);
      return tabulate(groups.length(), [&](auto k) {
        const std::int64_t c = (row % 3 * groups.length() + k) * channels / (3 * groups.length());
        return n[k] * scale[c] + bias[c];
      });
    }));
  }
}

TEST_P(Norms, GroupNormTakesRunTimeChannelsAlone) {
  for (const Shape& shape : {Shape{2, Var("c")}, Shape{2, Var("c"), 12}, Shape{2, Var("c"), 7}}) {
    const Operator op = ops::group_norm(shape, f32, 3, epsilon, target);
    for (const double channels : {0, 3, 48, 51, 1536}) {
      checked(op, {}, {.sizes = {{"c", channels}}, .assemble = false});
      if (!is_full_run() && channels > 3) break;
    }
    if (!is_full_run()) break;
  }
}

TEST_P(Norms, SoftmaxBackward) {
  for (const Problem& p : one_axis(6)) {
    const std::vector<Array> inputs{p.noise(1), p.noise(2)};
    const std::vector<Values> y = p.split(inputs[0]);
    const std::vector<Values> dy = p.split(inputs[1]);
    const bool logs = p.sizes.size() != 2 || p.sizes[0] != 45;
    const auto make = logs ? ops::log_softmax_backward : ops::softmax_backward;
    const auto report = checked(make(p.shape(), p.type, p.first, target), inputs);
    p.expect_near(report.outputs.at(0), p.join([&](auto row) {
      const double total = logs ? sum(dy[row]) : dot(y[row], dy[row]);
      return tabulate(p.length(), [&](auto k) {
        return logs ? dy[row][k] - std::exp(y[row][k]) * total : y[row][k] * (dy[row][k] - total);
      });
    }));
  }
}

TEST_P(Norms, CrossEntropy) {
  for (const Problem& p : one_axis(8)) {
    const auto report = checked(ops::cross_entropy(p.shape(), p.type, p.first, {}, target),
                                {p.noise(1), p.labels()});
    const std::vector<Values> x = p.split(p.noise(1));
    const Values labels = p.labels().values();
    p.expect_near(report.outputs.at(0), tabulate(p.rows(), [&](auto row) {
                    return -std::log(probabilities(x[row])[static_cast<int>(labels[row])]);
                  }));
  }
}

TEST_P(Norms, CrossEntropyBackward) {
  for (const Problem& p : one_axis(9)) {
    const std::vector<Array> inputs{p.noise(1), p.labels(), p.noise(p.row_sizes(), 2)};
    const auto report =
        checked(ops::cross_entropy_backward(p.shape(), p.type, p.first, {}, target), inputs);
    const std::vector<Values> x = p.split(inputs[0]);
    const Values labels = inputs[1].values();
    const Values dloss = inputs[2].values();
    p.expect_near(report.outputs.at(0), p.join([&](auto row) {
      const Values chance = probabilities(x[row]);
      return tabulate(p.length(),
                      [&](auto k) { return (chance[k] - (k == labels[row])) * dloss[row]; });
    }));
  }
}

TEST_P(Norms, AnIgnoredLabelGivesZeroAndAnyOtherOutOfRangeIsAnError) {
  const Array logits = Array::from_values({2, 2}, f32, {nan, 1, -inf, 5});
  const Array ones = Array::from_values({2}, f32, {1, 1});
  const Operator forward = ops::cross_entropy({2, 2}, f32, 1, -100, target);
  const Operator backward = ops::cross_entropy_backward({2, 2}, f32, 1, -100, target);
  const auto result = [&](const Operator& op, const std::vector<Array>& inputs) {
    return checked(op, inputs, {.assemble = false, .compare = false}).outputs.at(0).values();
  };
  const Array labels = Array::from_values({2}, i64, {-100, 0});
  EXPECT_THAT(result(forward, {logits, labels}), ElementsAre(0, inf));
  EXPECT_THAT(result(backward, {logits, labels, ones}), ElementsAre(0, 0, -1, 1));
  for (const double label : {-1.0, 2.0, 0x1p31, 0x1p32}) {
    const Array bad = Array::from_values({2}, i64, {0, label});
    EXPECT_TRUE(strays(forward, target, {logits, bad}));
    EXPECT_TRUE(strays(backward, target, {logits, bad, ones}));
  }
}

TEST_P(Norms, TheVarianceIsCentred) {
  const Array x = array({1, 4}, f32, [](auto i) { return 1e6 + (i % 2 == 0 ? -1 : 1); });
  const Array ones = array({4}, f32, [](auto) { return 1; });
  EXPECT_THAT(
      checked(ops::layer_norm({1, 4}, f32, {1}, 0, target), {x, ones, ones}).outputs.at(0).values(),
      ElementsAre(0, 2, 0, 2));
}

TEST_P(Norms, NoRowsGiveZeroGradientsForTheFactors) {
  const Array none({0, 3}, f32);
  const auto report = checked(ops::layer_norm_backward({0, 3}, f32, {1}, epsilon, target),
                              {none, Array::from_values({3}, f32, {1, 2, 3}), none});
  EXPECT_THAT(report.outputs.at(1).values(), ElementsAre(0, 0, 0));
  EXPECT_THAT(report.outputs.at(2).values(), ElementsAre(0, 0, 0));
}

TEST_P(Norms, AxesNeedNotBeAdjacent) {
  const Array x = Array::from_values({2, 2, 2}, f32, {1, 1, 3, 0, 1, 1, 0, 4});
  EXPECT_THAT(
      checked(ops::l2_normalize({2, 2, 2}, f32, {0, -1}, 0, target), {x}).outputs.at(0).values(),
      testing::Pointwise(testing::DoubleNear(1e-6), Values{.5, .5, .6, 0, .5, .5, 0, .8}));
}

TEST(NormArguments, BadOnesAreNamed) {
  const auto says = [](const char* text) { return ThrowsMessage<InputError>(HasSubstr(text)); };
  EXPECT_THAT([] { ops::layer_norm({4}, i32, {0}, 0, "cpu"); }, says("f32 or f64, not i32"));
  EXPECT_THAT([] { ops::rms_norm({4}, f32, {1}, 0, "cpu"); }, says("rms_norm has no axis 1"));
  EXPECT_THAT([] { ops::rms_norm({4}, f32, {0, -1}, 0, "cpu"); }, says("the axis -1 twice"));
  EXPECT_THAT([] { ops::group_norm({4}, f32, 1, 0, "cpu"); }, says("2 axes or more"));
  EXPECT_THAT([] { ops::group_norm({2, 6}, f32, 4, 0, "cpu"); }, says("6 channels into 4"));
}

TEST(NormsOnCpu, ALargeResultIsWrittenPastTheCache) {
  const Problem p{{Target("cpu").cache_bytes() / 64 + 3, 256}, 1, 1, f32, true};
  const Kernel kernel = compile(ops::l2_normalize(p.shape(), f32, {1}, 0, "cpu"), "cpu");
  const Array x(p.sizes, f32);
  const Array y(p.sizes, f32);
  std::fill_n(x.data<float>(), x.size(), 3.0F);
  kernel(x, y);
  EXPECT_EQ(std::count(y.data<float>(), y.data<float>() + y.size(), 0.0625F), y.size());
  const Operator fixed = ops::l2_normalize({p.sizes[0], 256}, f32, {1}, 0, "cpu");
  EXPECT_THAT(emit(fixed, "cpu", Format::ir), HasSubstr("streaming"));
}

TEST(NormsOnCpu, LargeBuffersAreUpdatedInPlaceThroughTheCache) {
  const Sizes sizes{Target("cpu").cache_bytes() / 64 + 3, 256};
  const Operator op = ops::add_rms_norm({sizes[0], 256}, f32, {1}, 0, "cpu");
  EXPECT_THAT(emit(op, "cpu", Format::ir), ::testing::Not(HasSubstr("streaming")));
  const Array x(sizes, f32);
  const Array residual(sizes, f32);
  std::fill_n(x.data<float>(), x.size(), 3.0F);
  std::fill_n(residual.data<float>(), x.size(), 5.0F);
  compile(op, "cpu")(x, residual, Array::from_values({256}, f32, Values(256, 2)), x, residual);
  EXPECT_EQ(std::count(x.data<float>(), x.data<float>() + x.size(), 2.0F), x.size());
  EXPECT_EQ(std::count(residual.data<float>(), residual.data<float>() + x.size(), 8.0F), x.size());
}

TEST(NormsOnCpu, GradientsHaveTheSameBitsOnAnyNumberOfThreads) {
  const Problem p{{700, 70}, 1};
  const Kernel kernel =
      compile(ops::layer_norm_backward(p.shape(), f32, {1}, epsilon, "cpu"), "cpu");
  const auto dscale = [&](int threads) {
    const std::vector<Array> arrays{p.noise(1), p.factor(2), p.noise(3),
                                    p.noise(4), p.factor(5), p.factor(6)};
    kernel.run(std::vector<Argument>(arrays.begin(), arrays.end()), {.threads = threads});
    return arrays[4].values();
  };
  EXPECT_EQ(dscale(1), dscale(3));
}

}  // namespace
}  // namespace warpfold::test
