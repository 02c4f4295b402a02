// The spirv back end, judged by Khronos's validator and Intel's compiler. tests/codegen/opencl runs
// its code.
#include <gmock/gmock.h>

#include <filesystem>
#include <future>

#include "codegen/external_tool.h"
#include "tests/codegen/against_cpu.h"
#include "tests/codegen/backend_harness.h"
#include "tests/codegen/lowered_programs.h"
#include "tests/codegen/spirv_val.h"
#include "tests/support/environment.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::codegen::lowered {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

TEST(Spirv, EveryOperationOfEveryTypeIsValid) {
  const BackendHarness harness("spirv", "", 16);
  for (const int lanes :
       test::is_full_run() ? std::vector{1, 2, 3, 4, 5, 8, 16, 32} : std::vector{1, 2, 5}) {
    EXPECT_NO_THROW(validate(harness.emit(every_operation(harness.target, lanes), Format::binary)))
        << lanes;
  }
}

TEST(Spirv, EveryOperationGivesWhatItDoesOnTheCpu) {
  expect_every_operation_as_on_cpu("spirv,warp=8", 4);
}

TEST(Spirv, EveryVariantOfSoftmaxIsValid) {
  for (const Target target : {"spirv,warp=8", "spirv,warp=16", "spirv,warp=32", "spirv,warp=64"}) {
    if (target.warp_size() != 16 && !test::is_full_run()) continue;
    const Operator op = ops::softmax({Var("rows"), Var("columns")}, f16, -1, target);
    for (int variant = 0; variant < std::ssize(op.variants()); ++variant) {
      EXPECT_NO_THROW(validate(emit(op, target, Format::binary, variant))) << variant;
    }
  }
}

TEST(Spirv, TheGeneratorFoldsNothingIntoFormsThatADriverRefuses) {
  const BackendHarness harness("spirv", "", 16);
  const std::string text = R"(
    input x: u64[2] output y: u32[2]
    kernel k {
      y[0] = u32(u8(x[0]))
      let a = x[1]
      y[1] = u32(a + x[0] < a)
    })";
  EXPECT_NO_THROW(validate(harness.emit(text, Format::binary)));
  EXPECT_EQ(occurrences(harness.emit(text), "OpIAddCarry"), 0);
}

TEST(Spirv, EachWidthIsPinnedAndNothingIsContracted) {
  for (const int warp : {8, 16, 32, 64}) {
    const BackendHarness harness("spirv", "", warp);
    const std::string text = every_exchange(harness.target);
    EXPECT_EQ(harness.target.name, fmt::format("spirv,warp={}", warp));
    EXPECT_NO_THROW(validate(harness.emit(text, Format::binary)));
    EXPECT_THAT(harness.emit(text),
                AllOf(HasSubstr(fmt::format("SubgroupSize {}\n", warp)),
                      HasSubstr("LocalSize 128 1 1"), HasSubstr("ContractionOff")));
    EXPECT_EQ(occurrences(harness.emit(text), "OpSubgroupShuffle"), 16);
  }
}

TEST(Spirv, LongVectorsAreMovedSixteenBytesAtATime) {
  const std::string text = BackendHarness("spirv", "", 16).emit(R"(
    input x: f32[32] align 16 output y: f16[32] align 16
    kernel k { y[ramp(0, 1, 32) align 16] = f16(x[ramp(0, 1, 32) align 16]) })");
  EXPECT_EQ(occurrences(text, "Aligned 16"), 8 + 4) << text;
}

TEST(Spirv, OclocBuildsEveryOperationAndExchangeForEachChip) {
  for (const std::string arch : {"tgllp", "dg2", "pvc"}) {
    const BackendHarness harness("spirv", arch);
    EXPECT_THAT(harness.emit(every_exchange(harness.target), Format::binary),
                StartsWith("\177ELF"));
    if (arch != "pvc" && !test::is_full_run()) continue;
    EXPECT_THAT(harness.emit(every_operation(harness.target, 1), Format::binary),
                StartsWith("\177ELF"));
  }
}

