// What the row operators move on a GPU, and that a row's bits do not depend on its batch.
#include <warpfold/ops/gradients.h>
#include <warpfold/ops/norms.h>

#include <cmath>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

constexpr double epsilon = 1e-5;

class EmulatorTraffic : public OnTarget {
 protected:
  // `elements` counts those of every argument, in units of the type.
  void expect_lean(const Operator& op, DType type, std::int64_t elements, int kernels = 1) const {
    const CheckReport report = checked(op, {}, {.emulate = true, .compare = false});
    const Counters counted = report.counters.value();
    SCOPED_TRACE(report.to_string());
    EXPECT_EQ(report.kernels, kernels);
    EXPECT_LE(100 * (counted.global_read_bytes + counted.global_written_bytes),
              105 * elements * type.bytes());
    EXPECT_LE(10 * counted.sectors, 11 * counted.min_sectors);
    EXPECT_EQ(report.spill_bytes.value_or(0), 0);
  }

  // `factor_reads` is how often a scale or a bias counts.
  void test_norms(std::int64_t rows, std::int64_t n, DType type, std::int64_t factor_reads) const {
    const Shape shape{rows, n};
    const std::int64_t factor = factor_reads * n;
    expect_lean(ops::layer_norm(shape, type, {1}, epsilon, target), type,
                2 * rows * n + 2 * factor);
    expect_lean(ops::add_rms_norm(shape, type, {1}, epsilon, target), type, 4 * rows * n + factor);
    if (!is_full_run()) return;
    expect_lean(ops::rms_norm(shape, type, {1}, epsilon, target), type, 2 * rows * n + factor);
  }

  void test_others(std::int64_t rows, std::int64_t n, DType type) const {
    const Shape shape{rows, n};
    const std::int64_t all = rows * n;
    const std::int64_t labels = rows * i64.bytes() / type.bytes();
    expect_lean(ops::cross_entropy_backward(shape, type, 1, -100, target), type,
                2 * all + labels + rows);
    expect_lean(ops::group_norm({rows / 2, 8, n / 4}, type, 2, epsilon, target), type,
                2 * all + 16);
    if (!is_full_run()) return;
    expect_lean(ops::cross_entropy(shape, type, 1, -100, target), type, all + labels + rows);
    expect_lean(ops::l2_normalize(shape, type, {1}, epsilon, target), type, 2 * all);
    expect_lean(ops::softmax_backward(shape, type, 1, target), type, 3 * all);
  }
};
WARPFOLD_ON_TARGETS(EmulatorTraffic, false);

TEST_P(EmulatorTraffic, RowsThatAWarpHoldsShareTheirFactors) {
  test_norms(41, std::min(1000, 31 * warp), f32, 1);
  if (is_full_run()) test_norms(200, 64, bf16, 1);
}

TEST_P(EmulatorTraffic, GroupsOfRunTimeSizesAreReadOnceInVectors) {
  const Operator op = ops::group_norm({2, Var("channels"), Var("area")}, f32, 2, epsilon, target);
  const CheckReport report =
      checked(op, {}, {.sizes = {{"channels", 6}, {"area", 80}}, .emulate = true});
  const Counters counted = report.counters.value();
  EXPECT_EQ(report.kernels, 1);
  EXPECT_EQ(report.spill_bytes.value_or(0), 0);
  // Each vector of four also loads its scale and its bias.
  EXPECT_EQ(counted.global_read_bytes, 2 * 6 * (80 / 4) * (4 + 2) * f32.bytes());
  EXPECT_EQ(counted.widest_access, 16);
}

TEST_P(EmulatorTraffic, AFewLongRowsEachReadTheFactors) {
  if (is_full_run()) test_norms(2, 8192, f16, 2);
  expect_lean(ops::rms_norm({2, 4096}, f32, {1}, epsilon, target), f32, 3 * 2 * 4096);
}

TEST_P(EmulatorTraffic, OtherOperatorsMoveEachElementOnce) {
  test_others(4, 1024, f32);
  if (is_full_run()) test_others(2, 8192, bf16);
}

TEST_P(EmulatorTraffic, BackwardPassesReadTheirInputsOnce) {
  expect_lean(ops::layer_norm_backward({75, 256}, f32, {1}, epsilon, target), f32,
              (3 * 75 + 3) * 256, 2);
  if (!is_full_run()) return;
  expect_lean(ops::rms_norm_backward({40, 2048}, bf16, {1}, epsilon, target), bf16,
              (3 * 40 + 2) * 2048, 2);
}

using NormBatches = OnTarget;
WARPFOLD_ON_TARGETS(NormBatches, true);

TEST_P(NormBatches, ARowsBitsDoNotDependOnItsBatch) {
  constexpr std::int64_t n = 200;
  const Target invariant(GetParam() + ",invariant");
  const auto last_row = [&](std::int64_t rows) {
    const Array x = array({rows, n}, f32, [&](auto i) { return std::sin(i - rows * n); });
    const Array factor = array({n}, f32, [](auto i) { return std::cos(i); });
    const Operator op = ops::layer_norm({rows, n}, f32, {1}, epsilon, invariant);
    const Values y =
        check(op, invariant, {x, factor, factor}, {.assemble = false, .compare = false})
            .outputs.at(0)
            .values();
    return Values(y.end() - n, y.end());
  };
  EXPECT_EQ(last_row(1), last_row(43));
}

}  // namespace
}  // namespace warpfold::test
