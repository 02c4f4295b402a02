// The emulated instructions give the values that their vendors document.
#include <cmath>

#include "codegen/emulator/emulator.h"
#include "tests/codegen/emulator/gpu_test.h"
#include "tests/codegen/lowered_programs.h"
#include "tests/support/environment.h"

namespace warpfold {
namespace {

using Kind = Fault::Kind;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// A warp in which each lane stores `expression`, where `v` is 100 plus its lane.
std::string one_warp(const Target& target, const std::string& expression) {
  return fmt::format(
      "output y: i32[{0}] kernel k threads({0}) {{ let lane = i32(thread_x) let v = lane + 100 "
      "y[thread_x] = {1} }}",
      target.warp_size(), expression);
}

CheckReport check_warp(const Target& target, const std::string& expression) {
  return check_as_written(one_warp(target, expression), target, {}, emulated,
                          one_warp(target, "v"));
}

void expect_lanes(const Target& target, const std::string& expression,
                  const std::function<int(int lane)>& value) {
  const CheckReport report = check_warp(target, expression);
  ASSERT_THAT(report, IsClean()) << expression;
  std::vector<double> wanted;
  for (int lane = 0; lane < target.warp_size(); ++lane) wanted.push_back(value(lane));
  EXPECT_EQ(report.outputs[0].values(), wanted) << expression;
}

using EveryChip = GpuTest;
INSTANTIATE_ON_GPUS(EveryChip, "");

TEST_P(EveryChip, EveryShuffleReadsTheLaneThatItNames) {
  std::string body;
  std::vector<double> wanted;
  const auto add = [&](const std::string& shuffle, int operand, auto source) {
    const auto [low, high] = std::pair(-source(0), warp - source(0));
    const bool shifts = shuffle == "up" || shuffle == "down";
    body += fmt::format("y[{} + thread_x] = select({}, shuffle_{}(v, {}), -1)\n", wanted.size(),
                        shifts ? fmt::format("v >= {} && v < {}", low, high) : "true", shuffle,
                        operand);
    for (int lane = 0; lane < warp; ++lane) {
      wanted.push_back(source(lane) >= 0 && source(lane) < warp ? source(lane) : -1);
    }
  };
  for (int n = 1; n < warp; ++n) {
    add("xor", n, [n](int lane) { return lane ^ n; });
    add("up", n, [n](int lane) { return lane - n; });
    add("down", n, [n](int lane) { return lane + n; });
    add("index", n, [n](int) { return n; });
  }
  const CheckReport report = as_written(
      fmt::format("output y: i32[{}] kernel k threads($W) {{ let v = i32(thread_x)\n{} }}",
                  wanted.size(), body));
  ASSERT_THAT(report, IsClean());
  EXPECT_EQ(report.outputs[0].values(), wanted);
  expect_lanes(target, fmt::format("shuffle_index(v, (lane * 5 + 3) & {})", warp - 1),
               [&](int lane) { return 100 + (lane * 5 + 3) % warp; });
}

TEST_P(EveryChip, NativeReductionsCombineTheWholeWarp) {
  std::string body;
  std::vector<double> wanted;
  for (const auto& [op, type] : target.info().warp_reductions) {
    const std::string name(ir::op_name(op));
    body += fmt::format("y[{} + thread_x] = i32(warp_reduce({}, {}((thread_x ^ 5) + 256)))\n",
                        wanted.size(), name, type.name());
    const int total = name == "add"       ? warp * 256 + warp * (warp - 1) / 2
                      : name == "bit_xor" ? 0
                      : name.starts_with("max") || name == "bit_or" ? 255 + warp
                                                                    : 256;
    wanted.insert(wanted.end(), warp, total);
  }
  const CheckReport report = as_written(
      fmt::format("output y: i32[{}] kernel k threads($W) {{ {} }}", wanted.size(), body));
  ASSERT_THAT(report, IsClean());
  EXPECT_EQ(report.outputs[0].values(), wanted);
}

TEST_P(EveryChip, TheVendorsMathLibraryRunsToItsStatedAccuracy) {
  using Function = double (*)(double);
  const std::vector<std::pair<std::string, Function>> functions = {
      {"exp(a)", std::exp},     {"log(a)", std::log},
      {"tanh(a)", std::tanh},   {"erf(a)", std::erf},
      {"sin(a)", std::sin},     {"cos(a)", std::cos},
      {"sqrt(a)", std::sqrt},   {"round(a)", std::rint},
      {"floor(a)", std::floor}, {"pow(a, 1.25)", [](double a) { return std::pow(a, 1.25); }}};
  // The large ones take the slow path of argument reduction.
  const std::vector<double> points = {0,   1e-30, -1e-3, 0.3,  -0.7, 1,     2.5,   -3.5,     9,
                                      -20, 80,    1e6,   3e11, 7e22, 1e300, -1e38, INFINITY, NAN};
  const std::int64_t count = std::ssize(points);
  for (const DType type : {f32, f64}) {
    if (type == f64 && !target.info().has_f64) continue;
    std::string body;
    for (std::size_t f = 0; f < functions.size(); ++f) {
      body += fmt::format("y[{} + thread_x] = {}\n", f * count, functions[f].first);
    }
    const Array x = Array::from_values({count}, type, points);
    const CheckReport report = as_written(
        fmt::format("input x: {0}[{1}] output y: {0}[{2}, {1}] kernel k threads({1}) {{ let a = "
                    "x[thread_x]\n{3} }}",
                    type.name(), count, functions.size(), body),
        {x});
    ASSERT_THAT(report, IsClean());
    const std::vector<double> got = report.outputs[0].values();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const auto& [name, function] = functions[i / count];
      const double a = x.values()[i % count];
      const double wanted = Array::from_values({}, type, {function(a)}).values()[0];
      const double ulps = 4 * (type == f32 ? 0x1p-23 : 0x1p-52) * std::abs(wanted);
      EXPECT_THAT(got[i], testing::NanSensitiveDoubleNear(wanted, std::isfinite(ulps) ? ulps : 0))
          << type.name() << " " << name << " at " << a;
    }
  }
}

TEST_P(EveryChip, HalvesRoundToEven) {
  for (const DType type : {f16, bf16}) {
    if (type == bf16 && !target.info().converts_bf16) continue;
    const double step = type == f16 ? 0x1p-10 : 0x1p-7;
    const Array x = Array::from_values({4}, type, {1, 1 + step, -INFINITY, -0.5});
    const CheckReport report = as_written(
        fmt::format("input x: {0}[4] output y: {0}[4] kernel k {{ y[ramp(0, 1, 4) align 8] = "
                    "{0}(f32(x[ramp(0, 1, 4) align 8]) + {1}) }}",
                    type.name(), step / 2),
        {x});
    EXPECT_THAT(report.outputs.at(0).values(),
                ElementsAre(1, 1 + 2 * step, -INFINITY, step / 2 - 0.5));
  }
}

TEST_P(EveryChip, AnAlignedVectorOfOddLengthIsNotReadPastItsEnd) {
  for (const char* type : {"u8", "i16", "f32"}) {
    const std::string text = filled(R"(input x: ?[7] align 16 output y: ?[7] align 16
      kernel k { y[ramp(0, 1, 7) align 16] = x[ramp(0, 1, 7) align 16] })",
                                    "?", type);
    EXPECT_THAT(through_passes(text), IsClean());
  }
}

