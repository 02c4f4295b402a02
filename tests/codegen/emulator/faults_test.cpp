// Each fault is planted at the "?" of a kernel, and has a twin in which it is corrected.
#include <set>

#include "tests/codegen/emulator/gpu_test.h"

namespace warpfold {
namespace {

using Kind = Fault::Kind;
using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Planted : public GpuTest {
 protected:
  /// Returns the report on the faulty kernel.
  CheckReport plant(const std::string& text, const std::string& wrong, const std::string& right,
                    const std::vector<Argument>& inputs = {},
                    const CheckOptions& options = emulated) const {
    const std::string twin = sized(filled(text, "?", right));
    EXPECT_THAT(check_as_written(twin, target, inputs, options), IsClean());
    return check_as_written(sized(filled(text, "?", wrong)), target, inputs, options, twin);
  }
};
INSTANTIATE_ON_GPUS(Planted, "");

const std::string x_and_y = "input x: i32[128] align 16 output y: i32[128] align 16\n";

TEST_P(Planted, ReadOfSharedMemoryWithoutABarrier) {
  const std::string text = x_and_y + R"(kernel reverse threads(128) {
    shared s: i32[128]
    s[thread_x] = x[thread_x]
    ?
    y[thread_x] = s[127 - thread_x] })";
  EXPECT_THAT(plant(text, "", "barrier"),
              Reports(Kind::race, {"in kernel reverse", " s[", "`s[thread_x] = x[thread_x]`",
                                   "`y[thread_x] = s[127 - thread_x]`", "no barrier"}));
}

TEST_P(Planted, SharedMemoryOverwrittenBeforeItIsRead) {
  const std::string text = R"(input x: i32[128] output y: i32[384] kernel k threads(128) {
    shared s: i32[128]
    for round in 0..3 {
      s[thread_x] = x[thread_x] + i32(round)
      barrier
      y[round * 128 + thread_x] = s[thread_x ^ 64]
      ?
    } })";
  EXPECT_THAT(plant(text, "", "barrier"), Reports(Kind::race, {" s["}));
}

TEST_P(Planted, LanesOfOneWarpRaceToo) {
  const std::string text = x_and_y + R"(kernel k threads(128) {
    shared s: i32[128]
    s[thread_x] = x[thread_x]
    barrier
    let other = s[thread_x & 126]
    ?
    s[thread_x if thread_x == 6] = i32(0)
    barrier
    y[thread_x] = other + s[127 - thread_x] })";
  EXPECT_THAT(plant(text, "", "barrier"), Reports(Kind::race, {"s[6]", "thread 6 ", "thread 7 "}));
}

TEST_P(Planted, TwoThreadsStoreOneElement) {
  const std::string text = R"(output y: i32[1]
    kernel k threads(128) { y[0 if thread_x ? 99] = i32(thread_x) })";
  EXPECT_THAT(plant(text, ">=", "=="), Reports(Kind::race, {"writes y[0]", "writes it"}));
}

TEST_P(Planted, SeedsChangeWhichWarpRunsLast) {
  std::set<int> last_warps;
  for (CheckOptions options = emulated; options.seed < 8; ++options.seed) {
    const CheckReport report =
        as_written("output y: i32[1] kernel k threads(512) { y[0] = i32(thread_x) }", {}, options);
    EXPECT_THAT(report, Reports(Kind::race));
    last_warps.insert(static_cast<int>(report.outputs.at(0).values()[0]) / warp);
  }
  EXPECT_GT(last_warps.size(), 2);
}

TEST_P(Planted, LoadThatTheOptimiserHoistsOutOfItsGuardIsNoRace) {
  const std::string text = x_and_y + R"(kernel k threads(128) {
    shared s: i32[128]
    s[thread_x] = x[thread_x]
    for i in 0..index(x[0] & 3) + 1 { y[thread_x] = s[5 if thread_x == ?] + i32(i) } })";
  EXPECT_THAT(plant(text, "70", "5"), testing::Not(IsClean()));
}

