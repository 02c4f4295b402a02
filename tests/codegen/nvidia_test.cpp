// The cuda and nvptx back ends, judged by NVIDIA's own assembler.
#include <gmock/gmock.h>

#include "codegen/nvidia/chips.h"
#include "tests/codegen/against_cpu.h"
#include "tests/codegen/backend_harness.h"
#include "tests/codegen/lowered_programs.h"
#include "tests/support/environment.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::codegen::lowered {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

std::vector<std::string> built(std::vector<std::string> kinds) {
  std::erase_if(kinds, [](const std::string& kind) {
    return std::ranges::find(registrations(), kind, &Registration::kind)->backend == nullptr;
  });
  return kinds;
}

std::vector<std::string> all_chips() {
  std::vector<std::string> names;
  for (const nvidia::Chip& chip : nvidia::chips()) names.emplace_back(chip.arch);
  return names;
}

class Nvidia : public testing::TestWithParam<std::string> {
 protected:
  const Backend& backend = BackendHarness(GetParam(), "sm_90").backend;

  ir::TargetInfo chip(const std::string& arch) const { return backend.describe(arch, {}); }

  ir::Program program(const std::string& text, const ir::TargetInfo& target) const {
    return BackendHarness(GetParam(), target.arch).program(text);
  }

  std::string emit(const std::string& text, Format format,
                   const std::string& arch = "sm_90") const {
    return BackendHarness(GetParam(), arch).emit(text, format);
  }
};
class Cuda : public Nvidia {};

const auto elf = StartsWith("\177ELF");

TEST_P(Nvidia, EveryOperationOfEveryTypeAssembles) {
  // The quick choice has a chip from each side of every rule that asks about the chip.
  const std::vector<std::string> quick{"sm_75", "sm_100a"};
  for (const std::string& arch : test::is_full_run() ? all_chips() : quick) {
    for (const int lanes : {1, 2, 3, 16}) {
      if (!test::is_full_run() && lanes != (arch == quick[0] ? 1 : 2)) continue;
      if (lanes > 2 && arch != "sm_90") continue;
      EXPECT_THAT(emit(every_operation(chip(arch), lanes), Format::binary, arch), elf) << arch;
    }
  }
}

TEST_P(Nvidia, ExchangesAssembleOnEveryChip) {
  for (const std::string& arch : all_chips()) {
    EXPECT_THAT(emit(every_exchange(chip(arch)), Format::binary, arch), elf) << arch;
  }
}

TEST_P(Nvidia, EachExchangeIsOneInstructionOverTheWholeWarp) {
  const ir::TargetInfo target = chip("sm_100a");
  const std::string ptx = emit(every_exchange(target), Format::assembly, target.arch);
  for (const std::string mode : {"bfly", "up", "down", "idx"}) {
    EXPECT_EQ(occurrences(ptx, "shfl.sync." + mode), 4) << mode;
  }
  EXPECT_EQ(occurrences(ptx, "redux.sync."), target.warp_reductions.size());
  for (const std::string form : {"min.s32", "min.u32", "max.NaN.f32", "max.f32", "xor.b32"}) {
    EXPECT_THAT(ptx, HasSubstr("redux.sync." + form));
  }
  EXPECT_THAT(ptx, ContainsRegex(R"(\.maxntid 128)"));
  EXPECT_TRUE(chip("sm_75").warp_reductions.empty());
}

TEST_P(Nvidia, ClangAndLlvmKnowEveryExchange) {
  const ir::TargetInfo target = chip("sm_100a");
  EXPECT_THAT(backend.emit(program(every_exchange(target), target), target, Format::llvm),
              HasSubstr("llvm.nvvm.redux.sync"));
}

TEST_P(Nvidia, EveryOperationGivesWhatItDoesOnTheCpu) {
  expect_every_operation_as_on_cpu(GetParam() + ":sm_90", 4);
  for (const int lanes : test::is_full_run() ? std::vector{1, 2, 3, 16} : std::vector{1}) {
    expect_every_operation_as_on_cpu(GetParam() + ":sm_75", lanes);
  }
}