TEST(Spirv, WithoutOclocOnlyNamedChipsAreRefused) {
  const Setting path("PATH", "/no/such/folder");
  const BackendHarness harness("spirv", "pvc", 32);
  const std::string text = every_exchange(harness.target);
  EXPECT_THAT(
      [&] { harness.emit(text, Format::binary); },
      ThrowsMessage<Error>(AllOf(HasSubstr("Install intel-ocloc"), HasSubstr("spirv,warp=32"))));
  EXPECT_THAT(harness.backend.toolchain(), HasSubstr("ocloc, which is missing"));
  EXPECT_THAT(BackendHarness("spirv", "", 32).emit(text, Format::binary),
              StartsWith("\x03\x02\x23\x07"));
}

TEST(Spirv, ANewerOclocIsReadAndToldOfLargeArrays) {
  // It names its output as releases from 23.13 do, and writes its options there.
  const ToolFolder folder;
  std::filesystem::permissions(folder.write("ocloc", R"(#!/bin/sh
while [ $# -gt 1 ]; do
  case $1 in -options) options=$2 ;; -out_dir) folder=$2 ;; -output) name=$2 ;; esac
  shift
done
case $name in *.out | *.exe) ;; *) name=$name.bin ;; esac
echo "$options" >"$folder/$name"
)"),
                               std::filesystem::perms::owner_all);
  const Setting path("PATH", folder.path());
  const BackendHarness harness("spirv", "dg2");
  EXPECT_THAT(harness.emit(every_exchange(harness.target), Format::binary),
              HasSubstr("-cl-intel-greater-than-4GB-buffer-required"));
}

TEST(Spirv, EveryDeviceHasATargetThatItRuns) {
  const Backend& backend = BackendHarness("spirv", "", 16).backend;
  const auto target_of = [&](const char* arch) {
    const DeviceInfo device{.arch = arch, .warp_size = 16};
    const ir::TargetInfo target = backend.describe_device(device);
    EXPECT_TRUE(backend.runs_on(target, device)) << arch;
    return target.name;
  };
  EXPECT_EQ(target_of("0xe20b"), "spirv:intel");
  EXPECT_EQ(target_of("cpu"), "spirv,warp=16");
  EXPECT_EQ(target_of("dg2"), "spirv:dg2");
  const Target any("spirv:0xe20b");
  EXPECT_NO_THROW(validate(emit(ops::softmax({8, 128256}, f32, -1, any), any, Format::binary)));
  const Setting path("PATH", "/no/such/folder");
  EXPECT_EQ(target_of("dg2"), "spirv:intel");
}

TEST(Spirv, AWrongChipOrWarpSizeListsTheChoices) {
  EXPECT_THAT([] { BackendHarness("spirv", "gen3"); },
              ThrowsMessage<InputError>(HasSubstr("tgllp, dg2, pvc")));
  EXPECT_THAT([] { BackendHarness("spirv", "pvc", 8); },
              ThrowsMessage<InputError>(HasSubstr("from warp=16, warp=32")));
  EXPECT_THAT([] { BackendHarness("spirv", "", 12); },
              ThrowsMessage<InputError>(HasSubstr("warp=8, warp=16, warp=32, warp=64")));
}

TEST(Spirv, APortableModuleRunsWhereverItsWidthExists) {
  const auto runs = [](const std::string& arch, int warp, const std::string& device) {
    const BackendHarness harness("spirv", arch, warp);
    return harness.backend.runs_on(harness.target, {.arch = device});
  };
  EXPECT_TRUE(runs("", 8, "dg2"));
  EXPECT_TRUE(runs("", 64, "cpu"));
  EXPECT_TRUE(runs("", 32, "0xe20b"));
  EXPECT_TRUE(runs("pvc", 32, "pvc"));
  EXPECT_FALSE(runs("", 8, "pvc"));
  EXPECT_FALSE(runs("", 64, "0xe20b"));
  EXPECT_FALSE(runs("pvc", 16, "cpu"));
}

// LLVM alone would let one module take numbers from an earlier one.
TEST(Spirv, RepeatedAndConcurrentCompilesGiveTheSameModule) {
  const BackendHarness harness("spirv", "", 8);
  const auto build = [&] { return harness.emit(every_exchange(harness.target), Format::binary); };
  std::vector<std::future<std::string>> modules(24);
  for (auto& module : modules) module = std::async(std::launch::async, build);
  for (auto& module : modules) EXPECT_EQ(module.get(), build());
}

}  // namespace
}  // namespace warpfold::codegen::lowered
