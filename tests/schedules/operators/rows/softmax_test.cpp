// The operator suite.

#include <cmath>
#include <numeric>
#include <random>

#include "tests/support/on_targets.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::test {
namespace {

using Sizes = std::vector<std::int64_t>;
using testing::Each;

Values reference(Values x, const Sizes& shape, int axis, bool logarithm) {
  const std::int64_t length = shape[axis];
  const std::int64_t stride =
      std::accumulate(shape.begin() + axis + 1, shape.end(), std::int64_t{1}, std::multiplies());
  for (std::int64_t row = 0; row * length < std::ssize(x); ++row) {
    double* const first = &x[row / stride * stride * length + row % stride];
    double peak = -inf;
    for (std::int64_t k = 0; k < length; ++k) peak = std::max(peak, first[k * stride]);
    long double sum = 0;
    for (std::int64_t k = 0; k < length; ++k) sum += std::exp(first[k * stride] - peak);
    for (std::int64_t k = 0; k < length; ++k) {
      double& value = first[k * stride];
      value = static_cast<double>(logarithm ? value - peak - std::log(sum)
                                            : std::exp(value - peak) / sum);
    }
  }
  return x;
}

Array noise(const Sizes& shape, DType type, double spread = 4) {
  std::mt19937 random(shape.back());
  std::normal_distribution<double> normal(0, spread);
  return array(shape, type, [&](auto) { return normal(random); });
}

struct Call {
  int axis = -1;
  bool logarithm = false;
  bool dynamic = false;
  bool assemble = false;
};

class Softmax : public OnTarget {
 protected:
  Operator op(const Sizes& sizes, DType type, Call call) const {
    Shape shape;
    for (const std::int64_t size : sizes) shape.push_back(call.dynamic ? Var("n") : Expr(size));
    return (call.logarithm ? ops::log_softmax : ops::softmax)(shape, type, call.axis, target);
  }

  // Holds the result to the documented bound, plus the rounding of a narrow output.
  CheckReport verified(const Array& x, Call call = {}) const {
    const DType type = x.type();
    SCOPED_TRACE(testing::PrintToString(x.shape()) + " " + type.name() + " axis " +
                 std::to_string(call.axis));
    const CheckReport report =
        checked(op(x.shape(), type, call), {x}, {.assemble = call.assemble, .compare = false});
    const auto rank = static_cast<int>(x.shape().size());
    const Values want = reference(x.values(), x.shape(), (call.axis + rank) % rank, call.logarithm);
    const Values got = report.outputs.at(0).values();
    const double relative =
        type == f64 ? 1e-12 : 2e-5 + (type == f16 ? 0x1p-11 : 0) + (type == bf16 ? 0x1p-8 : 0);
    const double absolute = call.logarithm ? relative : (type == f16 ? 0x1p-25 : 1e-37);
    for (std::size_t i = 0; i < want.size(); ++i) {
      const bool close = std::isfinite(want[i])
                             ? std::abs(got[i] - want[i]) <= absolute + relative * std::abs(want[i])
                             : got[i] == want[i] || (std::isnan(want[i]) && std::isnan(got[i]));
      if (close) continue;
      ADD_FAILURE() << "element " << i << " is " << got[i] << ", not " << want[i];
      break;
    }
    return report;
  }

  Values result(const Sizes& shape, DType type, const Values& x, Call call = {}) const {
    return verified(Array::from_values(shape, type, x), call).outputs.at(0).values();
  }

