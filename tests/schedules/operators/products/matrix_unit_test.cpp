// Products and convolutions as the machine code of each family of matrix units.
#include <cmath>
#include <regex>

#include "tests/schedules/operators/products/products.h"
#include "tests/support/matrix_chips.h"
#include "warpfold/ops/convolution.h"

namespace warpfold::test {
namespace {

bool uses_unit(const Operator& op, const Target& target) {
  static const std::regex unit("mma\\.|mma_async|v_mfma|v_wmma|matrix_mad");
  const Format format = target.name().starts_with("spirv") ? Format::llvm : Format::assembly;
  return std::regex_search(emit(op, target, format), unit);
}

class MatrixUnit : public ProductTest {
 protected:
  bool is(const char* chips) const { return std::regex_search(target.name(), std::regex(chips)); }

  void expect_exact(const Problem& problem, DType result, bool on_unit, int low = -3) const {
    SCOPED_TRACE(problem.name());
    const Operator op = ops::matmul(problem.factors(), target, {.type = result});
    const Array a = whole_numbers(problem.a, problem.type, 1, low);
    const Array b = whole_numbers(problem.b, problem.type, 2, low);
    EXPECT_TRUE(ran(op, {a, b}).outputs.at(0).values() == plain_product(problem, a, b));
    EXPECT_EQ(uses_unit(op, target), on_unit);
  }
};

TEST_P(MatrixUnit, AlignedTilesHaveNoConflictsOrSpillsInAnyLayout) {
  for (const int layout : {0, 1, 2, 3}) {
    if (layout % 3 != 0 && !is_full_run()) continue;
    const Problem problem{{128, 128}, {128, 128}, f16, layout % 2 != 0, layout / 2 != 0};
    const CheckReport report = verified(problem, true);
    EXPECT_EQ(report.spill_bytes.value_or(0), 0) << problem.name();
    EXPECT_EQ(report.counters.value_or(Counters{}).bank_conflicts, 0) << problem.name();
    EXPECT_TRUE(uses_unit(ops::matmul(problem.factors(), target), target));
  }
}

TEST_P(MatrixUnit, RaggedEmptyAndRunTimeSizes) {
  verified({{72, 200}, {200, 40}, f16});
  verified({{37, 51}, {51, 45}, f16});
  verified({{2, 40, 72}, {2, 72, 56}, f16, false, false, {40, 72}});
  verified({{40, 0}, {0, 48}, f16, false, false, {0}});
  verified({{0, 64}, {64, 48}, f16, false, false, {0}});
  if (!is_full_run()) return;
  verified({{40, 0}, {0, 48}, f16});
  verified({{71, 33}, {49, 71}, f16, true, true, {33, 49, 71}});
}

// A check assembles only the variant that it runs.
TEST_P(MatrixUnit, TheAssemblerTakesEveryVariantThatHasGroupProducts) {
  if (!is("sm_90a")) GTEST_SKIP() << "the chip has no group products";
  const Var m("m");
  const Var k("k");
  const Tensor a = placeholder("a", {64, 128}, u8);
  const Tensor b = placeholder("b", {64, 128}, i8);
  const Var d = reduce_axis("d", 128);
  const Tensor mixed = compute("mixed", {64, 64}, [&](Var i, Var j) {
    return reduce_sum(cast(i32, a(i, d)) * cast(i32, b(j, d)), d);
  });
  for (const Operator& op :
       {ops::matmul({{2, m, k}, {2, k, 56}, f16}, target), auto_schedule({a, b, mixed}, target)}) {
    for (const Variant& variant : op.variants())
      EXPECT_FALSE(emit(Operator({variant}), target, Format::binary).empty());
  }
}

TEST_P(MatrixUnit, ADeepProductOfFewTilesIsSplit) {
  EXPECT_GT(verified({{32, 4104}, {4104, 32}, f16}).kernels, 1);
}

TEST_P(MatrixUnit, OtherTypes) {
  const auto problem = [](DType type) { return Problem{{40, 160}, {48, 160}, type, false, true}; };
  expect_exact(problem(bf16), f32, !is("sm_75"));
  expect_exact(problem(i8), i32, !is("sm_75"));
  expect_exact({{40, 160}, {160, 48}, i8}, i32, !is("sm_75"));
  if (is_full_run()) expect_exact(problem(u8), i32, !is("sm_75"), 0);
  // A chip that lacks a format of fp8 multiplies it as f16, which holds every value.
  for (const DType type : {f8e4m3, f8e4m3fnuz, f8e5m2, f8e5m2fnuz}) {
    if (type == f8e4m3 || type == f8e4m3fnuz || is_full_run())
      expect_exact(problem(type), f32, true);
  }
}

TEST_P(MatrixUnit, F32IsRoundedOnlyIfMathAllowsIt) {
  const ops::Factors factors{{40, 72}, {72, 48}, f32};
  const auto wave = [](std::int64_t i) { return std::sin(i); };
  const Array a = array({40, 72}, f32, wave);
  const Array b = array({72, 48}, f32, wave);
  const CheckReport exact = checked(ops::matmul(factors, target), {a, b});
  EXPECT_LT(exact.error.value(), 1e-6);
  for (const std::string math : {"tf32", "bf16"}) {
    const Target rounding(GetParam() + ",math=" + math);
    const CheckReport report = check(ops::matmul(factors, rounding), rounding, {a, b});
    EXPECT_TRUE(report.ok) << report.to_string();
    const bool rounds = math == "tf32" ? is("sm_(8|9|1)|gfx942") : !is("sm_75");
    EXPECT_EQ(report.error.value() > 1e-5, rounds) << math;
  }
}

TEST_P(MatrixUnit, ALongSumThatTheUnitTruncatesIsNoFault) {
  const Tensor a = placeholder("a", {16, 8192}, f16);
  const Tensor b = placeholder("b", {8192, 16}, f16);
  const Var k = reduce_axis("k", 8192);
  const Tensor c = compute("c", {16, 16}, [&](Var i, Var j) {
    return reduce_sum(cast(f32, a(i, k)) * cast(f32, b(k, j)), k);
  });
  Schedule s({c});
  const auto [slab, step] = s[c].split(k, 32);
  s[c].reorder({slab, s[c].axis(0), s[c].axis(1), step})
      .tensorize(s[c].axis(0), s[c].axis(1), step);
  const auto positive = [](std::int64_t i) { return 1 + i * 37 % 1021 / 1024.0; };
  checked({s, {a, b, c}}, {array({16, 8192}, f16, positive), array({8192, 16}, f16, positive)});
}

TEST_P(MatrixUnit, AProductTakesAPrologueAndAnEpilogue) {
  const Tensor a = placeholder("a", {40, 96}, f16);
  const Tensor b = placeholder("b", {96, 56}, i8);
  const Tensor scale = placeholder("scale", {56}, f16);
  const Var k = reduce_axis("k", 96);
  const Tensor weights =
      compute("weights", {96, 56}, [&](Var i, Var j) { return cast(f16, b(i, j)) * scale(j); });
  const Tensor c = compute("c", {40, 56}, [&](Var i, Var j) {
    return reduce_sum(cast(f32, a(i, k)) * cast(f32, weights(k, j)), k);
  });
  const Tensor y = compute("y", {40, 56}, [&](Var i, Var j) { return cast(f16, max(c(i, j), 0)); });
  const Operator op = auto_schedule({a, b, scale, y}, target);
  EXPECT_EQ(checked(op).kernels, 1);
  EXPECT_TRUE(uses_unit(op, target));
}

TEST_P(MatrixUnit, Convolutions) {
  for (const ops::Layout layout : {ops::Layout::channels_last, ops::Layout::channels_first}) {
    const Operator op = ops::conv({1, 16, 7, 6}, {40, 16, 3, 3}, f16,
                                  {.window = {.pads_before = {1, 1}, .pads_after = {1, 1}},
                                   .input = layout,
                                   .output = layout},
                                  target);
    checked(op);
    EXPECT_TRUE(uses_unit(op, target));
  }
}

WARPFOLD_ON_MATRIX_CHIPS(MatrixUnit);

}  // namespace
}  // namespace warpfold::test
