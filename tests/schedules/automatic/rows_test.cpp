// What the automatic schedule does for plain definitions along rows.
#include <cmath>

#include "driver/plan_builder.h"
#include "ir/text.h"
#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsNan;

class PlainRows : public OnTarget {
 protected:
  // No block and no cache holds such a row.
  std::int64_t too_long() const { return target.is_gpu() ? 33000 : target.cache_bytes() / 2 + 72; }

  template <class Body>
  static Tensor per_row(const Tensor& x, const Body& body) {
    const Var k = reduce_axis("k", x.shape()[1]);
    return compute("row", {x.shape()[0]}, [&](Var i) { return body(i, k); });
  }
  static Tensor mean_of(const Tensor& x) {
    return per_row(x, [&](Var i, Var k) { return reduce_sum(x(i, k), k) / x.shape()[1]; });
  }
  static Tensor variance_of(const Tensor& x, const Tensor& mean) {
    return per_row(x, [&](Var i, Var k) {
      return reduce_sum((x(i, k) - mean(i)) * (x(i, k) - mean(i)), k) / x.shape()[1];
    });
  }

  // On a GPU, holds the bytes that are read to 1.05 times `elements`.
  CheckReport reading(std::int64_t elements, const std::vector<Parameter>& parameters,
                      const std::vector<Array>& inputs = {}) const {
    CheckReport report = checked(auto_schedule(parameters, target), inputs,
                                 {.assemble = false, .compare = inputs.empty()});
    if (report.counters) EXPECT_LE(20 * report.counters->global_read_bytes, 21 * elements * 4);
    return report;
  }

  // Rows of 1 but for: nothing; one +inf; one NaN; and then a row of -inf.
  Array odd_rows() const {
    const std::int64_t n = too_long();
    return array({4, n}, f32, [&](auto i) {
      return i >= 3 * n ? -inf : i % n == n / 3 ? Values{1, inf, nan}[i / n] : 1;
    });
  }
};
WARPFOLD_ON_TARGETS(PlainRows, true);

TEST_P(PlainRows, AMaximumAndASumOfExponentialsTakeOnePass) {
  const std::int64_t n = too_long();
  const Tensor x = placeholder("x", {4, n}, f32);
  const Tensor peak = per_row(x, [&](Var i, Var k) { return reduce_max(x(i, k), k); });
  const Tensor e = compute("e", x.shape(), [&](Var i, Var j) { return exp(x(i, j) - peak(i)); });
  const Tensor total = per_row(x, [&](Var i, Var k) { return reduce_sum(e(i, k), k); });
  const Tensor both =
      compute("both", {4, 2}, [&](Var i, Var j) { return select(j == 0, peak(i), total(i)); });
  const CheckReport report = reading(4 * n, {x, both}, {odd_rows()});
  EXPECT_LE(report.kernels, 3);
  EXPECT_THAT(report.outputs.at(0).values(),
              ElementsAre(1, n, inf, IsNan(), IsNan(), IsNan(), -inf, IsNan()));
  const Tensor y = compute("y", x.shape(), [&](Var i, Var j) { return e(i, j) / total(i); });
  reading(9 * n, {x, y});  // Two passes over the four rows, and each thread's copy of their sums.
}

TEST_P(PlainRows, AMeanAndAVarianceTakeOnePass) {
  const std::int64_t n = too_long();
  const Tensor x = placeholder("x", {4, n}, f32);
  const Tensor mean = mean_of(x);
  const Tensor variance = variance_of(x, mean);
  const Tensor both =
      compute("both", {4, 2}, [&](Var i, Var j) { return select(j == 0, mean(i), variance(i)); });
  EXPECT_THAT(reading(4 * n, {x, both}, {odd_rows()}).outputs.at(0).values(),
              ElementsAre(1, 0, inf, IsNan(), IsNan(), IsNan(), -inf, IsNan()));
  const Array far = array({4, n}, f32, [](auto i) { return 1e6 + (i % 2 == 0 ? -1 : 1); });
  EXPECT_THAT(reading(4 * n, {x, variance}, {far}).outputs.at(0).values(),
              Each(testing::DoubleNear(1, 1e-4)));
}