TEST_P(Planted, TwoBlocksStoreOneElement) {
  const std::string text = x_and_y + R"(kernel k grid(2) threads(65) {
    let i = block_x * 64 + thread_x
    y[i if i < 128 ?] = x[i if i < 128] })";
  EXPECT_THAT(plant(text, "", "&& thread_x < 64"),
              Reports(Kind::race, {"y[64]", "thread 64 of block 0", "thread 0 of block 1"}));
}

TEST_P(Planted, BlockReadsWhatAnotherWritesInTheSameKernel) {
  const std::string text = x_and_y + R"(temporary t: i32[128]
    kernel k grid(2) threads(64) {
      t[block_x * 64 + thread_x] = x[thread_x]
      ?
      y[block_x * 64 + thread_x] = t[127 - block_x * 64 - thread_x] })";
  EXPECT_THAT(as_written(filled(text, "?", "} kernel second grid(2) threads(64) {")), IsClean());
  EXPECT_THAT(as_written(filled(text, "?", "barrier")),
              Reports(Kind::race, {" t[", "blocks run in any order"}));
}

TEST_P(Planted, AnyThreadMaySetTheErrorWord) {
  const std::string text = x_and_y + R"(error_word error: i32[1]
    kernel k threads(128) { error[0] = 1  y[thread_x] = x[thread_x] })";
  EXPECT_THAT(as_written(text), Reports(Kind::out_of_range, {"said so in its error word"}));
}

TEST_P(Planted, GlobalAccessOutOfRange) {
  const std::string read = x_and_y + "kernel k threads(128) { y[thread_x] = x[?] }";
  EXPECT_THAT(plant(read, "thread_x + 1", "thread_x"),
              Reports(Kind::out_of_range, {"thread 127 of block 0 reads x[128]", "[128]",
                                           "`y[thread_x] = x[thread_x + 1]`"}));
  const std::string write = x_and_y + "kernel k threads(128) { y[?] = x[thread_x] }";
  EXPECT_THAT(plant(write, "thread_x - 1", "thread_x"),
              Reports(Kind::out_of_range, {"thread 0 of block 0 writes y[-1]"}));
}

TEST_P(Planted, FaultInAVeryDeepStatementIsQuoted) {
  std::string text = "input x: f32[2] output y: f32[1] kernel k { let a = x[0]  y[1] = a";
  for (int i = 0; i < 990; ++i) text += " - a";
  EXPECT_THAT(as_written(text + "}"), Reports(Kind::out_of_range, {"`y[1] = a - a", "...`"}));
}

TEST_P(Planted, VectorHangsOverTheEnd) {
  const std::string text = R"(input x: f32[?] align 16 output y: f32[8] align 16
    kernel k threads(2) { y[ramp(thread_x * 4, 1, 4)] = x[ramp(thread_x * 4, 1, 4) align 16] })";
  EXPECT_THAT(through_passes(filled(text, "?", "8")), IsClean());
  EXPECT_THAT(through_passes(filled(text, "?", "7")), Reports(Kind::out_of_range, {"x[7]"}));
}

TEST_P(Planted, WildAddressDoesNotCrash) {
  const std::string text = "input at: i64[1] output y: i32[1] kernel k { y[index(at[0])] = 1 }";
  for (const double at : {0x1p40, -0x1p52, 0x1p60}) {
    const Array far = Array::from_values({1}, i64, {at});
    EXPECT_THAT(as_written(text, {far}), Reports(Kind::out_of_range)) << at;
  }
}

TEST_P(Planted, SharedAccessOutOfRange) {
  const std::string text = x_and_y + R"(kernel k threads(128) {
    shared s: i32[128]
    s[thread_x] = x[thread_x]
    barrier
    y[thread_x] = s[?] })";
  EXPECT_THAT(plant(text, "128 - thread_x", "127 - thread_x"),
              Reports(Kind::out_of_range, {"thread 0 of block 0 reads s[128]"}));
  EXPECT_THAT(plant(text, "128", "127"), Reports(Kind::out_of_range, {"s[128]"}));
}