TEST_P(Nvidia, NarrowLocalsAreNotUnpackedInTheBranchThatLoadsThem) {
  const std::string ptx = emit(R"(
    input x: f16[n] align 16 output y: f32[n] align 16
    kernel k threads(32) {
      local r: f16[8]
      let all = thread_x * 8
      if all < n { r[ramp(0, 1, 8)] = x[ramp(all, 1, 8) align 16] } else { r[ramp(0, 1, 8)] = 0.0 }
      y[ramp(all, 1, 8) align 16] = f32(r[ramp(0, 1, 8)])
    })",
                               Format::assembly);
  // A label follows the load at once.
  EXPECT_THAT(ptx, ContainsRegex(R"(ld\.global\.nc\.v4[^;]*;\s*\$L)"));
}

TEST_P(Nvidia, APackedLocalIsReadBeforeItIsOverwritten) {
  const Operator op = Operator::from_ir(R"(warpfold ir 1
    input x: i8[8] align 16 output y: i8[8] align 16
    kernel k {
      local r: i8[8]
      r[ramp(0, 1, 8)] = x[ramp(0, 1, 8) align 8]
      r[ramp(0, 1, 8)] = r[ramp(7, -1, 8)]
      y[ramp(0, 1, 8) align 8] = r[ramp(0, 1, 8)] + r[1]
    })");
  const Array y({8}, i8);
  compile(op, GetParam() + ":sm_90", {.emulate = true})(
      Array::from_values({8}, i8, {1, -2, 3, -4, 5, -6, 10, -8}), y);
  EXPECT_EQ(y.values(), (std::vector<double>{2, 20, 4, 15, 6, 13, 8, 11}));
}

TEST_P(Nvidia, AccessesAreAsWideAsTheirAlignmentAllows) {
  const auto copy = [&](DType type, int alignment) {
    return emit(fmt::format(R"(
      input x: {0}[n] align 16 output y: {0}[n] align 16
      kernel k threads(32) {{
        let i = thread_x * {1} + {3}
        y[ramp(i, 1, {1}) if i < n align {2}] = x[ramp(i, 1, {1}) if i < n - 8 align {2}]
      }})",
                            type.name(), 32 / type.bytes(), alignment, alignment / type.bytes()),
                Format::assembly);
  };
  for (const DType type : {u8, f16, f32, f64}) {
    for (const int alignment : {16, 8}) {
      const std::string ptx = copy(type, alignment);
      EXPECT_EQ(occurrences(ptx, "ld.global.nc"), 32 / alignment) << ptx;
      EXPECT_EQ(occurrences(ptx, "st.global"), 32 / alignment) << ptx;
    }
  }
}

TEST_P(Nvidia, StoresUnderSiblingBranchesStayWide) {
  const Target target(GetParam() + ":sm_90");
  const Operator softmax = ops::softmax({Var("rows"), Var("columns")}, f32, -1, target);
  const std::string ptx = warpfold::emit(softmax, target, Format::assembly);
  EXPECT_GT(occurrences(ptx, "st.global.v"), 1);
  EXPECT_EQ(occurrences(ptx, "st.global"), occurrences(ptx, "st.global.v")) << ptx;
}

TEST_P(Nvidia, FastMathIsOneApproximationAndHalvesAreConvertedInPairs) {
  const std::string ptx = emit(R"(
    input x: f32[8] align 16 output y: f16[8] align 16 output z: bf16[8] align 16
    kernel k {
      let v = fast_reciprocal(fast_exp(x[ramp(0, 1, 8) align 16]))
      y[ramp(0, 1, 8) align 16] = f16(v)
      z[ramp(0, 1, 8) align 16] = bf16(v)
    })",
                               Format::assembly);
  EXPECT_EQ(occurrences(ptx, "ex2.approx.ftz.f32"), 8);
  EXPECT_EQ(occurrences(ptx, "rcp.approx.ftz.f32"), 8);
  EXPECT_EQ(occurrences(ptx, "cvt.rn.f16x2.f32"), 4);
  EXPECT_EQ(occurrences(ptx, "cvt.rn.bf16x2.f32"), 4);
}

TEST_P(Nvidia, ArithmeticIsNeitherContractedNorApproximated) {
  const std::string ptx = emit(R"(
    input x: f32[3] output y: f32[1]
    kernel k { y[0] = sqrt(x[0] * x[1] + x[2]) / x[0] })",
                               Format::assembly);
  // Without ".rn", ptxas would be free to fuse the pair.
  for (const std::string op : {"mul", "add", "sqrt", "div"})
    EXPECT_THAT(ptx, HasSubstr(op + ".rn.f32"));
  EXPECT_THAT(ptx, AllOf(Not(HasSubstr("fma")), Not(HasSubstr("ftz"))));
}

