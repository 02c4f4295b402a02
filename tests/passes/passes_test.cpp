// Each pass, before and after, for an imaginary GPU with four lanes.
#include <gmock/gmock.h>

#include <algorithm>

#include "ir/text.h"
#include "ir/verify.h"
#include "passes/pipeline.h"
#include "warpfold/error.h"

namespace warpfold::passes {
namespace {

using testing::HasSubstr;

class Passes : public testing::Test {
 protected:
  static ir::Program parse(const std::string& kernel) {
    return ir::parse_program(
        "warpfold ir 1\ninput x: f32[n] align 16\noutput y: f32[n] align 16\n"
        "output z: i32[n]\nkernel k " +
        kernel);
  }

  std::string run(std::string_view name, const std::string& kernel) const {
    const auto pass = std::ranges::find(pipeline(), name, &Pass::name);
    const ir::Program result = run_pass(*pass, parse(kernel), target, rules);
    ir::verify(result);
    return ir::to_text(result);
  }

  void expect(std::string_view name, const std::string& before, const std::string& after) const {
    EXPECT_EQ(run(name, before), ir::to_text(parse(after)));
  }

  // For a pass that leaves its index arithmetic to the simplifier.
  void expect_simplified(std::string_view name, const std::string& before,
                         const std::string& after) const {
    const std::string text = run(name, before);
    expect("simplify", text.substr(text.find("kernel k ") + 9), after);
  }

  void expect_refusal(std::string_view name, const std::string& kernel, const char* message) const {
    EXPECT_THAT([&] { run(name, kernel); }, testing::ThrowsMessage<InputError>(HasSubstr(message)));
  }

  ir::TargetInfo target{
      .name = "toy", .gpu = true, .warp_size = 4, .max_threads = 64, .shared_bytes = 256};
  ir::IntrinsicRules rules;
};

TEST_F(Passes, SimplifyUsesTheRangesOfLoopsAndBranches) {
  expect("simplify", R"(threads(4) {
      for once in 0..1 { for i in 0..8 { if i < 5 { y[(i * 4 + thread_x) / 4 + once] = x[i if i < 6] } } }
      if thread_x < 4 { if n > 2 { y[0] = 0.0 } }
      if n > 2 { y[1] = 0.0 }
    })",
         R"(threads(4) {
      for i in 0..5 { y[i] = x[i] }
      if 3 <= n { y[0] = 0.0; y[1] = 0.0 }
    })");
}

TEST_F(Passes, PartitionLoopsFreesTheMiddleOfGuards) {
  expect_simplified("partition_loops", "{ for i in 0..10 { y[i] = x[i - 1 if 1 <= i && i < 9] } }",
                    "{ y[0] = 0.0; for i in 1..9 { y[i] = x[i - 1] } y[9] = 0.0 }");
  target.gpu = false;
  expect_simplified("partition_loops",
                    "grid(3) { vectorized for v in 0..4 { if block_x * 4 + v < 10 { y[block_x * 4 "
                    "+ v] = 0.0 } } }",
                    R"(grid(3) {
      if block_x < 2 { vectorized for v in 0..4 { y[block_x * 4 + v] = 0.0 } }
      else { vectorized for v in 0..2 { y[v + 8] = 0.0 } }
    })");
}

TEST_F(Passes, OnlyFastMathContractsAndItStopsAtANamedValue) {
  const std::string written = "{ y[1] = x[2] - x[0] * x[1] }";
  expect("contract_multiply_adds", written, written);
  target.math = Math::fast;
  expect("contract_multiply_adds",
         "{ let p = x[0] * x[1]; y[0] = p + x[2]; y[1] = x[2] - x[0] * x[1] }",
         "{ let p = x[0] * x[1]; y[0] = p + x[2]; y[1] = fma(-x[0], x[1], x[2]) }");
}

TEST_F(Passes, BarriersSeparateWritesFromReadsAcrossIterationsToo) {
  expect("place_barriers",
         "threads(8) { shared s: f32[8]; for i in 0..n { s[thread_x] = x[i]; y[thread_x] = s[7 - "
         "thread_x] } }",
         "threads(8) { shared s: f32[8]; for i in 0..n { barrier; s[thread_x] = x[i]; barrier; "
         "y[thread_x] = s[7 - thread_x] } }");
  const std::string enough =
      "threads(8) { shared s: f32[8]; for i in 0..n { s[thread_x] = x[i]; barrier; y[thread_x] = "
      "s[0]; barrier } }";
  expect("place_barriers", enough, enough);
}

