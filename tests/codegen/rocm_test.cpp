#include <fmt/core.h>
#include <gmock/gmock.h>

#include <future>
#include <set>

#include "codegen/rocm/chips.h"
#include "tests/codegen/backend_harness.h"
#include "tests/codegen/lowered_programs.h"

namespace warpfold::codegen {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

std::string on_floats(const std::string& body, int threads = 64) {
  return fmt::format("input x: f32[n] output y: f32[n] kernel k threads({}) {{\n{}\n}}", threads,
                     body);
}

// The value of a small integer in a code object's MessagePack metadata.
int metadata(const std::string& binary, const std::string& key) {
  return binary.at(binary.find(key) + key.size());
}

TEST(Rocm, EveryChipCompilesEveryExchangeAtEachOfItsWaveSizes) {
  for (const rocm::Chip& chip : rocm::chips) {
    for (const int warp : std::set{chip.family.warp_size, chip.family.other_warp_size}) {
      const BackendHarness rocm("rocm", std::string(chip.arch), warp);
      const std::string binary = rocm.emit(lowered::every_exchange(rocm.target), Format::binary);
      EXPECT_TRUE(binary.starts_with("\177ELF"));
      EXPECT_THAT(binary, HasSubstr("amdgcn-amd-amdhsa--" + rocm.target.arch));
      EXPECT_EQ(metadata(binary, ".wavefront_size"), warp) << chip.arch;
    }
  }
}

TEST(Rocm, EveryOperationOfEveryTypeCompiles) {
  const std::set<std::string_view> one_of_each_family{"gfx942", "gfx1030", "gfx1100", "gfx1201"};
  for (const rocm::Chip& chip : rocm::chips) {
    if (!test::is_full_run() && !one_of_each_family.contains(chip.arch)) continue;
    // ocml was built for one wave size, and must not impose it.
    const BackendHarness rocm("rocm", std::string(chip.arch), chip.family.other_warp_size);
    for (const int lanes : {1, 2, 3}) {
      if (!test::is_full_run() && lanes != (chip.arch == "gfx942" ? 2 : 1)) continue;
      const std::string binary =
          rocm.emit(lowered::every_operation(rocm.target, lanes), Format::binary);
      EXPECT_THAT(binary, HasSubstr("_on_f64.kd"));
      EXPECT_EQ(metadata(binary, ".wavefront_size"), rocm.target.warp_size) << chip.arch;
    }
  }
}

TEST(Rocm, CodeObjectsAreVersionFourWithNoHiddenArguments) {
  const std::string binary =
      BackendHarness("rocm", "gfx942").emit(on_floats("y[n] = x[n]"), Format::binary);
  constexpr int abi_version_byte = 8;
  constexpr int code_object_v4 = 2;
  EXPECT_EQ(binary.at(abi_version_byte), code_object_v4);
  EXPECT_EQ(metadata(binary, ".kernarg_segment_size"), 3 * 8);
}

TEST(Rocm, ReductionStepsAreSingleDppInstructions) {
  const std::string text = on_floats(R"(let a = warp_reduce(max_number, x[thread_x])
                                        y[thread_x] = warp_reduce(add, a * x[thread_x]))");
  const std::string cdna = BackendHarness("rocm", "gfx942").emit(text);
  EXPECT_EQ(occurrences(cdna, "v_max_f32"), 6);
  EXPECT_EQ(occurrences(cdna, "v_max_f32_dpp"), 6);
  EXPECT_EQ(occurrences(cdna, "v_add_f32_dpp"), 6);
  const std::string rdna = BackendHarness("rocm", "gfx1100", 64).emit(text);
  EXPECT_EQ(occurrences(rdna, "v_max_f32_dpp"), 4);
  EXPECT_EQ(occurrences(rdna, "v_add_f32_dpp"), 4);
  EXPECT_THAT(cdna + rdna, Not(HasSubstr("\tds_")));
}

TEST(Rocm, HalvesAreSwappedBeforeABranchSwitchesLanesOff) {
  const std::string text = on_floats(R"(let total = warp_reduce(add, x[thread_x])
                                        if thread_x == 0 { y[0] = total })");
  for (const char* arch : {"gfx1100", "gfx1201"}) {
    const std::string assembly = BackendHarness("rocm", arch, 64).emit(text);
    EXPECT_LT(assembly.find("v_permlane64"), assembly.find("s_cbranch_execz")) << assembly;
  }
}

TEST(Rocm, HalvesHaveRegistersToThemselves) {
  const std::string text = on_floats("y[thread_x] = f32(f16(x[thread_x]))");
  const std::string assembly = BackendHarness("rocm", "gfx1100").emit(text);
  EXPECT_THAT(assembly, HasSubstr("v_cvt_f16_f32"));
  EXPECT_THAT(assembly, Not(testing::ContainsRegex(R"(v[0-9]+\.[lh])")));
}

TEST(Rocm, BarriersLeaveTheGlobalCachesAlone) {
  const std::string assembly = BackendHarness("rocm", "gfx1100")
                                   .emit(on_floats(R"(shared s: f32[256]
      s[thread_x] = x[thread_x]
      barrier
      y[thread_x] = s[255 - thread_x])",
                                                   256));
  EXPECT_EQ(occurrences(assembly, "s_barrier"), 1);
  EXPECT_THAT(assembly, Not(HasSubstr("gl0_inv")));
}