  static auto within_a_millionth(const Values& expected) {
    std::vector<testing::Matcher<double>> each;
    for (const double value : expected)
      each.push_back(
          testing::NanSensitiveDoubleNear(value, std::isnan(value) ? 0 : std::abs(value) * 1e-6));
    return testing::ElementsAreArray(each);
  }
};

class GpuSoftmax : public Softmax {};

TEST_P(Softmax, RowsOfAnyLength) {
  Sizes lengths{1, 2, 7, 33, 64, 1000, 1025, 5000, 32768, 200003};
  if (is_full_run())
    lengths.insert(lengths.end(), {3, 8, 10, 31, 32, 63, 65, 127, 128, 257, 1023, 1024, 2048, 4097,
                                   16384, 32769, 65536, 300000});
  for (const std::int64_t n : lengths) verified(noise({n > 2000 ? 2 : 37, n}, f32));
}

TEST_P(Softmax, EveryTypeWithAndWithoutTheLogarithm) {
  for (const DType type : {f16, bf16, f32, f64}) {
    for (const std::int64_t n : is_full_run() ? Sizes{1, 9, 200, 1030, 40000} : Sizes{200}) {
      for (const bool logarithm : {false, true})
        verified(noise({3, n}, type), {.logarithm = logarithm});
    }
  }
}

TEST_P(Softmax, AnyRankAndAxis) {
  verified(noise({50}, f32));
  for (int axis = 0; axis < 4; ++axis) verified(noise({3, 5, 37, 6}, f32), {.axis = axis});
  verified(noise({4, 9, 1}, f16), {.axis = 1});
  verified(noise({300, 40}, f32), {.axis = 0});
  verified(noise({2, 9000, 3}, f32), {.axis = -2, .logarithm = true});
}

TEST_P(Softmax, OneKernelServesEverySize) {
  for (const int axis : {1, 0}) {
    const Kernel kernel =
        compile(op({1, 1}, f32, {.axis = axis, .dynamic = true}), target, where_it_can_run);
    for (const Sizes& shape :
         std::vector<Sizes>{{5, 12}, {0, 4}, {3, 0}, {6, 11}, {2, 40000}, {600, 4}}) {
      const Array x = noise(shape, f32);
      const Array y(shape, f32, device);
      kernel(x.to(device), y);
      EXPECT_THAT(y.to({}).values(),
                  testing::Pointwise(
                      testing::DoubleNear(1e-6),
                      shape[axis] == 0 ? Values{} : reference(x.values(), shape, axis, false)));
    }
  }
}

TEST_P(Softmax, AnyViewOfTheInput) {
  const Array buffer = noise({1000}, f32);
  float* const data = buffer.data<float>();
  verified(Array::view(data + 1, {6, 40}, f32));
  verified(Array::view(data + 39, {6, 40}, f32, {}, {50, -1}));
}

TEST_P(Softmax, NonFiniteRowsGiveNanAndLeaveTheOthersAlone) {
  EXPECT_THAT(result({4, 3}, f32, {-inf, -inf, -inf, 0, inf, 1, 0, nan, 1, 0, 0, 0}),
              within_a_millionth(tabulate(12, [](auto i) { return i < 9 ? nan : 1.0 / 3; })));
  // All -inf; one finite entry; one +inf; one NaN.
  for (const std::int64_t n : {1500, 40000}) {
    const Array x = array({4, n}, f32, [&](auto i) {
      const Values odd_one{-inf, -5e30, inf, nan};
      return i % n == n - 70 ? odd_one[i / n] : (i < 2 * n ? -inf : 1);
    });
    for (const bool logarithm : {false, true}) verified(x, {.logarithm = logarithm});
  }
}

TEST_P(Softmax, LargeAndTinyValuesSurvive) {
  EXPECT_THAT(result({2}, f16, {60000, 60000}), Each(0.5));
  EXPECT_THAT(result({1, 131072}, f16, Values(131072, 0)), Each(0x1p-17));
  EXPECT_THAT(result({1024}, bf16, Values(1024, 0)), Each(0x1p-10));
  EXPECT_THAT(result({2}, f32, {-1e7, -1e7}, {.logarithm = true}),
              within_a_millionth({-0.6931472, -0.6931472}));
  EXPECT_THAT(result({200003}, f32, Values(200003, 0)),
              Each(testing::DoubleNear(4.999925e-6, 5e-12)));
  verified(noise({8, 500}, f32, 40));
}

TEST_P(Softmax, LongSumsDoNotDrift) {
  // After the first entry, each is just too small to change an f32 sum; or each is a new peak.
  const std::int64_t n = 200000;
  verified(array({2, n}, f32, [&](auto i) {
    return i < n ? (i == 0 ? 0 : -16.7) : static_cast<double>(i) * 1e-5;
  }));
  verified(array({8000, 2}, f32, [](auto i) { return i < 2 ? 0 : -16.7; }), {.axis = 0});
}

TEST_P(Softmax, ANegativeAxisCountsFromTheEnd) {
  for (const int axis : {0, -2}) {
    EXPECT_THAT(result({2, 3}, f32, {0, 0, 0, 0, std::log(3), std::log(7)}, {.axis = axis}),
                within_a_millionth({0.5, 0.25, 0.125, 0.5, 0.75, 0.875}));
  }
}

TEST_P(Softmax, AnEmptyTensorLaunchesNothing) {
  for (const Sizes& shape : {Sizes{3, 0}, {0, 4}})
    EXPECT_EQ(checked(op(shape, f32, {}), {Array(shape, f32)}).kernels, 0);
}

TEST_P(Softmax, ABadAxisOrTypeIsRefused) {
  EXPECT_THAT([&] { ops::softmax({2, 3}, f32, 2, target); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("no axis 2")));
  EXPECT_THAT([&] { ops::softmax({2, 3}, i32, 0, target); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("not i32")));
}

TEST_P(GpuSoftmax, TheEmulatorSeesEachByteMovedOnceInWideAccessesWithoutSpills) {
  Sizes lengths{8, 1024, 16384};
  if (is_full_run())
    lengths.insert(lengths.end(),
                   {16, 24, 32, 64, 128, 256, 512, 1000, 1032, 2048, 4096, 8192, 10000});
  for (const DType type : {f32, f16}) {
    for (const std::int64_t n : lengths) {
      SCOPED_TRACE(type.name() + " " + std::to_string(n));
      const Array x = noise({5, n}, type);
      const CheckReport report =
          checked(op(x.shape(), type, {}), {x}, {.emulate = true, .compare = false});
      const Counters counters = report.counters.value();
      EXPECT_EQ(report.kernels, 1);
      EXPECT_EQ(counters.global_read_bytes, x.size() * type.bytes());
      EXPECT_EQ(counters.global_written_bytes, x.size() * type.bytes());
      EXPECT_EQ(counters.narrowest_access, 16);
      EXPECT_LE(counters.barriers, n <= std::min(1024, 64 * warp) ? 0 : 2);
      // SPIR-V has no assembler until a chip is named.
      if (target.device_kind() != Device::Kind::opencl) EXPECT_EQ(report.spill_bytes, 0);
    }
  }
}

TEST_P(GpuSoftmax, ALoneRowIsReadOnce) {
  for (const std::int64_t n : {8, 1000}) {
    const Array x = noise({1, n}, f32);
    const CheckReport report = checked(op(x.shape(), f32, {}), {x}, {.emulate = true});
    EXPECT_EQ(report.counters.value().global_read_bytes, n * f32.bytes()) << n;
  }
}

TEST_P(GpuSoftmax, OneLongRowIsSharedAmongManyBlocks) {
  const std::string text = emit(ops::softmax({1, 1 << 24}, f32, -1, target), target, Format::ir);
  const auto grid = [](int threads, int each) {
    return " grid(1, " + std::to_string((1 << 24) / (threads * each)) + ")";
  };
  EXPECT_THAT(text,
              testing::HasSubstr("kernel stats_partial" + grid(target.max_threads() / 2, 16)));
  EXPECT_THAT(text, testing::HasSubstr("kernel softmax" + grid(4 * warp, 32)));
}

WARPFOLD_ON_TARGETS(Softmax, true);
WARPFOLD_ON_TARGETS(GpuSoftmax, false);

}  // namespace
}  // namespace warpfold::test