TEST_F(Passes, AStagedBufferNeedsOneBarrierAnIteration) {
  const auto loop = [](const std::string& first, const std::string& between) {
    return "threads(8) { shared s: f32[24]; for i in 0..n { " + first +
           "s[i % 3 * 8 + thread_x] = x[i]; " + between + "y[thread_x] = s[i % 3 * 8] } }";
  };
  expect("place_barriers", loop("stage i of 3 in s; ", ""), loop("", "barrier; "));
  for (const char* no_promise : {"", "stage 0 of 3 in s; "}) {
    expect("place_barriers", loop(no_promise, ""), loop("barrier; ", "barrier; "));
  }
  EXPECT_THAT([&] { parse(loop("stage i of 5 in s; ", "")); },
              testing::ThrowsMessage<InputError>(HasSubstr("equal parts of a shared buffer")));
}

TEST_F(Passes, ConfinementTestsOnlyTheAccessesThatMayStray) {
  EXPECT_THAT(run("confine_accesses", "{ for i in 0..n { y[i] = x[i] } }"),
              testing::Not(HasSubstr("error")));
  EXPECT_THAT(run("confine_accesses", "{ for i in 0..n { y[i] = x[i + 1] } }"),
              HasSubstr("error_word"));
}

std::string allreduce_of(const std::string& threads, const std::string& symmetry) {
  return "threads(" + threads +
         ") { let v = x[thread_x]; let sum = allreduce(v) over(thread_x) identity(0.0) " +
         symmetry + "(a; b -> a + b); y[thread_x] = sum }";
}

TEST_F(Passes, ASymmetricAllreduceIsAButterflyAndOneExchange) {
  expect_simplified("lower_thread_allreduce", allreduce_of("8", "bitwise"), R"(threads(8) {
      shared pieces: f32[2] align 16
      let v = x[thread_x]
      let v'1 = shuffle_xor(v, 1); let v'2 = v + v'1
      let v'3 = shuffle_xor(v'2, 3); let v'4 = v'2 + v'3
      if thread_x % 4 < 1 { pieces[thread_x / 4] = v'4 }
      barrier
      let v'5 = pieces[0]; let v'6 = pieces[1]; let v'7 = v'5 + v'6
      let sum = v'7
      y[thread_x] = sum
    })");
}

TEST_F(Passes, AnyOtherAllreduceShufflesDownAndBroadcasts) {
  expect_simplified("lower_thread_allreduce", allreduce_of("3", "commutative"), R"(threads(3) {
      let v = x[thread_x]
      let v'1 = shuffle_down(v, 1); let v'2 = v + v'1; let v'3 = select(thread_x < 2, v'2, v)
      let v'4 = shuffle_down(v'3, 2); let v'5 = v'3 + v'4; let v'6 = select(thread_x < 1, v'5, v'3)
      let v'7 = shuffle_index(v'6, 0)
      let sum = v'7
      y[thread_x] = sum
    })");
}

TEST_F(Passes, AWholeWarpUsesTheTargetsOwnReduction) {
  target.warp_reductions = {{ir::Op::add, f32}};
  expect("lower_thread_allreduce", allreduce_of("4", "bitwise"),
         "threads(4) { let v = x[thread_x]; let v'1 = warp_reduce(add, v); let sum = v'1; "
         "y[thread_x] = sum }");
  EXPECT_THAT(run("lower_thread_allreduce", allreduce_of("2, 2", "bitwise")),
              HasSubstr("shuffle_xor"));
}

TEST_F(Passes, AScanShufflesUp) {
  expect_simplified("lower_thread_scan", R"(threads(2) {
      let v = x[thread_x]
      let before; all = scan(v) over(thread_x) identity(0.0) ordered(a; b -> a + b)
      y[thread_x] = before / all
    })",
                    R"(threads(2) {
      let v = x[thread_x]
      let v'1 = shuffle_up(v, 1); let v'2 = select(1 <= thread_x, v'1, 0.0); let v'3 = v'2 + v
      let v'4 = shuffle_up(v'3, 1); let v'5 = select(1 <= thread_x, v'4, 0.0)
      let v'6 = shuffle_index(v'3, 1)
      let before = v'5; let all = v'6
      y[thread_x] = before / all
    })");
}

