// The check call, on schedules.
#include <cmath>
#include <thread>

#include "tests/codegen/emulator/gpu_test.h"

namespace warpfold {
namespace {

using Kind = Fault::Kind;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// On a GPU, a block of `threads` sums each row.
Operator row_sums(const Target& target, const Expr& rows, int threads, DType type = f32) {
  const Var k = reduce_axis("k", threads);
  const Tensor x = placeholder("x", {rows, threads}, type);
  const Tensor y = compute("y", {rows}, [&](const Var& i) { return reduce_sum(x(i, k), k); });
  const Schedule s({y});
  if (target.is_gpu()) s[y].bind(s[y].axis(0), block_x).bind(s[y].reduce_axis(), thread_x);
  return {s, {x, y}};
}

/// An edit that changes the value of every store to global memory.
std::function<void(ir::Program&)> storing(const std::function<Expr(const Expr&)>& change) {
  return [=](ir::Program& program) {
    ir::Block& body = program.functions.back().body;
    body = ir::expand(body, [&](ir::Stmt stmt, ir::Block& out) {
      auto* store = stmt.as<ir::Store>();
      if (store && store->buffer->scope == ir::Scope::global) store->value = change(store->value);
      out.push_back(std::move(stmt));
    });
  };
}

using Checked = GpuTest;
INSTANTIATE_ON_GPUS(Checked, "");

TEST_P(Checked, RightScheduleGetsAFullReport) {
  const CheckReport report = check(row_sums(target, Var("rows"), 128), target, {},
                                   {.sizes = {{"rows", 3}}, .emulate = true});
  ASSERT_THAT(report, IsClean());
  EXPECT_EQ(report.target, target.name());
  EXPECT_EQ(report.ran_on, CheckReport::RanOn::emulator);
  EXPECT_EQ(report.kernels, 1);
  EXPECT_EQ(report.error, 0);
  EXPECT_EQ(report.counters->global_read_bytes, 3 * 128 * 4);
  EXPECT_EQ(report.counters->global_written_bytes, 3 * 4);
  EXPECT_EQ(report.counters->barriers, 1);
  EXPECT_THAT(report.outputs.at(0).shape(), ElementsAre(3));
  if (target.device_kind() == Device::Kind::opencl) return;
  EXPECT_GT(report.registers, 0);
  EXPECT_EQ(report.spill_bytes, 0);
}

TEST_P(Checked, ScheduleWhoseBarrierIsRemovedHasARace) {
  const CheckReport report = driver::check_edited(
      row_sums(target, 2, 128), target, {}, emulated, [](ir::Program& program) {
        ir::Block& body = program.functions[0].body;
        body = ir::expand(body, [](ir::Stmt stmt, ir::Block& out) {
          if (!stmt.as<ir::Call>()) out.push_back(std::move(stmt));
        });
      });
  EXPECT_THAT(report, Reports(Kind::race));
}

TEST_P(Checked, ReductionThatAssumes32LanesFailsOnWiderWarps) {
  // Each group of 32 threads sums a row, and takes the total from lane 0.
  const std::string text = R"(input x: i32[2, 32] output y: i32[2]
    kernel k grid(2) threads(64) {
      let a = x[thread_x]
      let b = a + shuffle_down(a, 16)
      let c = b + shuffle_down(b, 8)
      let d = c + shuffle_down(c, 4)
      let e = d + shuffle_down(d, 2)
      let total = shuffle_index(e + shuffle_down(e, 1), 0)
      y[block_x if thread_x == block_x * 32] = total })";
  const CheckReport report = driver::check_edited(
      row_sums(target, 2, 32, i32), target, {}, emulated,
      [&](ir::Program& program) { program = harness_for(target).program(text); });
  if (warp == 32) {
    EXPECT_THAT(report, IsClean());
  } else {
    EXPECT_THAT(report, Reports(Kind::wrong_result, {warp > 32 ? "y[1] is" : "y[0] is"}));
  }
}

TEST_P(Checked, ThreadsMayEmulateOneKernelAtOnce) {
  const Kernel kernel = compile(row_sums(target, 8, 128), target, {.emulate = true});
  std::vector<std::jthread> threads;
  for (int n = 1; n <= 4; ++n) {
    threads.emplace_back([&, n] {
      const Array x = Array::from_values({8, 128}, f32, std::vector<double>(8 * 128, n));
      const Array y({8}, f32);
      for (int i = 0; i < 5; ++i) kernel(x, y);
      EXPECT_THAT(y.values(), Each(128 * n));
    });
  }
}

using CheckedOnAmd = GpuTest;
INSTANTIATE_ON_GPUS(CheckedOnAmd, "rocm");

TEST_P(CheckedOnAmd, BpermuteAcrossHalvesFailsOnGfx11) {
  const std::string text = R"(input x: i32[1, $W] output y: i32[1]
    kernel k threads($W) {
      local sum: i32[1]
      sum[0] = x[thread_x]
      for step in 0..? {
        sum[0] = sum[0] + @llvm.amdgcn.ds.bpermute<i32>(i32(thread_x ^ (1 << step)) * 4, sum[0])
      }
      y[0 if thread_x == 0] = sum[0] })";
  const CheckReport report = driver::check_edited(
      row_sums(target, 1, warp, i32), target, {}, emulated, [&](ir::Program& program) {
        program = harness_for(target).program(sized(filled(text, "?", warp == 64 ? "6" : "5")));
      });
  if (GetParam().starts_with("rocm:gfx11") && warp == 64) {
    EXPECT_THAT(report, Reports(Kind::wrong_result, {"y[0] is", "the reference gives"}));
  } else {
    EXPECT_THAT(report, IsClean());
  }
}