TEST(Rocm, PredicatedF16LoadsAreWholeAndInFlightTogether) {
  for (const char* arch : {"gfx942", "gfx1100"}) {
    const std::string assembly = BackendHarness("rocm", arch).emit(R"(
        input x: f16[n] output y: f16[n]
        kernel k threads(64) {
          let i = thread_x * 8
          let a = x[ramp(i, 1, 8) if i < n align 16]
          let b = x[ramp(i + 512, 1, 8) if i + 512 < n align 16]
          let c = x[ramp(i + 1024, 1, 8) if i + 1024 < n align 16]
          y[ramp(i, 1, 8) align 16] = f16(fast_exp(f32(a)) * f32(b) + f32(c))
        })");
    EXPECT_EQ(occurrences(assembly, "global_load"), 3) << assembly;
    EXPECT_GT(assembly.find("vmcnt"), assembly.rfind("global_load")) << assembly;
    EXPECT_EQ(occurrences(assembly, "v_exp_f32"), 8);
  }
}

TEST(Rocm, ProductsNarrowInOneInstructionThatKeepsNegativeZero) {
  for (const char* index : {"thread_x", "ramp(thread_x * 4, 1, 4)"}) {
    const std::string assembly =
        BackendHarness("rocm", "gfx942")
            .emit(fmt::format("input x: f32[n] output y: f16[n] kernel k threads(64) {{ y[{0}] = "
                              "f16(x[{0}] * x[n]) }}",
                              index));
    EXPECT_THAT(assembly, HasSubstr("v_fma_mixlo_f16"));
    EXPECT_THAT(assembly, Not(HasSubstr("v_cvt_f16_f32")));
    EXPECT_THAT(assembly, Not(HasSubstr("v_perm")));
    EXPECT_THAT(assembly, Not(::testing::ContainsRegex("v_fma_mix[^\n]*, 0\n")));
  }
}

TEST(Rocm, ResourcesComeFromTheMetadataOfEachKernel) {
  const BackendHarness rocm("rocm", "gfx942");
  const std::vector<Resources> kernels = rocm.backend.resources(rocm.program(R"(
      input x: f32[n] output y: f32[n]
      kernel small threads(64) {
        shared s: f32[100]
        s[thread_x] = x[thread_x]
        y[thread_x] = s[n]
      }
      kernel large threads(64) {
        local t: f32[1000]
        for i in 0..n { t[i] = x[i] }
        y[thread_x] = t[thread_x]
      })"),
                                                                rocm.target);
  ASSERT_EQ(kernels.size(), 2);
  EXPECT_EQ(kernels[0].shared_bytes, 400);
  EXPECT_EQ(kernels[0].spill_bytes, 0);
  EXPECT_GT(kernels[0].registers, 0);
  EXPECT_GE(kernels[1].spill_bytes, 4000);
}

TEST(Rocm, WhatLlvmRefusesIsAnErrorAndTheProcessLivesOn) {
  const BackendHarness rocm("rocm", "gfx942");
  for (const char* body :
       {"shared s: f32[100000] s[n] = x[0] y[0] = s[thread_x]", "y[0] = @missing<f32>(x[0])",
        "y[0] = @llvm.amdgcn.permlane64<f32>(x[0])", "y[0] = @llvm.tan<f32>(x[0])"}) {
    EXPECT_THROW(rocm.emit(on_floats(body), Format::binary), Error) << body;
  }
  EXPECT_THAT(rocm.emit(on_floats("y[0] = x[0]"), Format::binary), HasSubstr("wf0_k"));
}

TEST(Rocm, ThreadsThatCompileAtOnceGetTheSameCode) {
  const auto build = [] {
    return BackendHarness("rocm", "gfx942").emit(on_floats("y[n] = tanh(x[n])"), Format::binary);
  };
  std::vector<std::future<std::string>> binaries;
  for (int i = 0; i < 8; ++i) binaries.push_back(std::async(std::launch::async, build));
  const std::string expected = build();
  for (auto& binary : binaries) EXPECT_EQ(binary.get(), expected);
}

TEST(Rocm, ABadArchOrWarpSizeNamesTheChoices) {
  EXPECT_THAT([] { BackendHarness("rocm", "gfx9000"); },
              ThrowsMessage<InputError>(HasSubstr("gfx942")));
  EXPECT_THAT([] { BackendHarness("rocm", "gfx90a", 32); },
              ThrowsMessage<InputError>(HasSubstr("Use warp=64")));
  EXPECT_THAT([] { BackendHarness("rocm", "gfx1100", 16); },
              ThrowsMessage<InputError>(HasSubstr("Use warp=32 or warp=64")));
  EXPECT_THROW(BackendHarness("rocm", "gfx1030", 64), InputError);
}

}  // namespace
}  // namespace warpfold::codegen