TEST_P(Planted, LocalAccessOutOfRange) {
  const std::string text = x_and_y + R"(kernel k threads(128) {
    local r: i32[4]
    r[ramp(0, 1, 4)] = broadcast(x[thread_x], 4)
    ?
    y[thread_x] = r[3] })";
  EXPECT_THAT(
      plant(text, "r[4] = 1", "r[3] = 1"),
      Reports(Kind::out_of_range, {"accesses r[4] in `r[4] = 1` (statement 2)", "shape [4]"}));
  EXPECT_THAT(plant(text, "for i in 0..5 { r[3] = r[i] }", "for i in 0..4 { r[3] = r[i] }"),
              Reports(Kind::out_of_range, {"r[4] in `r[3] = r[i]` (statement 3)"}));
  EXPECT_THAT(plant(text, "r[ramp(thread_x & 3, 1, 2)] = 1", "r[ramp(thread_x & 2, 1, 2)] = 1"),
              Reports(Kind::out_of_range, {"r[4]", "31 more"}));
}

TEST_P(Planted, MisalignedVector) {
  const std::string text = R"(input x: f32[12] align 16 output y: f32[8] align 16
    kernel k threads(2) {
      y[ramp(thread_x * 4, 1, 4) align 16] = x[ramp(thread_x * 4 + ?, 1, 4) align 16] })";
  if (target.info().kind == "rocm") {
    EXPECT_THAT(plant(text, "1", "4"), IsClean()) << "AMD's chips load from any address";
    return;
  }
  EXPECT_THAT(plant(text, "1", "4"), Reports(Kind::misaligned, {"reads x[1]", "16 bytes"}));
}

TEST_P(Planted, SharedMemoryThatAnEarlierBlockWroteIsUninitialised) {
  const std::string text = x_and_y + R"(kernel k grid(2) threads(64) {
    shared s: i32[64]
    s[thread_x if ?] = x[thread_x]
    barrier
    y[block_x * 64 + thread_x] = s[63 - thread_x] })";
  EXPECT_THAT(plant(text, "block_x == 0 || thread_x != 9", "true"),
              Reports(Kind::uninitialized, {"thread 54 of block 1 reads s[9]"}));
}

TEST_P(Planted, UninitialisedWorkspace) {
  const std::string text = x_and_y + R"(temporary t: i32[128]
    kernel first threads(128) { t[thread_x if thread_x < ?] = x[thread_x] }
    kernel second threads(128) { y[thread_x] = t[thread_x] })";
  EXPECT_THAT(plant(text, "127", "128"),
              Reports(Kind::uninitialized, {"in kernel second", "thread 127 ", "t[127]"}));
}

TEST_P(Planted, AccumulatorThatIsNeverCleared) {
  const std::string text = R"(input x: i32[n] output y: i32[1]
    kernel k { local sum: i32[1]  ?  for i in 0..n { sum[0] = sum[0] + x[i] }  y[0] = sum[0] })";
  const Array x = Array::from_values({3}, i32, {1, 2, 3});
  EXPECT_THAT(plant(text, "", "sum[0] = 0", {x}), Reports(Kind::unstable_result, {"y[0]"}));
}

TEST_P(Planted, OutputElementThatIsNeverWritten) {
  const std::string text = R"(output y: i32[4, 25]
    kernel k threads(100) { y[thread_x if thread_x != ?] = i32(thread_x) })";
  EXPECT_THAT(plant(text, "53", "100"), Reports(Kind::unwritten_output, {"y[2, 3]"}));
}