TEST_F(Passes, UnrollCopiesTheBodyWithinALimit) {
  expect("unroll", "{ unrolled for i in 1..3 { let v = x[i]; y[i] = v } }",
         "{ let v = x[1]; y[1] = v; let v'1 = x[2]; y[2] = v'1 }");
  expect_refusal("unroll",
                 "{ unrolled for i in 0..9999 { unrolled for j in 0..9999 { y[j] = 0.0 } } }",
                 "unroll only the inner");
  expect_refusal("unroll", "{ unrolled for i in 0..n { y[i] = 0.0 } }", "not a constant");
}

TEST_F(Passes, VectorizeMakesRampsMasksAndAlignments) {
  expect("vectorize",
         "grid(9) { vectorized for v in 0..4 { if v < n && block_x < n { y[block_x * 4 + v] = "
         "x[block_x * 4 + v + 2] * x[v * 3] } } }",
         R"(grid(9) {
      let mask = ramp(0, 1, 4) < n
      if block_x < n {
        y[ramp(block_x * 4, 1, 4) if mask align 16] = x[ramp(block_x * 4 + 2, 1, 4) if mask align 8] * x[ramp(0, 3, 4) if mask]
      }
    })");
  expect_refusal("vectorize", "{ vectorized for v in 0..4 { barrier } }", "threads meet there");
}

TEST_F(Passes, GroupLoadsSharesOneBranch) {
  expect(
      "group_loads", "{ local r: f32[2]; r[0] = x[0 if 8 < n]; r[1] = x[8 if 8 < n] }",
      "{ local r: f32[2]; if 8 < n { r[0] = x[0]; r[1] = x[8] } else { r[0] = 0.0; r[1] = 0.0 } }");
}

TEST_F(Passes, FlattenLaunchPadsABlockThatShuffles) {
  expect(
      "flatten_launch",
      "grid(5, n) threads(3, 2) { let v = shuffle_xor(x[block_y], 1); y[thread_y + thread_x] = v }",
      R"(grid(n * 5) threads(8) {
      let bx = block_x % 5; let by = block_x / 5
      let tx = thread_x % 6 % 3; let ty = thread_x % 6 / 3
      let v = shuffle_xor(x[by], 1)
      y[ty + tx if thread_x < 6] = v
    })");
}

TEST_F(Passes, IndicesNarrowOnlyOnProof) {
  expect("narrow_indices",
         "grid(n) threads(8) { y[block_x * 1024 + thread_x * 4 + 1] = x[thread_x / 3] }",
         R"(grid(n) threads(8) {
      y[block_x * 1024 + index(index32(thread_x) * 4) + 1] = x[index(index32(u32(index32(thread_x)) / 3))]
    })");
}

TEST_F(Passes, LegalizeSpellsOutWhatBackEndsLack) {
  expect("legalize", "{ z[0] = z[1] / 8 + (z[2] << z[3]); y[0] = f32(-f16(x[0])) }",
         "{ z[0] = (z[1] >> 3) + (z[2] << (z[3] & 31)); y[0] = f32(f16(-f32(f16(x[0])))) }");
}

TEST_F(Passes, CheckLimitsRefusesWhatTheTargetCannotHold) {
  const std::string fits = "threads(64) { shared s: f32[64]; y[0] = f32(f64(x[0])) }";
  expect("check_limits", fits, fits);
  expect_refusal("check_limits", "threads(65) {}", "toy allows 64");
  expect_refusal("check_limits", "{ shared s: f32[65] }", "260 bytes of shared memory");
  target.has_f64 = false;
  expect_refusal("check_limits", fits, "computes in f64");
}

TEST_F(Passes, LowerIntrinsicsAppliesTheTargetsRules) {
  rules = {
      [](const Expr& e) { return e->op == ir::Op::exp ? ir::call("toy_exp", f32, e->args) : e; },
      {ir::Call{"toy_wait"}}};
  expect("lower_intrinsics", "{ y[0] = exp(x[0]); barrier }",
         "{ y[0] = @toy_exp<f32>(x[0]); @toy_wait() }");
}

}  // namespace
}  // namespace warpfold::passes