TEST(Check, OneCallCoversEveryTargetWithTheCallersInputs) {
  const Array x = Array::from_values({2, 3}, i32, {1, 2, 3, 10, 20, 30});
  const std::vector<CheckReport> reports =
      check([](const Target& target) { return row_sums(target, 2, 3, i32); }, {x}, emulated);
  ASSERT_EQ(reports.size(), representative_targets().size());
  for (const CheckReport& report : reports) {
    ASSERT_THAT(report, IsClean());
    EXPECT_THAT(report.outputs.at(0).values(), ElementsAre(6, 60));
    const bool gpu = Target(report.target).is_gpu();
    EXPECT_EQ(report.counters.has_value(), gpu);
    EXPECT_THAT(report.to_string(), HasSubstr(gpu ? "ok in the emulator" : "ok on the device"));
    EXPECT_FALSE(report.registers);
  }
}

TEST(Check, TolerancesFollowTheTypeAndCanBeSet) {
  const Target cpu("cpu");
  const Array x = Array::from_values({2, 1}, f32, {100, 1});
  const auto off_by = [&](float amount, const CheckOptions& options = {}) {
    return driver::check_edited(row_sums(cpu, 2, 1), cpu, {x}, options,
                                storing([=](const Expr& value) { return value + amount; }));
  };
  EXPECT_THAT(off_by(1e-5F), IsClean());
  EXPECT_THAT(off_by(1e-4F), Reports(Kind::wrong_result, {"y[1]", "1 of 2"}));
  EXPECT_THAT(off_by(1e-4F, {.absolute_tolerance = 1e-3}), IsClean());
  EXPECT_THAT(off_by(0.5F), Reports(Kind::wrong_result, {"the reference gives 100", "2 of 2"}));
  EXPECT_THAT(off_by(NAN), Reports(Kind::wrong_result, {"is nan"}));
  EXPECT_THAT(off_by(1e-4F, {.absolute_tolerance = 0}), Reports(Kind::wrong_result, {"y[1]"}));
  EXPECT_THAT(off_by(0.5F, {.relative_tolerance = 2}), IsClean());
  EXPECT_GE(off_by(0.5F).error, 0.005);
  const CheckReport unjudged = off_by(0.5F, {.compare = false});
  EXPECT_TRUE(unjudged.ok);
  EXPECT_FALSE(unjudged.error);
}

TEST(Check, InfinityAndNanAgreeWithThemselves) {
  const Array x = Array::from_values({3, 2}, f16, {60000, 60000, NAN, 1, -INFINITY, 1});
  const CheckReport report = check(row_sums("cpu", 3, 2, f16), "cpu", {x});
  EXPECT_THAT(report, IsClean());
  EXPECT_EQ(report.error, 0);
}

TEST(Check, AFloatScalarTakesAnyValueAndASizeOnlyAWholeOne) {
  const Var n("n");
  const Var least("least", f32);
  const Tensor x = placeholder("x", {n}, f32);
  const Tensor y = compute("y", {n}, [&](const Var& i) { return max(x(i), least); });
  const Operator op{Schedule({y}), {x, least, y}};
  EXPECT_TRUE(check(op, "cpu", {}, {.sizes = {{"n", 3}, {"least", -HUGE_VAL}}}).ok);
  const auto with_a_fraction = [&] { check(op, "cpu", {}, {.sizes = {{"n", 2.5}, {"least", 0}}}); };
  EXPECT_THAT(with_a_fraction, ThrowsMessage<InputError>(HasSubstr("n must be an integer")));
}

TEST(Check, IntegersMustBeExactBeyondWhatADoubleHolds) {
  const Array x = Array::from_values({1, 1}, i64, {0x1p60});
  EXPECT_THAT(driver::check_edited(row_sums("cpu", 1, 1, i64), "cpu", {x}, {},
                                   storing([](const Expr& value) { return value | 1; })),
              Reports(Kind::wrong_result, {"1152921504606846977"}));
}

TEST(Check, OutputThatTheCpuNeverWritesIsUnstable) {
  const CheckReport report = check(from_ir("output y: f32[2] kernel k { y[0] = 1.0 }"), "cpu");
  EXPECT_THAT(report, Reports(Kind::unstable_result, {"y[1]"}));
  EXPECT_FALSE(report.error);
}