TEST_P(Nvidia, IntegerDataWraps) {
  // A compiler that takes overflow to be impossible stores a constant.
  EXPECT_THAT(emit("input x: i32[1] output y: i32[1] kernel k { y[0] = i32(x[0] < x[0] + 1) }",
                   Format::assembly),
              HasSubstr("setp"));
}

TEST_P(Nvidia, ResourcesComeFromTheAssemblerForEachKernel) {
  const ir::TargetInfo target = chip("sm_90");
  const std::string text = R"(
    input x: i32[n] output y: i32[n]
    kernel sharing threads(64) {
      shared s: i32[300]
      s[thread_x] = x[thread_x]
      barrier
      y[thread_x] = s[n]
    }
    kernel spilling {
      local r: i32[100]
      for i in 0..n { r[i] = x[i] }
      y[0] = r[n - 2]
    })";
  const std::vector<Resources> found = backend.resources(program(text, target), target);
  ASSERT_EQ(found.size(), 2);
  EXPECT_GT(found[0].registers, 0);
  EXPECT_EQ(found[0].shared_bytes, 1200);
  EXPECT_EQ(found[0].spill_bytes, 0);
  EXPECT_EQ(found[1].shared_bytes, 0);
  EXPECT_EQ(found[1].spill_bytes, 400);
}

TEST_P(Nvidia, AnyNameIsSafe) {
  const std::string text = R"(
    input "x[]; } #error": f32[4] output threadIdx: f32[4] scalar "9 \" é": f32
    kernel "*/ main(" {
      local M_PI: f32[1]
      let float = "x[]; } #error"[thread_x] * "9 \" é"
      let __syncthreads = float + 1.0
      let "" = __syncthreads * float
      M_PI[0] = ""
      threadIdx[thread_x] = M_PI[0]
    })";
  EXPECT_THAT(emit(text, Format::binary), elf);
  EXPECT_THAT(emit(text, Format::assembly), AllOf(HasSubstr("wf0_main"), Not(HasSubstr("#error"))));
}

TEST_P(Nvidia, ACallThatTheChipLacksIsAnError) {
  for (const std::string name : {"llvm.nvvm.redux.sync.add", "__reduce_add_sync", "\"1; //\""}) {
    const std::string text =
        "output y: i32[1] kernel k { y[0] = @" + name + "<i32>(i32(1), i32(1)) }";
    EXPECT_NO_THROW(program(text, chip("sm_75")));
    EXPECT_THROW(emit(text, Format::binary, "sm_75"), Error) << name;
  }
}

TEST_P(Nvidia, AWrongChipOrWarpSizeListsTheChoices) {
  EXPECT_THAT([&] { chip("sm_70"); },
              ThrowsMessage<InputError>(AllOf(HasSubstr("'sm_70'"), HasSubstr("sm_75, sm_80"))));
  EXPECT_THAT([&] { backend.describe("sm_90", 64); },
              ThrowsMessage<InputError>(HasSubstr("warp=32")));
}

TEST_P(Nvidia, CodeRunsOnLaterChipsUnlessItsSuffixForbids) {
  const auto runs = [&](const std::string& arch, const std::string& device) {
    return backend.runs_on(chip(arch), {.arch = device});
  };
  EXPECT_TRUE(runs("sm_80", "sm_89"));
  EXPECT_TRUE(runs("sm_90a", "sm_90"));
  EXPECT_TRUE(runs("sm_100f", "sm_103"));
  EXPECT_FALSE(runs("sm_86", "sm_80"));
  EXPECT_TRUE(runs("sm_75", "sm_90"));
  EXPECT_FALSE(runs("sm_90a", "sm_100"));
  EXPECT_FALSE(runs("sm_100a", "sm_103"));
  EXPECT_FALSE(runs("sm_100f", "sm_120"));
  EXPECT_THAT(backend.device_archs(chip("sm_90a")), testing::ElementsAre("sm_90"));
  EXPECT_THAT(backend.device_archs(chip("sm_90")), testing::IsSupersetOf({"sm_90", "sm_140"}));
}