TEST_P(Planted, StoreToAnInput) {
  const Array x = Array::from_values({1}, i32, {7});
  const CheckReport report =
      driver::check_edited(from_ir("input x: i32[1] output y: i32[1] kernel k { y[0] = x[0] + 1 }"),
                           target, {x}, emulated, [](ir::Program& program) {
                             program.functions[0].body.emplace_back(
                                 ir::Store{program.parameters[0].buffer, 0, ir::constant(i32, 9)});
                           });
  EXPECT_THAT(report, Reports(Kind::store_to_input, {"writes x[0]", "x is an input"}));
  EXPECT_THAT(x.values(), Each(7));
}

TEST_P(Planted, StoreIntoTheGapOfAView) {
  const std::string text = R"(output y: i32[4, 3] strides(down, across)
    kernel k threads(16) {
      y[(thread_x >> 2) * down + (thread_x & 3) * across if (thread_x & 3) < 3 || ?] = 1 })";
  std::vector<std::int32_t> memory(40);
  for (const std::int64_t down : {5, -5}) {
    const Array y = Array::view(&memory[16], {4, 3}, i32, {}, {down, 1});
    EXPECT_THAT(plant(text, "thread_x == 7", "false", {y}),
                Reports(Kind::out_of_range, {"writes y[", "gap"}));
  }
}

TEST_P(Planted, BarrierThatSomeThreadsSkip) {
  const std::string text = x_and_y + R"(kernel k threads(128) {
    if ? < 64 { barrier }
    y[thread_x] = x[thread_x] })";
  EXPECT_THAT(plant(text, "thread_x", "block_x"),
              Reports(Kind::divergent_barrier, {"thread 0 of", "thread 64 has finished"}));
}

TEST_P(Planted, ThreadsAtDifferentBarriers) {
  const std::string text = x_and_y + R"(kernel k threads(128) {
    for i in 0..(? >> 6) + 1 { y[thread_x] = x[i]  barrier }
    y[thread_x] = y[thread_x] + 1
    barrier })";
  EXPECT_THAT(plant(text, "thread_x", "block_x"),
              Reports(Kind::divergent_barrier, {"thread 64 waits in"}));
}

TEST_P(Planted, ShuffleThatSomeLanesSkip) {
  const std::string text = x_and_y + R"(kernel k threads(128) {
    y[thread_x] = 0
    if thread_x < ? { y[thread_x] = shuffle_xor(x[thread_x], 1) } })";
  const char* absent =
      target.info().kind == "rocm" ? "thread 4 is switched off" : "thread 4 has finished";
  EXPECT_THAT(plant(text, "4", "$W"),
              Reports(Kind::divergent_shuffle, {"`y[thread_x] = ", absent}));
}

TEST_P(Planted, ResultThatDependsOnAnAbsentLane) {
  // A maximum or a minimum would hide an undefined value that happened to lie on the wrong side.
  for (const std::string type : {"f32", "i32"}) {
    for (const char* combine : {"max", "min"}) {
      const std::string text = fmt::format(
          R"(input x: {0}[5] output y: {0}[5]
          kernel k threads(5) {{
            let own = x[thread_x]
            let other = shuffle_xor(own, 1)
            y[thread_x] = {1}(own, ?) }})",
          type, combine);
      EXPECT_THAT(plant(text, "other", "select(thread_x < 4, other, own)"),
                  Reports(Kind::unstable_result, {"y[4]", "1 of 5", "absent lane"}));
    }
  }
}

TEST_P(Planted, ThreadsThatPadABlockAreAbsentToo) {
  const std::string text = R"(input x: f32[5] output y: f32[5]
    kernel k threads(5) {
      let own = x[thread_x]
      let other = SHUFFLE
      y[thread_x] = COMBINE(own, select(?, other, own)) })";
  for (const auto& [shuffle, combine] :
       {std::pair("shuffle_xor(own, 1)", "max"), std::pair("shuffle_down(own, 1)", "min"),
        std::pair("shuffle_index(own, i32(thread_x) + 1)", "max")}) {
    const std::string kernel = filled(filled(text, "SHUFFLE", shuffle), "COMBINE", combine);
    EXPECT_THAT(through_passes(filled(kernel, "?", "thread_x < 4")), IsClean());
    EXPECT_THAT(through_passes(filled(kernel, "?", "true")),
                Reports(Kind::unstable_result, {"y[4]", "1 of 5", "absent lane"}));
  }
}

