// Each kernel of kernels.cu gives the right result with no report, and its planted fault is traced
// to its line. Where there is a CUDA device, that must give the same results.
#include <cmath>
#include <numeric>

#include "tests/codegen/emulator/foreign/binaries.h"
#include "tests/codegen/emulator/foreign/device.h"
#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;
using Kind = Fault::Kind;

double scattered(std::int64_t i) { return static_cast<double>(i * 7919 % 201 - 100); }
double fraction(std::int64_t i) { return scattered(i) / 32; }
Array zeros(std::int64_t count, DType type) {
  return array({count}, type, [](std::int64_t) { return 0; });
}
double sum_of(const Values& values, std::int64_t from, std::int64_t count) {
  return std::accumulate(values.begin() + from, values.begin() + from + count, 0.0);
}
auto near(const Values& expected, double tolerance) {
  return testing::Pointwise(testing::DoubleNear(tolerance), expected);
}

std::vector<std::string> chips() {
  std::vector<std::string> names{"sm_80",          "sm_90",          "gfx90a_wave64",
                                 "gfx942_wave64",  "gfx950_wave64",  "gfx1100_wave32",
                                 "gfx1100_wave64", "gfx1201_wave32", "gfx1201_wave64"};
  if (has_cuda_device()) names.emplace_back("cuda_device");
  return names;
}

class Foreign : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (code("right").empty()) GTEST_SKIP() << "the build has no compiler for " << GetParam();
  }

  void run(const Launch& launch) const {
    if (on_device) return run_on_cuda_device(code("right"), launch);
    const CheckReport report = check(code("right"), launch);
    EXPECT_TRUE(report.ok) << report.to_string();
  }

  /// With the fault planted, on copies of the arrays: a report must name the line of `blamed`.
  void expect_planted(Launch launch, Kind kind, std::string_view blamed) const {
    if (on_device) return;
    for (KernelArgument& argument : launch.arguments) {
      if (argument.array) argument.array = argument.array->to({});
    }
    const CheckReport report = check(code("planted"), launch);
    const auto names_line = testing::ContainsRegex(source_line(blamed) + "([^0-9]|$)");
    EXPECT_FALSE(report.ok);
    EXPECT_TRUE(std::ranges::any_of(report.faults,
                                    [&](const Fault& fault) {
                                      return fault.kind == kind &&
                                             testing::Value(fault.message, names_line);
                                    }))
        << Fault{kind}.name() << " at " << source_line(blamed) << " is not in "
        << report.to_string();
  }

  const bool on_device = GetParam() == "cuda_device";
  const bool nvidia = !GetParam().starts_with("gfx");

 private:
  std::string_view code(const std::string& form) const {
    return embedded_file(form + "_" + (on_device ? "sm_80" : GetParam()));
  }
  static CheckReport check(std::string_view code, const Launch& launch) {
    return check_kernel(code, launch.grid, launch.block, launch.arguments,
                        {.shared_bytes = launch.shared_bytes, .name = launch.name});
  }
};

/// For kernels that use what HIP lacks.
class ForeignCuda : public Foreign {};

TEST_P(Foreign, SoftmaxNeedsItsBarrier) {
  const Array x = array({3, 1000}, f32, fraction);
  const Array y = zeros(3000, f32);
  const Launch launch{"softmax", {3}, {256}, {x, y, 1000}};
  expect_planted(launch, Kind::race, "partial[threadIdx.x / warpSize] = value");
  run(launch);
  const Values powers = tabulate(3000, [](auto i) { return std::exp(fraction(i)); });
  const Values totals = tabulate(3, [&](auto row) { return sum_of(powers, row * 1000, 1000); });
  EXPECT_THAT(y.values(),
              near(tabulate(3000, [&](auto i) { return powers[i] / totals[i / 1000]; }), 1e-8));
}