TEST(Check, TextThatWouldCrashTheCpuIsStoppedInTheEmulator) {
  if (gpu_targets().empty()) GTEST_SKIP() << "the emulator needs a GPU back end";
  const std::string text = "output y: i32[8] kernel k grid(8) { y[block_x * ?] = 1 }";
  EXPECT_EQ(check(from_ir(filled(text, "?", "1")), "cpu").ran_on, CheckReport::RanOn::device);
  const CheckReport report = check(from_ir(filled(text, "?", "100000000")), "cpu");
  EXPECT_THAT(report, Reports(Kind::out_of_range, {"y[100000000]"}));
  EXPECT_EQ(report.ran_on, CheckReport::RanOn::emulator);
}

TEST(TextOnTheCpu, StrayAccessTouchesNoMemoryAndThrows) {
  const std::string text = R"(input at: i64[1] output y: f32[n] strides(step)
    temporary t: f32[n]
    kernel k { scratch s: f32[n]  local r: f32[8]  let i = index(at[0])  ? })";
  for (const char* access :
       {"y[i * step] = 1.0", "y[0] = y[i * step]", "t[i] = 1.0", "s[i] = 1.0", "y[0] = r[i]",
        "vectorized for v in 0..4 { t[i + v if i + v != 7] = 1.0 }", "t[ramp(i, -1, 4)] = 1.0",
        "t[ramp(0, 1, 2) * i] = 1.0"}) {
    const Kernel kernel = compile(from_ir(filled(text, "?", access)), "cpu", {.verify = true});
    std::vector<float> memory(8);
    const Array y = Array::view(&memory.back(), {8}, f32, {}, {-1});
    EXPECT_NO_THROW(kernel(Array::from_values({1}, i64, {3}), y)) << access;
    for (const double at : {8.0, -1.0, 0x1p40}) {
      EXPECT_THAT([&] { kernel(Array::from_values({1}, i64, {at}), y); },
                  ThrowsMessage<InputError>(HasSubstr("index out of range")))
          << access << " at " << at;
    }
  }
}

TEST(TextOnTheCpu, OnlyTensorsThatNameNoStridesMustBeRowMajor) {
  const Kernel kernel = compile(from_ir(R"(input x: f32[2, 2] output y: f32[2] strides(step)
    kernel k { y[0] = x[1]  y[step] = x[2] })"),
                                "cpu");
  std::vector<float> in{1, 2, 3, 4};
  std::vector<float> out(3);
  const Array y = Array::view(out.data(), {2}, f32, {}, {2});
  kernel(Array::view(in.data(), {2, 2}, f32), y);
  EXPECT_THAT(out, ElementsAre(2, 0, 3));
  EXPECT_THAT([&] { kernel(Array::view(in.data(), {2, 2}, f32, {}, {1, 2}), y); },
              ThrowsMessage<InputError>(HasSubstr("row-major")));
}

TEST(TextOnTheCpu, FalseAlignmentIsHarmless) {
  const Kernel kernel = compile(from_ir(R"(input x: f32[9] align 32 output y: f32[8]
    kernel k { y[ramp(0, 1, 8)] = x[ramp(1, 1, 8) align 32] })"),
                                "cpu");
  const Array y({8}, f32);
  kernel(Array::from_values({9}, f32, {0, 1, 2, 3, 4, 5, 6, 7, 8}), y);
  EXPECT_THAT(y.values(), ElementsAre(1, 2, 3, 4, 5, 6, 7, 8));
}

TEST(TextOnTheCpu, OperationsOfOtherTargetsAreRefused) {
  for (const char* body : {"@llvm.trap()", "y[0] = @memset<i32>(1, 2, 3)",
                           "y[0] = shuffle_xor(y[0], 1)", "y[0] = warp_reduce(add, y[0])"}) {
    const Operator op = from_ir(filled("output y: i32[1] kernel k { ? }", "?", body));
    EXPECT_THROW(compile(op, "cpu")(Array({1}, i32)), InputError) << body;
  }
}

TEST(Check, GeneratedInputsFollowTheSeedAndKeepIndicesInRange) {
  const Var scale("scale", f32);
  const Tensor table = placeholder("table", {5}, f32);
  const Tensor at = placeholder("at", {50}, i32);
  const Tensor y = compute("y", {50}, [&](const Var& i) { return table(at(i)) * scale; });
  const Operator op(Schedule({y}), {table, at, scale, y});
  const auto values = [&](std::uint64_t seed) {
    const CheckReport report = check(op, "cpu", {}, {.sizes = {{"scale", 0.5}}, .seed = seed});
    EXPECT_THAT(report, IsClean());
    return report.outputs.at(0).values();
  };
  EXPECT_EQ(values(7), values(7));
  EXPECT_NE(values(7), values(8));
  EXPECT_THAT([&] { check(op, "cpu"); }, ThrowsMessage<InputError>(HasSubstr("value for scale")));
}

TEST(Check, BadArgumentsAreErrorsNotFaults) {
  const Array x({2, 4}, f32);
  EXPECT_THROW(check(row_sums("cpu", 2, 3), "cpu", {x}), InputError);
  EXPECT_THROW(check(row_sums("cpu", 2, 4), "cpu", {x, x, x}), InputError);
  EXPECT_THROW(check(row_sums("cpu", 2, 4), "cpu", {x, 1.5}), InputError);
}

}  // namespace
}  // namespace warpfold