TEST_P(Planted, ConstantIndexOutsideALocalBufferSurvivesThePasses) {
  const std::string text = R"(input x: i32[4] output y: i32[1]
    kernel k { local r: i32[4]  unrolled for i in 0..4 { r[i] = x[i] }  y[0] = r[?] })";
  EXPECT_THAT(through_passes(filled(text, "?", "3")), IsClean());
  EXPECT_THAT(through_passes(filled(text, "?", "4")), Reports(Kind::out_of_range, {"r[4]"}));
  EXPECT_THAT(through_passes(filled(text, "?", "-1")), Reports(Kind::out_of_range, {"r[-1]"}));
}

TEST_P(Planted, ResultThatDependsOnALanePastTheEndOfTheWarp) {
  const std::string text = R"(input x: f32[$W] output y: f32[$W]
    kernel k threads($W) { y[thread_x] = x[thread_x] + select(?, SHUFFLE, 0.0) })";
  for (const auto& [shuffle, inside] :
       {std::pair("shuffle_down(x[thread_x], 1)", "thread_x + 1 < $W"),
        std::pair("shuffle_up(x[thread_x], 2)", "thread_x >= 2"),
        std::pair("shuffle_index(x[thread_x], i32(thread_x) + 3)", "thread_x + 3 < $W")}) {
    const std::string kernel = filled(text, "SHUFFLE", shuffle);
    EXPECT_THAT(through_passes(filled(kernel, "?", inside)), IsClean());
    EXPECT_THAT(through_passes(filled(kernel, "?", "true")), Reports(Kind::unstable_result));
  }
}

TEST_P(Planted, LoopThatNeverEnds) {
  const std::string text = R"(input x: i32[1] output y: i32[$W]
    kernel k threads($W) {
      y[thread_x] = 1
      for i in 0..? { y[thread_x] = shuffle_xor(y[thread_x], 1) * x[0] } })";
  CheckOptions options = emulated;
  options.loop_limit = 50'000;
  EXPECT_THAT(plant(text, "0x1000000000000000", "600", {}, options),
              Reports(Kind::runaway, {"still looping"}));
  // The fibers that were abandoned do not harm the next run.
  EXPECT_THAT(as_written(filled(text, "?", "2")), IsClean());
}

TEST_P(Planted, DivisionThatWouldTrapOnTheHost) {
  const std::string text = R"(input a: i32[3] input b: i32[3] output y: i32[3]
    kernel k threads(3) { y[thread_x] = trunc_div(a[thread_x], b[thread_x]) })";
  const Array a = Array::from_values({3}, i32, {1, -0x1p31, 7});
  const Array b = Array::from_values({3}, i32, {0, -1, -2});
  EXPECT_EQ(as_written(text, {a, b}).outputs.at(0).values().at(2), -3);
}

TEST_P(Planted, TheQuickModeThrowsInPlaceOfCrashing) {
  const Kernel kernel = compile(from_ir("input at: i32[1] output y: i32[4] kernel k threads(4) { "
                                        "y[thread_x + index(at[0])] = 5 }"),
                                target, {.emulate = true});
  const Array y({4}, i32);
  EXPECT_THAT([&] { kernel(Array::from_values({1}, i32, {1e9}), y); },
              ThrowsMessage<Error>(HasSubstr("writes y[1000000000]")));
  kernel(Array::from_values({1}, i32, {0}), y);
  EXPECT_THAT(y.values(), Each(5));
}

}  // namespace
}  // namespace warpfold