TEST_P(Foreign, LayerNormTakesVectorsAndANullBias) {
  const Array x = array({2, 600}, f32, fraction);
  const Array bias = array({600}, f32, scattered);
  const Array y = zeros(1200, f32);
  const Values values = x.values();
  const auto normal = [&](std::int64_t i) {
    const std::int64_t start = i - i % 600;
    const double mean = sum_of(values, start, 600) / 600;
    double squares = 0;
    for (int j = 0; j < 600; ++j)
      squares += (values[start + j] - mean) * (values[start + j] - mean);
    return (values[i] - mean) / std::sqrt(squares / 600 + 0.25);
  };
  const Values plain = tabulate(1200, normal);
  const Launch launch{"layer_norm", {2}, {192}, {x, nullptr, y, 150, 0.25F}};
  expect_planted(launch, Kind::race, "partial[threadIdx.x / warpSize] = value");
  run(launch);
  EXPECT_THAT(y.values(), near(plain, 1e-5));
  run({"layer_norm", {2}, {192}, {x, bias, y, 150, 0.25F}});
  EXPECT_THAT(y.values(),
              near(tabulate(1200, [&](auto i) { return plain[i] + scattered(i % 600); }), 2e-5));
}

TEST_P(Foreign, ScanNeedsItsBarrier) {
  const Array x = array({640}, i32, scattered);
  const Array y = zeros(640, i32);
  const Launch launch{"scan", {2}, {320}, {x, y}};
  expect_planted(launch, Kind::race, "totals[warp] = value");
  run(launch);
  const Values values = x.values();
  EXPECT_EQ(y.values(),
            tabulate(640, [&](auto i) { return sum_of(values, i - i % 320, i % 320 + 1); }));
}

TEST_P(Foreign, HistogramsAtomicsRaceOnlyWithPlainStores) {
  const Array x = array({3001}, u8, [](auto i) { return i * i % 251; });
  const Array counts = zeros(64, u32);
  const Launch launch{"histogram", {3}, {128}, {x, counts, std::int64_t{3001}}};
  expect_planted(launch, Kind::race, "atomicAdd(&bins[");
  run(launch);
  Values expected(64);
  for (const double value : x.values()) ++expected[static_cast<int>(value) / 4];
  EXPECT_EQ(counts.values(), expected);
}

TEST_P(Foreign, TransposeNeedsItsBarrier) {
  const Array x = array({45, 70}, f32, [](auto i) { return i; });
  const Array y = zeros(45 * 70, f32);
  const Launch launch{"transpose", {3, 2}, {32, 8}, {x, y, 45, 70}};
  expect_planted(launch, Kind::race, "= tile[threadIdx.x][j]");
  run(launch);
  EXPECT_EQ(y.values(), x.permute({1, 0}).values());
}

TEST_P(Foreign, ProductNeedsABarrierBeforeItReusesItsTiles) {
  const Array c = zeros(20 * 30, f32);
  const Launch launch{
      "product",
      {2, 2},
      {16, 16},
      {array({20, 40}, f32, scattered), array({40, 30}, f32, fraction), c, 20, 30, 40}};
  expect_planted(launch, Kind::race, "sum += left[ty][i]");
  run(launch);
  EXPECT_EQ(c.values(), tabulate(600, [](auto i) {
              double sum = 0;
              for (int k = 0; k < 40; ++k) {
                sum += scattered(i / 30 * 40 + k) * fraction(k * 30 + i % 30);
              }
              return sum;
            }));
}

TEST_P(Foreign, LanesThatAreNotInLockstepNeedSyncwarp) {
  const Array x = array({96}, i32, scattered);
  const Array y = zeros(3, i32);
  const Launch launch{"warp_sum", {3}, {32}, {x, y}};
  if (nvidia) expect_planted(launch, Kind::race, "sums[threadIdx.x + half]");
  run(launch);
  EXPECT_EQ(y.values(), tabulate(3, [&](auto i) { return sum_of(x.values(), i * 32, 32); }));
}

TEST_P(Foreign, TheLastBlockNeedsTheOthersFences) {
  const Array x = array({5 * 128}, i32, scattered);
  const Array total = zeros(1, i32);
  const Launch launch{"last_block_sum", {5}, {128}, {x, zeros(5, i32), zeros(1, u32), total}};
  expect_planted(launch, Kind::race, "sums[blockIdx.x] = sum");
  run(launch);
  EXPECT_THAT(total.values(), ElementsAre(sum_of(x.values(), 0, 640)));
}

TEST_P(Foreign, BlocksPassValuesThroughVolatileMemory) {
  const Array sums = zeros(6, i32);
  run({"chained_sums",
       {6},
       {64},
       {array({6}, i32, [](auto i) { return i; }), zeros(1, i32), sums}});
  EXPECT_THAT(sums.values(), ElementsAre(1, 2, 4, 7, 11, 16));
}

