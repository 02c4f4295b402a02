#include <warpfold/ops/transposes.h>

#include "tests/schedules/operators/views/fixture.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;

Shape shape_of(const Sizes& sizes) { return {sizes.begin(), sizes.end()}; }

class Transposes : public OnViews {
 protected:
  CheckReport permuted(const Sizes& sizes, DType type, const std::vector<int>& axes,
                       bool at_run_time = false) const {
    Shape shape = shape_of(sizes);
    for (std::size_t d = 0; d < sizes.size() && at_run_time; ++d)
      shape[d] = Var("n" + std::to_string(d));
    const Array x = array(sizes, type, [](std::int64_t i) { return i % 251; });
    CheckReport report = checked(ops::transpose(shape, type, axes, target), {x},
                                 {.emulate = emulate, .assemble = false, .compare = false});
    EXPECT_EQ(report.outputs.at(0).values(), x.permute(axes).values());
    EXPECT_EQ(report.kernels, 1);
    return report;
  }

  bool emulate = false;
};
WARPFOLD_ON_TARGETS(Transposes, true);

TEST_P(Transposes, RaggedShapes) {
  permuted({67, 131}, f32, {1, 0}, true);
  permuted({3, 21, 19}, u8, {1, 2, 0});
  permuted({2, 5, 11, 1, 7}, f64, {4, 3, 0, 2, 1});
  if (target.is_gpu() && !is_full_run()) return;
  permuted({130, 70}, bf16, {1, 0});
  permuted({9, 40, 3}, f32, {2, 0, 1});
  permuted({40, 41}, boolean, {1, 0});
  permuted({1, 2, 3}, i32, {2, 1, 0}, true);
}

TEST_P(Transposes, Symmetrize) {
  const CheckReport report =
      checked(ops::symmetrize({2, 70, 70}, f32, target), {counting({2, 70, 70})});
  EXPECT_EQ(report.outputs.at(0).values(), tabulate(2 * 4900, [](std::int64_t i) {
              const std::int64_t twice = i / 4900 * 9800 + 71 * (i % 4900 / 70 + i % 70);
              return static_cast<double>(twice) / 2;
            }));
}

TEST_P(Transposes, SeveralCrossingReadsWithGuardsAndInlinedStages) {
  const Tensor x = placeholder("x", {19, 19, 19}, f32);
  const Tensor bias = placeholder("bias", {19}, f16);
  const Tensor mirrored =
      compute("mirrored", x.shape(), [&](Var i, Var j, Var k) { return x(k, j, 18 - i); });
  const Tensor y = compute("y", x.shape(), [&](Var i, Var j, Var k) {
    return mirrored(i, j, k) + select(j > 0, x(i, k, j - 1), -1) + x(i, j, k) * bias(k);
  });
  EXPECT_EQ(checked(auto_schedule({x, bias, y}, target)).kernels, 1);
}

class TransposesInEmulator : public Transposes {
 protected:
  TransposesInEmulator() { emulate = true; }

  static void expect_coalesced(const CheckReport& report, std::int64_t bytes, int reads = 1) {
    const Counters& counted = report.counters.value();
    EXPECT_EQ(counted.global_read_bytes, reads * bytes);
    EXPECT_EQ(counted.global_written_bytes, bytes);
    EXPECT_EQ(counted.sectors, (reads + 1) * bytes / 32);
    // AMD's chips read two narrow elements at once even across words, and so a row may touch 33.
    const bool straddles =
        report.target.starts_with("rocm") && report.outputs[0].type().bytes() < 4;
    EXPECT_LE(counted.bank_conflicts, straddles ? bytes / 128 : 0);
    EXPECT_EQ(counted.barriers, 1);
  }
};
WARPFOLD_ON_TARGETS(TransposesInEmulator, false);

TEST_P(TransposesInEmulator, AreCoalescedBothWaysWithNoBankConflicts) {
  for (const DType type : {f32, f16, f64}) {
    if (type == f64 && !is_full_run()) continue;
    expect_coalesced(permuted({96, 160}, type, {1, 0}), 96 * 160 * type.bytes());
  }
  if (is_full_run()) expect_coalesced(permuted({128, 256}, u8, {1, 0}), 128 * 256);
  expect_coalesced(permuted({32, 3, 2, 32}, f32, {3, 2, 1, 0}), 6 * 1024 * 4);
  expect_coalesced(permuted({2, 4, 512}, f32, {0, 2, 1}), 4096 * 4);
  const CheckReport report = checked(ops::symmetrize({96, 96}, f32, target), {}, {.emulate = true});
  expect_coalesced(report, 96 * 96 * 4, 2);
  EXPECT_EQ(report.spill_bytes.value_or(0), 0);
}

TEST_P(TransposesInEmulator, SoIsAMapOverPermutedViews) {
  const Array out({72, 96}, f32);
  const Array x = counting({96, 80}).slice(1, 8, 80).permute({1, 0});
  expect_coalesced(traverse({out, {x}, same}, true), out.size() * 4);
}

TEST(TransposeOperators, RefuseBadAxesAndShapes) {
  EXPECT_THAT([] { ops::transpose({2, 3}, f32, {0, 0}, "cpu"); }, refused("2 axes once"));
  EXPECT_THAT([] { ops::transpose({2, 3}, f32, {0, 2}, "cpu"); }, refused("2 axes once"));
  EXPECT_THAT([] { ops::symmetrize({2, 3}, f32, "cpu"); }, refused("square"));
  EXPECT_THAT([] { ops::symmetrize({2, 2}, i32, "cpu"); }, refused("not i32"));
}

TEST(CacheElement, CachesOneReadOfSeveral) {
  const Tensor x = placeholder("x", {2, 2}, f32);
  const Tensor y = compute("y", {2, 2}, [&](Var i, Var j) { return x(i, j) + 10 * x(j, i); });
  Schedule s({y});
  const Var i = s[y].axis(0);
  const Var j = s[y].axis(1);
  EXPECT_THAT([&] { s.cache_element(y, x(i, i), local); }, refused("it makes no such read"));
  s[s.cache_element(y, x(j, i), local)].compute_at(s[y], i);
  EXPECT_THAT(s.to_string(), testing::HasSubstr("x_local: f32[2]"));
  EXPECT_THAT(check({s, {x, y}}, "cpu", {counting({2, 2})}).outputs.at(0).values(),
              ElementsAre(0, 21, 12, 33));
}

TEST(UnitStride, KeepsVectorsForStridedRowsAndRefusesSteps) {
  const Tensor x = placeholder("x", {2, 2}, f32);
  const Tensor y = compute("y", {2, 2}, [&](Var i, Var j) { return x(i, j); });
  Schedule s({y});
  s.assume_unit_stride(x);
  const Kernel copy = compile(s, {x, y}, "cpu");
  const Array out({2, 2}, f32);
  copy(counting({2, 4}).slice(1, 1, 3), out.permute({1, 0}));
  EXPECT_THAT(out.values(), ElementsAre(1, 5, 2, 6));
  EXPECT_THAT([&] { copy(counting({2, 4}).slice(1, 0, 4, 2), out); }, refused("x_stride1 == 1"));
}

}  // namespace
}  // namespace warpfold::test