TEST_P(EveryChip, EveryOperationThatTheBackEndEmitsIsKnown) {
  const std::string text = codegen::lowered::every_operation(target.info(), 2);
  const codegen::BackendHarness harness = harness_for(target);
  EXPECT_NO_THROW(codegen::emulator::load(harness.backend, harness.program(text), harness.target));
}

using Nvidia = GpuTest;
INSTANTIATE_ON_GPUS(Nvidia, "nvptx");

std::string shfl(const std::string& mode, const std::string& mask, int b, int c) {
  return fmt::format("@llvm.nvvm.shfl.sync.{}.i32<i32>({}, v, i32({}), i32({}))", mode, mask, b, c);
}

TEST_P(Nvidia, ShufflesStayInTheirSegment) {
  const int eights = (32 - 8) << 8;
  const std::string all = "i32(-1)";
  expect_lanes(target, shfl("down", all, 3, eights | 31),
               [](int lane) { return 100 + (lane % 8 < 5 ? lane + 3 : lane); });
  expect_lanes(target, shfl("up", all, 3, eights),
               [](int lane) { return 100 + (lane % 8 >= 3 ? lane - 3 : lane); });
  expect_lanes(target, shfl("idx", all, 32 + 10, eights | 31),
               [](int lane) { return 100 + lane / 8 * 8 + 2; });
  // A butterfly may read an earlier segment, but no later one.
  expect_lanes(target, shfl("bfly", all, 8, eights | 31),
               [](int lane) { return 100 + (lane & ~8); });
  expect_lanes(target, shfl("bfly", all, 1, 20),
               [](int lane) { return 100 + (lane ^ (lane < 20 || lane == 21)); });
}

TEST_P(Nvidia, LanePastTheEndOfTheWarpIsTheCallersOwnInTheQuickMode) {
  const Array y({warp}, i32);
  compile(from_ir(one_warp(target, "shuffle_down(v, 2)")), target, {.emulate = true})(y);
  const std::vector<double> values = y.values();
  EXPECT_THAT(std::vector(values.end() - 3, values.end()), ElementsAre(131, 130, 131));
}