TEST_P(Foreign, ALockOrdersWarpsAndBlocks) {
  const Array total = zeros(1, i32);
  const Launch launch{"locked_sum", {3}, {256}, {zeros(1, i32), total}};
  expect_planted(launch, Kind::race, "*total +=");
  run(launch);
  EXPECT_THAT(total.values(), ElementsAre(64 * 66));
}

TEST_P(Foreign, DynamicSharedMemoryHasTheLaunchsSize) {
  const Array x = array({400}, i16, scattered);
  Launch launch{"reverse", {2}, {200}, {x}, 400};
  expect_planted(launch, Kind::race, "staged[threadIdx.x] =");
  run(launch);
  EXPECT_EQ(x.values(),
            tabulate(400, [](auto i) { return scattered(i / 200 * 200 + 199 - i % 200); }));
  launch.shared_bytes = 398;
  expect_planted(launch, Kind::out_of_range, "staged[threadIdx.x] =");
}

TEST_P(Foreign, ThreadsMayReturnBeforeABarrier) {
  const Array y = zeros(333, f32);
  const Launch launch{"differences", {2}, {256}, {array({333}, f32, scattered), y, 333}};
  expect_planted(launch, Kind::out_of_range, "near[threadIdx.x + 1] = x[i]");
  run(launch);
  EXPECT_EQ(y.values(),
            tabulate(333, [](auto i) { return scattered(i) - (i > 0 ? scattered(i - 1) : 0); }));
}

TEST_P(Foreign, CompactionNeedsAnAtomicCounter) {
  const Array x = array({300}, i32, [](auto i) { return i / 64 == 1 ? 0 : scattered(i); });
  const Array y = zeros(300, i32);
  const Array count = zeros(1, i32);
  const Launch launch{"compact", {3}, {128}, {x, y, count, 300}};
  expect_planted(launch, Kind::race, "*count += kept");
  run(launch);
  Values expected = x.values();
  std::erase_if(expected, [](double value) { return value <= 0; });
  EXPECT_THAT(count.values(), ElementsAre(expected.size()));
  Values kept = y.slice(0, 0, std::ssize(expected)).values();
  std::ranges::sort(kept);
  std::ranges::sort(expected);
  EXPECT_EQ(kept, expected);
}

TEST_P(Foreign, BitonicSortNeedsABarrierAfterEachStep) {
  const Array x = array({512}, f32, fraction);
  Values expected = x.values();
  const Launch launch{"bitonic_sort", {2}, {128}, {x}};
  expect_planted(launch, Kind::race, "keys[low] = b");
  run(launch);
  std::sort(expected.begin(), expected.begin() + 256);
  std::sort(expected.begin() + 256, expected.end());
  EXPECT_EQ(x.values(), expected);
}

TEST_P(Foreign, HalvesAreRoundedAndAGuardThatIsOffByOneIsFound) {
  const Array y = array({100}, f16, scattered);
  const Array wide = zeros(100, f32);
  const std::uint16_t two = 0x4000;
  const Launch launch{"half_axpy", {2}, {64}, {two, array({100}, f16, fraction), y, wide, 100}};
  expect_planted(launch, Kind::out_of_range, "wide[i] =");
  run(launch);
  const Values sums = tabulate(100, [](auto i) { return 2 * fraction(i) + scattered(i); });
  const Values thirds = array({100}, f16, [](auto i) { return i / 3.0; }).values();
  EXPECT_EQ(y.values(), sums);
  EXPECT_EQ(wide.values(), tabulate(100, [&](auto i) { return sums[i] + thirds[i]; }));
}

TEST_P(Foreign, AStructIsPassedByValue) {
  const struct {
    signed char degree = 2;
    std::array<double, 4> coefficients{1, -2, 3, 100};
    float shift = 0.5;
  } polynomial;
  const Array x = array({40}, f64, fraction);
  run({"evaluate", {1}, {40}, {true, KernelArgument(std::as_bytes(std::span(&polynomial, 1))), x}});
  EXPECT_EQ(x.values(), tabulate(40, [](auto i) {
              const double t = fraction(i) + 0.5;
              return -(1 - 2 * t + 3 * t * t);
            }));
}

TEST_P(Foreign, ALocalArrayTakesRunTimeIndices) {
  const Array y = zeros(70, i32);
  run({"medians", {1}, {70}, {array({70, 21}, i32, scattered), y, 21}});
  EXPECT_EQ(y.values(), tabulate(70, [](auto row) {
              Values values = tabulate(21, [&](auto i) { return scattered(row * 21 + i); });
              std::ranges::sort(values);
              return values[10];
            }));
}

