// Variances and norms of data whose mean is far larger than its deviation.
#include <warpfold/ops.h>

#include "tests/schedules/operators/arithmetic/calls.h"

namespace warpfold::test {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::Pointwise;

constexpr double epsilon = 1e-5;
constexpr double tolerance = 5e-4;

// A mean that an f32 holds only to a sixteenth of the deviation, or an f64 to an eighth.
Array far_from_zero(const Sizes& shape, DType type) {
  return array(shape, type, [&](auto i) { return (type == f32 ? 1000003 : 1e15) + noise(i); });
}

// The same data near zero, where f64 is exact enough to be the reference.
Array near_zero(const Array& x) {
  const Values values = x.values();
  return array(x.shape(), f64, [&](auto i) { return values[i] - values[0]; });
}

class LargeMean : public Calling {
 protected:
  // `make` gives an operator that takes x and then `others`, and ignores a shift of x.
  void expect_accurate(const std::function<Operator(DType, const Target&)>& make,
                       const Sizes& shape, const std::vector<Sizes>& others, DType type) const {
    std::vector<Array> inputs{far_from_zero(shape, type)};
    std::vector<Array> exact{near_zero(inputs[0])};
    for (const Sizes& sizes : others) {
      inputs.push_back(array(sizes, type, [](auto i) { return noise(i + 5); }));
      exact.push_back(Array::from_values(sizes, f64, inputs.back().values()));
    }
    const CheckReport reference = check(make(f64, "cpu"), "cpu", {exact.begin(), exact.end()});
    ASSERT_TRUE(reference.ok) << reference.to_string();
    const std::vector<Array> outputs = compiled(make(type, target))(inputs);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      EXPECT_THAT(outputs[i].values(),
                  Pointwise(DoubleNear(tolerance), reference.outputs.at(i).values()));
    }
  }

  void sweep(const Sizes& sizes, int axis, DType type, bool at_run_time = false) const {
    SCOPED_TRACE(testing::PrintToString(sizes) + " along " + std::to_string(axis));
    Shape shape(sizes.begin(), sizes.end());
    if (at_run_time) shape[axis] = Var("n");
    const Sizes factor{sizes[axis]};
    expect_accurate([&](DType t, const Target& on) { return ops::var(shape, t, {axis}, on); },
                    sizes, {}, type);
    expect_accurate(
        [&](DType t, const Target& on) { return ops::layer_norm(shape, t, {axis}, epsilon, on); },
        sizes, {factor, factor}, type);
    expect_accurate(
        [&](DType t, const Target& on) {
          return ops::layer_norm_backward(shape, t, {axis}, epsilon, on);
        },
        sizes, {factor, sizes}, type);
  }
};

TEST_P(LargeMean, AlongContiguousRows) { sweep({3, 1000}, 1, f32); }

TEST_P(LargeMean, AlongStridedRows) { sweep({3000, 4}, 0, f32); }

TEST_P(LargeMean, AlongEveryAxisOfEveryLength) {
  if (target.is_gpu() && !is_full_run()) return sweep({2, 40, 3}, 1, f32);
  sweep({20'000, 2}, 0, f32, /*at_run_time=*/true);
  sweep({2, 300}, 1, f64);
  if (!is_full_run()) return;
  for (const std::int64_t length : {7, 300, 16'000, 300'000}) {
    for (const DType type : {f32, f64}) {
      sweep({length, 2, 2}, 0, type);
      sweep({2, length, 2}, 1, type);
      sweep({1, 2, length}, 2, type);
    }
  }
}

TEST_P(LargeMean, InGroups) {
  expect_accurate(
      [](DType t, const Target& on) { return ops::group_norm({2, 6, 9, 12}, t, 2, epsilon, on); },
      {2, 6, 9, 12}, {{6}, {6}}, f32);
}

TEST_P(LargeMean, TheVarianceOfManyRows) {
  for (const std::int64_t rows : {65'536, 130'000, 1'000'000}) {
    if (target.is_gpu() && !is_full_run() && rows > 65'536) break;
    const Array x = array({rows, 2}, f32, [](auto i) {
      return (i % 2 == 0 ? 1e6 : 1.7e6) + (i / 2 % 2 == 0 ? 1 : -1);
    });
    EXPECT_THAT(compiled(ops::var({rows, 2}, f32, {0}, target))({x})[0].values(),
                Each(DoubleNear(1, 1e-4)))
        << rows;
  }
}

TEST_P(LargeMean, AConstantRowHasNoVarianceAndNormalisesToZero) {
  const Array x = all_of({2, 1000}, 2026.3);
  EXPECT_THAT(compiled(ops::var({2, 1000}, f32, {1}, target))({x})[0].values(), Each(0));
  const Call norm = compiled(ops::layer_norm({2, 1000}, f32, {1}, epsilon, target));
  EXPECT_THAT(norm({x, all_of({1000}, 1), all_of({1000}, 0)})[0].values(), Each(0));
}

WARPFOLD_ON_TARGETS(LargeMean, true);

}  // namespace
}  // namespace warpfold::test