TEST_P(Nvidia, MasksMustHoldTheCallerAndItsSource) {
  const std::string halves = "i32(0xffff) << (lane & 16)";
  expect_lanes(target, shfl("bfly", halves, 8, 31), [](int lane) { return 100 + (lane ^ 8); });
  EXPECT_THAT(check_warp(target, shfl("bfly", halves, 16, 31)),
              Reports(Kind::wrong_mask, {"thread 0 ", "0xffff,", "its source, lane 16"}));
  EXPECT_THAT(check_warp(target, shfl("bfly", "i32(0xffff)", 1, 31)),
              Reports(Kind::wrong_mask, {"thread 16 ", "its own lane 16"}));
  EXPECT_THAT(check_warp(target, shfl("bfly", "select(lane < 4, i32(-1), i32(-3))", 0, 31)),
              Reports(Kind::wrong_mask, {"0xffffffff, but thread 4 gives 0xfffffffd"}));
}

using Cuda = GpuTest;
INSTANTIATE_ON_GPUS(Cuda, "cuda");

TEST_P(Cuda, WrongMask) {
  EXPECT_THAT(check_warp(target, "@__shfl_xor_sync<i32>(u32(0xffffffff), v, i32(1))"), IsClean());
  EXPECT_THAT(check_warp(target, "@__shfl_xor_sync<i32>(u32(0xffff), v, i32(1))"),
              Reports(Kind::wrong_mask, {"`y[thread_x] = "}));
}

TEST_P(Cuda, IsCheckedWithoutClang) {
  const Setting no_clang("WARPFOLD_CLANG", "/no/such/clang");
  EXPECT_THAT(through_passes(one_warp(target, "v")), IsClean());
}

TEST_P(Cuda, UnknownInstructionIsNamed) {
  EXPECT_THAT([&] { check_warp(target, "@__pm0<i32>()"); },
              ThrowsMessage<Error>(HasSubstr("special register %pm0")));
}

class Amd : public GpuTest {
 protected:
  const bool gfx9 = GetParam().starts_with("rocm:gfx9");

  /// A lane that is not written keeps -1.
  static std::string dpp(int control, int rows = 15, int banks = 15, bool bound = false) {
    return fmt::format("@llvm.amdgcn.update.dpp<i32>(i32(-1), v, i32({}), i32({}), i32({}), {})",
                       control, rows, banks, bound);
  }
};
INSTANTIATE_ON_GPUS(Amd, "rocm");

TEST_P(Amd, DppShiftsWithinRows) {
  expect_lanes(target, dpp(0x103), [](int lane) { return lane % 16 < 13 ? lane + 103 : -1; });
  expect_lanes(target, dpp(0x112), [](int lane) { return lane % 16 >= 2 ? lane + 98 : -1; });
  expect_lanes(target, dpp(0x112, 15, 15, true),
               [](int lane) { return lane % 16 >= 2 ? lane + 98 : 0; });
  expect_lanes(target, dpp(0x121), [](int lane) { return lane + (lane % 16 ? 99 : 115); });
}

TEST_P(Amd, DppLeavesMaskedRowsAndBanksAlone) {
  expect_lanes(target, dpp(0x111, 0b0010, 0b0101, true), [](int lane) {
    return lane == 16 ? 0 : lane / 4 == 4 || lane / 4 == 6 ? lane + 99 : -1;
  });
}

TEST_P(Amd, DppControlThatTheChipLacksIsAnError) {
  const int broadcast = 0x142;
  const int flip = 0x165;
  EXPECT_THAT([&] { check_warp(target, dpp(gfx9 ? flip : broadcast)); },
              ThrowsMessage<Error>(HasSubstr("Invalid dpp_ctrl")));
  expect_lanes(target, dpp(gfx9 ? broadcast : flip), [&](int lane) {
    return !gfx9 ? 100 + (lane ^ 5) : lane < 16 ? -1 : 99 + lane / 16 * 16;
  });
}

TEST_P(Amd, BpermuteStaysInItsHalfOnGfx11) {
  const int reach = GetParam().starts_with("rocm:gfx11") ? 32 : warp;
  expect_lanes(target, sized("@llvm.amdgcn.ds.bpermute<i32>(($W - lane - 1) * 4, v)"),
               [&](int lane) { return 100 + (lane ^ (reach - 1)); });
}

TEST_P(Amd, BarrierOrdersOnlyWhatItsFencesOrder) {
  const std::string text = R"(input x: i32[128] output y: i32[128] temporary t: i32[128]
    kernel k threads(128) {
      shared s: i32[128]
      s[thread_x] = x[thread_x]
      t[thread_x] = x[thread_x]
      ? })";
  EXPECT_THAT(as_written(filled(text, "?", "barrier y[thread_x] = s[127 - thread_x]")), IsClean());
  EXPECT_THAT(as_written(filled(text, "?", "barrier y[thread_x] = t[127 - thread_x]")),
              Reports(Kind::race, {" t[", "orders this memory"}));
  EXPECT_THAT(
      as_written(filled(text, "?", "@llvm.amdgcn.s.barrier() y[thread_x] = s[127 - thread_x]")),
      Reports(Kind::race, {" s[", "orders this memory"}));
}

}  // namespace
}  // namespace warpfold
