// The masked softmax and the product with 4-bit weights, against plain loops in f64.
#include <warpfold/ops/inference.h>

#include <cmath>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::DoubleNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

class Inference : public OnTarget {
 protected:
  // Past each length x is NaN.
  CheckReport test_softmax(const Shape& shape, std::int64_t n, DType type, const Values& lengths,
                           const CheckOptions& options = {.assemble = false}) const {
    constexpr double scale = -0.5;
    const auto rows = std::ssize(lengths);
    const auto within = [&](std::int64_t i) { return static_cast<double>(i % n) < lengths[i / n]; };
    const Array x = array({rows, n}, type, [&](auto i) { return within(i) ? i * i % 11 : nan; });
    const Array counts = Array::from_values({rows}, i32, lengths);
    const CheckReport report =
        check(ops::masked_softmax(shape, type, target), target, {x, counts, scale}, options);
    EXPECT_TRUE(report.ok) << report.to_string();

    const Values given = x.values();
    const Values e =
        tabulate(rows * n, [&](auto i) { return within(i) ? std::exp(scale * given[i]) : 0; });
    Values totals(rows);
    for (std::int64_t i = 0; i < rows * n; ++i) totals[i / n] += e[i];
    EXPECT_THAT(report.outputs.at(0).values(),
                Pointwise(DoubleNear(type == f32 ? 2e-5 : 4e-3), tabulate(rows * n, [&](auto i) {
                            return within(i) ? e[i] / totals[i / n] : 0;
                          })));
    return report;
  }

  // Every sum is a small multiple of 1/4, and so exact.
  CheckReport test_product(const Expr& size, std::int64_t rows, std::int64_t columns,
                           std::int64_t group, DType type,
                           const CheckOptions& options = {.assemble = false}) const {
    const auto q = [](std::int64_t i) { return static_cast<std::uint32_t>(i * i / 3 + i) % 16; };
    const Array weights = array({rows, columns / 8}, i32, [&](auto word) {
      std::uint32_t bits = 0;
      for (int j = 0; j < 8; ++j) bits |= q(8 * word + j) << (4 * j);
      return static_cast<std::int32_t>(bits);
    });
    const auto x = [](std::int64_t k) { return static_cast<double>(k * k % 7 - 2); };
    const auto scale = [](std::int64_t i) { return static_cast<double>(i % 5 - 2) / 4; };
    const CheckReport report = checked(
        ops::int4_matvec(size, columns, group, type, target),
        {array({columns}, type, x), weights, array({rows, columns / group}, type, scale)}, options);
    const Array wanted = array({rows}, type, [&](auto row) {
      double sum = 0;
      for (std::int64_t i = row * columns; i < (row + 1) * columns; ++i) {
        sum += (q(i) - 8.0) * scale(i / group) * x(i % columns);
      }
      return sum;
    });
    EXPECT_EQ(report.outputs.at(0).values(), wanted.values());
    return report;
  }
};
WARPFOLD_ON_TARGETS(Inference, true);

TEST_P(Inference, SoftmaxStopsAtEachLength) {
  test_softmax({6, 44}, 44, f32, {44, 0, 1, 23, -3, 99});
  if (!is_full_run()) return;
  test_softmax({Var("m"), Var("n")}, 37, bf16, {37, 0, 18});
  test_softmax({2, 40000}, 40000, f16, {0, 39001});
}

TEST_P(Inference, Int4Product) {
  test_product(Var("rows"), 11, 120, 24, f32);
  test_product(3, 3, 576, 32, f32);
  if (!is_full_run()) return;
  test_product(259, 259, 64, 32, f16);
  test_product(3, 3, 4352, 128, bf16);
  test_product(2, 2, 0, 8, f32);
}

using EmulatorInference = Inference;
WARPFOLD_ON_TARGETS(EmulatorInference, false);

TEST_P(EmulatorInference, SoftmaxReadsNothingPastALength) {
  const CheckReport report =
      test_softmax({4, 1000}, 1000, f32, {1000, 0, 333, 2}, {.emulate = true});
  EXPECT_EQ(report.kernels, 1);
  EXPECT_EQ(report.counters.value().global_read_bytes, 4 * (1000 + 333 + 2) + 4 * 4);
  EXPECT_EQ(report.spill_bytes.value_or(0), 0);
}

TEST_P(EmulatorInference, Int4ProductReadsItsWeightsOnce) {
  const CheckReport report = test_product(16, 16, 4096, 32, f16, {.emulate = true});
  EXPECT_EQ(report.kernels, 1);
  // Weights and scales, and x for each eight rows.
  EXPECT_EQ(report.counters.value().global_read_bytes, 16 * (2048 + 128 * 2) + 2 * 4096 * 2);
  EXPECT_EQ(report.spill_bytes.value_or(0), 0);
}

TEST(InferenceArguments, BadOnesAreNamed) {
  const auto says = [](const char* text) { return ThrowsMessage<InputError>(HasSubstr(text)); };
  EXPECT_THAT([] { ops::int4_matvec(4, 64, 8, f64, "cpu"); }, says("not f64"));
  EXPECT_THAT([] { ops::int4_matvec(4, 64, 4, f32, "cpu"); }, says("Use a multiple of 8"));
  EXPECT_THAT([] { ops::int4_matvec(4, 64, 24, f32, "cpu"); }, says("groups of 24"));
  EXPECT_THAT([] { ops::masked_softmax({}, f32, "cpu"); }, says("has no axis"));
}

}  // namespace
}  // namespace warpfold::test