TEST_P(Nvidia, AChipThatIsNotInTheTableGetsTheLatestThatItRuns) {
  const auto arch_for = [&](const char* arch) {
    return backend.describe_device({.arch = arch}).arch;
  };
  EXPECT_EQ(arch_for("sm_100"), "sm_100");
  EXPECT_EQ(arch_for("sm_107"), "sm_103");
  EXPECT_EQ(arch_for("sm_140"), "sm_121");
  EXPECT_THAT([&] { arch_for("sm_70"); }, ThrowsMessage<InputError>(HasSubstr("sm_75")));
}

TEST_P(Nvidia, TheDriverIsGivenTheCubinAndThePtxThatAreEmitted) {
  const ir::TargetInfo target = chip("sm_90");
  const std::string text = every_exchange(target);
  const std::string fatbin = backend.loadable(program(text, target), target);
  EXPECT_EQ(occurrences(fatbin, emit(text, Format::binary)), 1);
  EXPECT_EQ(occurrences(fatbin, emit(text, Format::assembly)), 1);
}

TEST_P(Nvidia, ADeviceRunsCodeForAnOlderChipFromItsPtx) {
  const Target oldest(GetParam() + ":sm_75");
  if (!oldest.has_device()) GTEST_SKIP() << "there is no NVIDIA GPU";
  const Kernel kernel = compile(Operator::from_ir(R"(warpfold ir 1
    input x: f32[32] output y: f32[32]
    kernel k threads(32) { y[thread_x] = shuffle_xor(x[thread_x], 1) * 2.0 })"),
                                oldest);
  std::vector<double> values;
  std::vector<double> expected;
  for (int i = 0; i < 32; ++i) {
    values.push_back(i);
    expected.push_back((i ^ 1) * 2);
  }
  const Device device{Device::Kind::cuda};
  const Array y({32}, f32, device);
  kernel(Array::from_values({32}, f32, values).to(device), y);
  EXPECT_EQ(y.values(), expected);
}

TEST_P(Nvidia, AChosenFolderThatIsNoToolkitIsNamed) {
  const Setting root("WARPFOLD_CUDA_ROOT", "/no/such/toolkit");
  EXPECT_THAT([&] { backend.toolchain(); },
              ThrowsMessage<Error>(HasSubstr("WARPFOLD_CUDA_ROOT is /no/such/toolkit")));
}

TEST_P(Cuda, WithoutClangOnlyLlvmIrIsRefused) {
  const Setting clang("WARPFOLD_CLANG", "/no/such/clang");
  const ir::TargetInfo target = chip("sm_90");
  const std::string text = every_exchange(target);
  EXPECT_THAT([&] { backend.emit(program(text, target), target, Format::llvm); },
              ThrowsMessage<Error>(HasSubstr("Install clang")));
  EXPECT_THAT(emit(text, Format::binary), elf);
}

TEST_P(Cuda, NoExchangeIsLeftInABranchOfASelect) {
  const std::string source = emit(R"(
    input x: f32[32] output y: f32[32]
    kernel k threads(32) { y[thread_x] = select(thread_x < 3, 0.0, shuffle_up(x[thread_x], 3)) })",
                                  Format::source);
  EXPECT_THAT(source, ContainsRegex("const float t_0 = __shfl_up_sync"));
}

TEST_P(Cuda, SharedNodesAreWrittenOnce) {
  ir::Program program =
      ir::parse_program("warpfold ir 1\noutput y: f32[1] kernel k { y[0] = y[0] }");
  Expr& value = program.functions[0].body[0].as<ir::Store>()->value;
  for (int i = 0; i < 40; ++i) value = value * value;
  EXPECT_EQ(occurrences(backend.emit(program, chip("sm_90"), Format::source), " * "), 40);
}

const auto kind = [](const auto& info) { return info.param; };
INSTANTIATE_TEST_SUITE_P(Built, Nvidia, testing::ValuesIn(built({"cuda", "nvptx"})), kind);
INSTANTIATE_TEST_SUITE_P(Built, Cuda, testing::ValuesIn(built({"cuda"})), kind);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Nvidia);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Cuda);

}  // namespace
}  // namespace warpfold::codegen::lowered