TEST_P(PlainRows, ASumAboutAnotherRowsMeanKeepsItsOwnPass) {
  const Tensor x = placeholder("x", {2, too_long()}, f32);
  const Tensor mean = mean_of(x);
  const Tensor swapped = compute("swapped", {2}, [&](Var i) { return mean(1 - i); });
  checked(auto_schedule({x, variance_of(x, swapped)}, target), {}, {.assemble = false});
}

TEST_P(PlainRows, ALayerNormReadsItsScaleOnceForManyRows) {
  const Tensor x = placeholder("x", {64, 256}, f32);
  const Tensor scale = placeholder("scale", {256}, f32);
  const Tensor mean = mean_of(x);
  const Tensor variance = variance_of(x, mean);
  const Tensor y = compute("y", x.shape(), [&](Var i, Var j) {
    return (x(i, j) - mean(i)) / sqrt(variance(i) + 1e-5) * scale(j);
  });
  EXPECT_EQ(reading(68 * 256, {x, scale, y}).kernels, 1);
}

TEST_P(PlainRows, ColumnSumsJoinTheKernelOfTheRows) {
  const Tensor x = placeholder("x", {70, 128}, f32);
  const Tensor mean = mean_of(x);
  const Tensor y = compute("y", x.shape(), [&](Var i, Var j) { return x(i, j) - mean(i); });
  const Var row = reduce_axis("row", 70);
  const Tensor sums =
      compute("sums", {128}, [&](Var j) { return reduce_sum(x(row, j) * mean(row), row); });
  EXPECT_EQ(reading(70 * 128, {x, y, sums}).kernels, 2);
}

TEST_P(PlainRows, RowsMayShareAScalarAlongAnOuterAxis) {
  const Tensor x = placeholder("x", {3, 5, 64}, f32);
  const Tensor scale = placeholder("scale", {5}, f32);
  const Var k = reduce_axis("k", 64);
  const Tensor peak =
      compute("peak", {3, 5}, [&](Var n, Var c) { return reduce_max(x(n, c, k), k); });
  const Tensor y = compute(
      "y", x.shape(), [&](Var n, Var c, Var j) { return (x(n, c, j) - peak(n, c)) * scale(c); });
  EXPECT_EQ(checked(auto_schedule({x, scale, y}, target), {}, {.assemble = false}).kernels, 1);
}

TEST_P(PlainRows, GroupsOfChannelsAreRows) {
  const Tensor x = placeholder("x", {3, 12, 20}, f32);
  const Var c = reduce_axis("c", 4);
  const Var k = reduce_axis("k", 20);
  const Tensor peak =
      compute("peak", {3, 3}, [&](Var n, Var g) { return reduce_max(x(n, 4 * g + c, k), {c, k}); });
  const Tensor y =
      compute("y", x.shape(), [&](Var n, Var i, Var j) { return x(n, i, j) - peak(n, i / 4); });
  EXPECT_EQ(reading(3 * 12 * 20, {x, y}).kernels, 1);
}

TEST(StreamingStores, NeedOnlyMallocsAlignmentAlongRowsButACacheLineInTiles) {
  const Target target("cpu:x86-64-v3");
  const Tensor x = placeholder("x", {8192, 8192}, f32);
  const auto alignments_that_stream = [&](const Tensor& y) {
    const Variant variant = auto_schedule({x, y}, target).variants()[0];
    std::vector<int> found;
    for (const auto layout : driver::layouts_for(variant, target, driver::Layouts::any)) {
      const Operator form = Operator::from_ir(ir::to_text(
          scheduling::lower(variant.schedule.graph(), variant.parameters, &target.info(), layout)));
      if (emit(form, target, Format::assembly).find("vmovntps") != std::string::npos)
        found.push_back(layout.alignment);
    }
    return found;
  };
  const Tensor doubled = compute("y", x.shape(), [&](Var i, Var j) { return 2 * x(i, j); });
  const Tensor turned = compute("y", x.shape(), [&](Var i, Var j) { return x(j, i); });
  EXPECT_THAT(alignments_that_stream(doubled), ElementsAre(32, 16));
  EXPECT_THAT(alignments_that_stream(turned), ElementsAre(64));
}

}  // namespace
}  // namespace warpfold::test
