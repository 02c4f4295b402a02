// Small cases of the faults that the fuzzer found.
#include <gmock/gmock.h>

#include "driver/jit.h"
#include "warpfold/check.h"
#include "warpfold/compile.h"

namespace warpfold {
namespace {

enum class On : std::uint8_t { cpu, gpu };

void expect_right(On where, const Operator& op, const std::map<std::string, double>& sizes = {}) {
  int built = 0;
  int checked = 0;
  for (const Target& target : representative_targets()) {
    if (target.is_gpu() != (where == On::gpu)) continue;
    ++built;
    const CheckReport report =
        check(op, target, {}, {.sizes = sizes, .assemble = false, .verify = true});
    if (report.ran_on == CheckReport::RanOn::nothing) continue;
    EXPECT_TRUE(report.ok) << report.to_string();
    ++checked;
  }
  if (built == 0) GTEST_SKIP() << "no such back end is built";
  EXPECT_GT(checked, 0) << "it ran on no target";
}

Tensor copy_of(const char* name, const Tensor& x) {
  return compute(name, x.shape(), [&](const std::vector<Expr>& i) { return x(i) + 1; });
}

void expect_automatic_is_right(const std::vector<Parameter>& parameters) {
  int checked = 0;
  for (const Target& target : representative_targets()) {
    const CheckReport report = check(auto_schedule(parameters, target), target, {},
                                     {.sizes = {{"n", 1500}}, .assemble = false});
    if (report.ran_on == CheckReport::RanOn::nothing) continue;
    EXPECT_TRUE(report.ok) << report.to_string();
    ++checked;
  }
  EXPECT_GT(checked, 0) << "it ran on no target";
}

TEST(Regression, AnEmptyStageMayBeDoubleBuffered) {
  const Tensor x = placeholder("x", {0, 32}, f32);
  const Var k = reduce_axis("k", 32);
  const Tensor y = compute("y", {0}, [&](const Var& i) { return reduce_sum(x(i, k), k); });
  Schedule s({y});
  const Tensor copy = s.cache_read(x, shared);
  s[y].bind(s[y].axis(0), block_x);
  s[copy].compute_at(s[y], k).bind(s[copy].axis(0), thread_y).double_buffer();
  expect_right(On::gpu, {s, {x, y}});
}

TEST(Regression, AnAxisOfOneElementFusedWithAnotherLeavesTilesSmall) {
  const Tensor x = placeholder("x", {1, Var("n")}, i32);
  const Tensor first = copy_of("first", x);
  expect_automatic_is_right({x, first, copy_of("second", first)});
}

TEST(Regression, ALoneRowMayHaveSeveralAxesAndARunTimeLength) {
  const Var n("n");
  const Var i = reduce_axis("i", 2);
  const Var j = reduce_axis("j", n);
  const Tensor x = placeholder("x", {2, n}, i32);
  expect_automatic_is_right(
      {x, compute("y", {}, [&](const std::vector<Expr>&) { return reduce_sum(x(i, j), {i, j}); })});
}

TEST(Regression, TwoShortAxesAreTransposedWithLittlePadding) {
  const Var n("n");
  const Tensor x = placeholder("x", {n, 5, 6}, i8);
  expect_automatic_is_right(
      {x, compute("y", {6, n, 5},
                  [&](const Var& i, const Var& j, const Var& k) { return x(j, k, i); })});
}

TEST(Regression, AReversedScanMayHaveOneElementABlock) {
  const Tensor x = placeholder("x", {5}, i32);
  const Tensor y =
      compute("y", {5}, [&](const Var& i) { return scan_sum(x(i), i, {.reverse = true}); });
  const Schedule s({y});
  s[y].parallel(s[y].axis(0));
  expect_right(On::cpu, {s, {x, y}});
}

TEST(Regression, BranchesThatNeedABarrierBetweenThemStayApart) {
  const Var k = reduce_axis("k", 33);
  const Tensor x = placeholder("x", {1, 33}, i32);
  const Tensor sum = compute("sum", {1}, [&](const Var& i) { return reduce_sum(x(i, k), k); });
  const Tensor y = copy_of("y", sum);
  const Schedule s({y});
  s[sum].compute_at(s[y], s[y].axis(0)).store_in(shared).bind(k, thread_x);
  expect_right(On::gpu, {s, {x, y}});
}

TEST(Regression, LanesThatStoreToOneRegisterKeepTheirOwnPredicates) {
  const Operator op = Operator::from_ir(R"(warpfold ir 1
      output y: i64[1]
      kernel k {
        local r: i64[1]
        r[broadcast(0, 4) if ramp(0, 1, 4) < 2] = i64(ramp(5, 1, 4))
        y[0] = r[0]
      })");
  EXPECT_THAT(check(op, "cpu").outputs.at(0).values(), testing::ElementsAre(6));
}

TEST(Regression, AScratchSizeMayDivide) {
  const Var n("n");
  const Tensor x = placeholder("x", {2, n}, i32);
  const Tensor a = copy_of("a", x);
  const Tensor b = copy_of("b", a);
  const Tensor y = copy_of("y", b);
  const Schedule s({y});
  for (const Tensor& t : {a, b}) s[t].compute_at(s[y], s[y].axis(0)).split(s[t].axis(1), 6);
  expect_right(On::cpu, {s, {x, y}}, {{"n", 20}});
}

TEST(Regression, AMaskedLoadThatLlvmHoistsIsNoUninitializedRead) {
  const Operator op = Operator::from_ir(R"(warpfold ir 1
      input x: i8[n]
      output y: i64[20]
      assume n <= 4
      kernel k threads(5) {
        shared s: i8[20]
        s[thread_x * 5 if thread_x < n] = x[thread_x if thread_x < n]
        barrier
        let v = i64(s[ramp(0, 5, 4) if thread_x < 1 && ramp(0, 1, 4) < n])
        y[ramp(thread_x * 4, 1, 4)] = v
      })");
  expect_right(On::gpu, op, {{"n", 3}});
}

TEST(Regression, AnEmptyVectorizedReductionGivesItsIdentity) {
  const Var k = reduce_axis("k", 0);
  const Tensor x = placeholder("x", {3, 0}, i32);
  const Tensor y = compute("y", {3}, [&](const Var& i) { return reduce_prod(x(i, k), k); });
  const Schedule s({y});
  s[y].vectorize(k);
  expect_right(On::cpu, {s, {x, y}});
}

// The linker for AMD resets the option that allows Intel's shuffles.
TEST(Regression, OneBackEndsBinaryDoesNotSpoilTheNext) {
  const Operator op = Operator::from_ir(R"(warpfold ir 1
      output y: i32[4]
      kernel k threads(4) { y[thread_x] = shuffle_xor(i32(thread_x), 1) })");
  for (int round = 0; round < 2; ++round) {
    for (const Target& target : representative_targets()) {
      if (!target.is_gpu()) continue;
      const ir::Program program = driver::run_passes(driver::lower(op, target), target, true);
      EXPECT_NE(driver::backend_of(target).emit(program, target.info(), Format::binary), "");
    }
  }
}

}  // namespace
}  // namespace warpfold