TEST_P(Foreign, ACompareAndSwapLoopMayStartFromAPlainRead) {
  const Array x = array({192}, f32, scattered);
  const Array peak = zeros(1, f32);
  const Array sum = zeros(1, f32);
  const Array squares = zeros(1, f64);
  run({"statistics", {2}, {96}, {x, peak, sum, squares}});
  const Values values = x.values();
  EXPECT_THAT(peak.values(), ElementsAre(std::ranges::max(values)));
  EXPECT_THAT(sum.values(), ElementsAre(sum_of(values, 0, 192)));
  EXPECT_THAT(squares.values(),
              ElementsAre(std::inner_product(values.begin(), values.end(), values.begin(), 0.0)));
}

TEST_P(Foreign, ThreeDimensionsATableAndLongDivision) {
  constexpr std::uint64_t factor = 0x1234'5678'9abc'def1;
  constexpr std::array<std::uint64_t, 5> primes{3, 251, 65521, 16777213, 4294967291};
  const Array y = zeros(12 * 105, u64);
  run({"residues", {2, 3, 2}, {5, 7, 3}, {y, factor}});
  for (std::uint64_t i = 0; i < 12 * 105; ++i) {
    ASSERT_EQ(y.data<std::uint64_t>()[i], i * factor % primes[i % 5] + i * factor / (i + 1)) << i;
  }
}

TEST_P(Foreign, AFunctionReadsEitherMemoryAndFindsAnUnsetElement) {
  const Array x = array({128}, i32, scattered);
  const Array y = zeros(128, i32);
  const Launch launch{"window_sums", {1}, {128}, {x, y}};
  expect_planted(launch, Kind::uninitialized, "sum += values[i]");
  run(launch);
  const Values squares =
      tabulate(131, [](auto i) { return i < 128 ? scattered(i) * scattered(i) : 0; });
  EXPECT_EQ(y.values(), tabulate(128, [&](auto i) {
              return sum_of(squares, i, 4) + sum_of(x.values(), 0, i % 5);
            }));
}

TEST_P(ForeignCuda, TheMathLibraryIsAccurate) {
  const Array y = zeros(64, f32);
  run({"special_functions", {1}, {64}, {array({64}, f32, fraction), y}});
  const auto expected = [](auto i) {
    const double v = fraction(i);
    return std::sin(v * 1e6) + std::tanh(v) + std::erf(v) + std::pow(std::abs(v), 1.5) +
           std::log1p(v * v);
  };
  EXPECT_THAT(y.values(), near(tabulate(64, expected), 4e-6));
}

TEST_P(ForeignCuda, WarpsMatchAndReduceAndBarriersCount) {
  const Values x = tabulate(96, [](auto i) { return i * i % 7 - 1; });
  const Array y = zeros(3 * 96, i32);
  run({"votes", {1}, {96}, {Array::from_values({96}, i32, x), y}});
  Values expected;
  for (int i = 0; i < 96; ++i) {
    const int first = i - i % 32;
    expected.push_back(std::count(x.begin() + first, x.begin() + first + 32, x[i]));
    expected.push_back(sum_of(x, first, 32));
    expected.push_back(std::ranges::count_if(x, [](double value) { return value > 0; }));
  }
  EXPECT_EQ(y.values(), expected);
}

TEST_P(ForeignCuda, AShuffleInABranchNeedsTheRightMask) {
  const Array x = array({64}, i32, scattered);
  const Launch launch{"odd_lanes", {1}, {64}, {x}};
  expect_planted(launch, Kind::wrong_mask, "0xaaaaaaaa");
  run(launch);
  EXPECT_EQ(x.values(), tabulate(64, [](auto i) { return scattered(i % 2 == 1 ? i ^ 2 : i); }));
}

std::vector<std::string> nvidia_chips() {
  std::vector<std::string> names = chips();
  std::erase_if(names, [](const std::string& name) { return name.starts_with("gfx"); });
  return names;
}

INSTANTIATE_TEST_SUITE_P(On, Foreign, testing::ValuesIn(chips()), test_name);
INSTANTIATE_TEST_SUITE_P(On, ForeignCuda, testing::ValuesIn(nvidia_chips()), test_name);

}  // namespace
}  // namespace warpfold::test
