#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <future>
#include <set>

#include "codegen/rocm/chips.h"
#include "tests/codegen/backend_harness.h"

namespace warpfold::codegen {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

std::string on_floats(const std::string& body, int threads = 64) {
  return fmt::format("input x: f32[n] output y: f32[n] kernel k threads({}) {{\n{}\n}}", threads,
                     body);
}

// One of each operation on each type that the pipeline lets through.
std::string every_operation(bool with_library_math) {
  std::string parameters = "scalar n: index\n";
  std::string body = "shared s: u32[64] local t: u32[8]\n";
  const auto apply = [&](DType type, const std::vector<std::string>& operations) {
    const std::string t = type.name();
    parameters += fmt::format("input x{0}: {0}[n] output y{0}: {0}[n]\n", t);
    body += fmt::format(
        "if 0 < n {{ let i = ramp(thread_x * 2, 1, 2) let a = x{0}[i if i < n]\n"
        "let b = x{0}[ramp(block_x, n, 2)]\n",
        t);
    int position = 0;
    for (const std::string& operation : operations) {
      body +=
          fmt::format("y{}[ramp(thread_x * 64 + {}, 1, 2)] = {}\n", t, position += 2, operation);
    }
    body += "}\n";
  };
  for (const DType type : {i8, u16, i32, u64}) {
    apply(type, {"a * b - a + b", "trunc_div(a, b) ^ trunc_mod(a, b)", "min(a, ~b) << b | a >> b",
                 fmt::format("select(a < b, {}(f32(a) + f32(f64(b))), max(a, b))", type.name())});
  }
  for (const DType type : {f32, f64}) {
    std::vector<std::string> operations{"fma(a, b, -a) / abs(b)", "min(a, b) * max(a, b)",
                                        "min_number(a, b) - max_number(a, b)",
                                        "floor(a) + ceil(a) + round(b)", "sqrt(a)"};
    if (type == f32) operations.emplace_back("fast_exp(a) * fast_reciprocal(b) + exp(log(a))");
    if (with_library_math) {
      operations.emplace_back("exp(a) + log(a) + tanh(a) + erf(a) + sin(a) + cos(a) + pow(a, b)");
    }
    apply(type, operations);
  }
  apply(f16, {"f16(f32(a) + f32(b))"});
  apply(bf16, {"select(i < n, a, b)"});
  apply(boolean, {"a && !b"});
  return parameters + "kernel k threads(128) {\n" + body + R"(
      t[thread_x & 7] = bitcast(u32, xi32[thread_x])
      let v = t[n]
      s[thread_x] = shuffle_xor(v, 1) + shuffle_xor(v, 5) + shuffle_xor(v, 31) + shuffle_xor(v, 63)
      barrier
      let w = shuffle_up(s[n], 1) + shuffle_down(s[n], 3) + shuffle_index(v, i32(v))
      yi32[0 streaming] = bitcast(i32, warp_reduce(max, w) + shuffle_index(w, i32(5)))
    })";
}

// The value of a small integer in a code object's MessagePack metadata.
int metadata(const std::string& binary, const std::string& key) {
  return binary.at(binary.find(key) + key.size());
}

TEST(Rocm, EveryChipCompilesEveryOperationAtEachOfItsWaveSizes) {
  const bool full = std::getenv("WARPFOLD_FULL_TESTS") != nullptr;
  for (const rocm::Chip& chip : rocm::chips) {
    for (const int warp : std::set{chip.family.warp_size, chip.family.other_warp_size}) {
      const std::string arch(chip.arch);
      const std::string binary =
          BackendHarness("rocm", arch, warp)
              .emit(every_operation(full || arch == "gfx1100"), Format::binary);
      EXPECT_TRUE(binary.starts_with("\177ELF"));
      EXPECT_THAT(binary, HasSubstr("amdgcn-amd-amdhsa--" + arch));
      EXPECT_THAT(binary, HasSubstr("wf0_k.kd"));
      EXPECT_EQ(metadata(binary, ".wavefront_size"), warp) << arch;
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
