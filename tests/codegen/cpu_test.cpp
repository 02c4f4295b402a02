#include <fmt/core.h>
#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "runtime/half.h"
#include "tests/codegen/backend_harness.h"
#include "tests/codegen/lowered_programs.h"

namespace warpfold::codegen {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

constexpr float infinity = std::numeric_limits<float>::infinity();

// The first kernel of a program, loaded.
class CpuKernel {
 public:
  explicit CpuKernel(const std::string& text, const std::string& arch = "") {
    const BackendHarness cpu("cpu", arch);
    const ir::Program program = cpu.program(text);
    code_.launches = {
        {.symbol = ir::signature_of(program, 0).symbol, .scratch_bytes = {{{.operand = 4096}}}}};
    code_.binary = cpu.backend.emit(program, cpu.target, Format::binary);
    module_ = cpu.backend.load(code_);
  }

  template <class... Args>
  void operator()(std::int64_t blocks, Args&&... args) const {
    const std::array<std::int64_t, sizeof...(Args)> arguments{word(args)...};
    std::array<std::int64_t, runtime::first_parameter_slot> slots{};
    slots[runtime::threads_slot] = 1;
    module_->launch({{}, code_, slots.data(), 0, blocks, arguments, {}});
  }

 private:
  template <class T>
  static std::int64_t word(const std::vector<T>& array) {
    return reinterpret_cast<std::int64_t>(array.data());
  }
  static std::int64_t word(std::int64_t value) { return value; }

  runtime::Code code_;
  std::unique_ptr<runtime::Module> module_;
};

std::string on_integers(const std::string& body) {
  return "input x: i32[64] output y: i32[16] scalar n: index\nkernel k {\n" + body + "\n}";
}

// Runs `body` on x[i] = i and an output filled with -1.
std::vector<int> run(const std::string& body, int outputs, std::int64_t n = 0) {
  std::vector<int> x(64);
  std::iota(x.begin(), x.end(), 0);
  std::vector<int> y(outputs, -1);
  CpuKernel(on_integers(body))(1, x, y, n);
  return y;
}

TEST(CpuMemory, VectorsMayHaveAnyNumberOfLanes) {
  EXPECT_THAT(run("y[ramp(0, 1, 5)] = x[ramp(3, 1, 5)] * 2", 6), ElementsAre(6, 8, 10, 12, 14, -1));
}

TEST(CpuMemory, AFalsePredicateLoadsZeroAndTouchesNothing) {
  EXPECT_THAT(run(R"(y[ramp(0, 1, 2)] = x[ramp(n, 1, 2) if n < 64] + 7
                     y[ramp(n, 1, 2) if n < 16] = 5
                     prefetch x[n])",
                  3, std::int64_t{1} << 50),
              ElementsAre(7, 7, -1));
}

TEST(CpuMemory, VectorPredicatesMaskLanes) {
  EXPECT_THAT(
      run("y[ramp(0, 1, 5) if ramp(0, 1, 5) <= n] = x[ramp(8, 1, 5) if ramp(0, 1, 5) < n]", 5, 3),
      ElementsAre(8, 9, 10, 0, -1));
}

TEST(CpuMemory, GathersAndScatters) {
  EXPECT_THAT(run("y[ramp(4, -2, 3)] = x[ramp(1, n, 3)]", 5, 10), ElementsAre(21, -1, 11, -1, 1));
  EXPECT_THAT(run(R"(let i = ramp(0, 1, 3)
                     y[i * i if i != 1] = x[i * i * n if i != 0])",
                  5, 3),
              ElementsAre(0, -1, -1, -1, 12));
}

TEST(CpuMemory, LocalBuffersWithConstantIndicesBecomeRegisters) {
  const std::string body = R"(local t: i32[20]
      t[ramp(0, 1, 10)] = x[ramp(0, 1, 10)]
      t[ramp(10, 1, 10)] = x[ramp(20, 1, 10)]
      t[3] = 100
      t[ramp(8, 1, 4) if ramp(0, 1, 4) == n] = 200
      t[ramp(12, 2, 2) if n < 0] = 300
      y[ramp(0, 1, 4)] = t[ramp(8, 1, 4)]
      y[ramp(4, 1, 3)] = t[ramp(12, -3, 3)]
      y[7] = t[3]
      y[8] = t[19 if n < 0])";
  EXPECT_THAT(run(body, 9, 2), ElementsAre(8, 9, 200, 21, 22, 9, 6, 100, 0));
  EXPECT_THAT(BackendHarness("cpu").emit(on_integers(body), Format::llvm),
              Not(HasSubstr("alloca")));
}

TEST(CpuMemory, LocalAndScratchBuffersTakeRunTimeIndices) {
  EXPECT_THAT(run(R"(local t: i32[8]
                     scratch a: i32[n]
                     scratch b: i32[n]
                     t[ramp(0, 1, 8)] = x[ramp(8, 1, 8)]
                     for i in 0..n {
                       a[i] = t[i & 7]
                       b[i] = x[i]
                     }
                     for i in n..0 { a[0] = 0 }
                     y[0] = a[0]
                     y[1] = a[n - 1] + b[n - 1])",
                  2, 20),
              ElementsAre(8, 30));
}

TEST(CpuMemory, BoolsAreBytesAndScalarsAreTheLowBitsOfWords) {
  const std::vector<std::uint8_t> x{0, 1, 2, 0};
  std::vector<std::uint8_t> y(5, 9);
  CpuKernel(R"(input x: bool[4] output y: bool[5] scalar s: i8 scalar r: f32
      kernel k {
        y[ramp(0, 1, 4)] = !x[ramp(0, 1, 4)]
        y[4] = f32(s) == r
      })")(1, x, y, 0x1fe, std::bit_cast<std::uint32_t>(-2.0F));
  EXPECT_THAT(y, ElementsAre(1, 0, 0, 1, 1));
}

TEST(CpuCode, MultiplyAndAddAreNotContracted) {
  const std::vector<float> x{1 + 0x1p-12F, -(1 + 0x1p-11F)};
  std::vector<float> y(2);
  CpuKernel(R"(input x: f32[2] output y: f32[2]
      kernel k {
        y[0] = x[0] * x[0] + x[1]
        y[1] = fma(x[0], x[0], x[1])
      })")(1, x, y);
  EXPECT_THAT(y, ElementsAre(0, 0x1p-24F));
}

TEST(CpuCode, HostileNamesNeverReachSymbols) {
  const std::string assembly = BackendHarness("cpu").emit(
      R"(input "a;evil": f32[1] output y: f32[1] kernel "k ../$x" { y[0] = "a;evil"[0] })");
  EXPECT_THAT(assembly, HasSubstr("wf0_kx:"));
  EXPECT_THAT(assembly, Not(HasSubstr("evil")));
}

TEST(CpuCode, UnknownCallsAreErrors) {
  for (const char* name : {"getpid", "llvm.nothing", "llvm.amdgcn.workitem.id.x", "llvm.sqrt"}) {
    EXPECT_THAT([&] { run(fmt::format("y[0] = x[0] + @{}<i32>()", name), 1); },
                ThrowsMessage<Error>(HasSubstr(name)));
  }
}

TEST(CpuCode, ADamagedObjectIsAnError) {
  EXPECT_THROW(BackendHarness("cpu").backend.load({.launches = {{"wf0_k"}}, .binary = "junk"}),
               Error);
}

TEST(CpuTarget, ABadArchOrWarpSizeNamesTheChoices) {
  const std::string host = BackendHarness("cpu").target.arch;
  EXPECT_THAT([] { BackendHarness("cpu", "z80"); }, ThrowsMessage<InputError>(HasSubstr(host)));
  EXPECT_THAT([] { BackendHarness("cpu", "", 32); },
              ThrowsMessage<InputError>(HasSubstr("Leave out warp=32")));
}

#ifdef __x86_64__
constexpr const char* oldest_arch = "x86-64";

TEST(CpuCode, SoftmaxOperationsAreFewInstructions) {
  const std::string assembly = BackendHarness("cpu", "x86-64-v3").emit(R"(
      input x: f32[16] output y: f32[8]
      kernel k {
        let a = x[ramp(0, 1, 8)]
        let b = x[ramp(8, 1, 8)]
        y[ramp(0, 1, 8) align 32 streaming] = fast_exp(select(a < b, b, a))
      })");
  EXPECT_EQ(occurrences(assembly, "vmaxps"), 2);
  EXPECT_EQ(occurrences(assembly, "vmovntps"), 1);
  EXPECT_THAT(assembly, Not(HasSubstr("vcmp")));
  EXPECT_THAT(assembly, Not(HasSubstr("call")));
}

TEST(CpuCode, EveryLevelUsesItsWholeVector) {
  const std::string text =
      "input x: f32[16] output y: f32[16] kernel k { y[ramp(0, 1, 16)] = tanh(x[ramp(0, 1, 16)]) }";
  EXPECT_THAT(BackendHarness("cpu", "x86-64-v2").emit(text), Not(HasSubstr("ymm")));
  EXPECT_THAT(BackendHarness("cpu", "x86-64-v3").emit(text), HasSubstr("ymm"));
  EXPECT_THAT(BackendHarness("cpu", "x86-64-v4").emit(text), HasSubstr("zmm"));
}
#else
constexpr const char* oldest_arch = "";
#endif

// With and without fused multiply-adds and f16 instructions.
class CpuMath : public ::testing::TestWithParam<const char*> {
 protected:
  static constexpr int lanes = 8;

  static CpuKernel elementwise(const std::string& function, DType from, DType to) {
    return CpuKernel(
        fmt::format(R"(input x: {}[n] output y: {}[n]
        kernel k {{ y[ramp(block_x * {lanes}, 1, {lanes})] = {f}(x[ramp(block_x * {lanes}, 1, {lanes})]) }})",
                    from.name(), to.name(), fmt::arg("lanes", lanes), fmt::arg("f", function)),
        GetParam());
  }

  // The largest `error(x, function(x))` over the special values and a sweep of all bit patterns.
  template <class Result = float, class Measure>
  static double worst(const std::string& function, const Measure& error, DType to = f32) {
    const CpuKernel kernel = elementwise(function, f32, to);
    const std::uint64_t step = test::is_full_run() ? 101 : 16411;
    std::vector<float> x{0,           -0.0F,     1,     -1,        infinity,
                         -infinity,   NAN,       -NAN,  0x1p-149F, 0x1p-126F,
                         88.72283F,   88.72284F, 65520, 0x1p-25F,  1 + 0x1p-11F,
                         1 + 0x3p-11F};
    x.reserve(x.size() + (std::uint64_t{1} << 32) / step + lanes);
    for (std::uint64_t bits = 0; bits >> 32 == 0 || x.size() % lanes != 0; bits += step) {
      x.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
    }
    std::vector<Result> y(x.size());
    kernel(std::ssize(x) / lanes, x, y);
    double largest = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double e = error(x[i], y[i]);
      if (std::isnan(e)) return e;
      largest = std::max(largest, e);
    }
    return largest;
  }

  static bool same(double a, double b) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  }

  static double worst_ulps(const std::string& function, double (*reference)(double)) {
    const double ulps = worst(function, [&](float x, float y) -> double {
      const double exact = reference(x);
      if (exact == 0 || !std::isfinite(static_cast<float>(exact))) {
        return same(static_cast<float>(exact), y) ? 0 : infinity;
      }
      return std::abs(y - exact) / std::ldexp(1, std::max(std::ilogb(exact), -126) - 23);
    });
    RecordProperty(function, fmt::format("{:.2f} ulp", ulps));
    return ulps;
  }
};

TEST_P(CpuMath, ExpLogTanhAndErfAreWithinFourUlps) {
  EXPECT_LE(worst_ulps("exp", std::exp), 4);
  EXPECT_LE(worst_ulps("log", std::log), 4);
  EXPECT_LE(worst_ulps("tanh", std::tanh), 4);
  EXPECT_LE(worst_ulps("erf", std::erf), 4);
}

TEST_P(CpuMath, FastExpKeepsItsContract) {
  const double relative = worst("fast_exp", [](float x, float y) -> double {
    const double exact = std::exp(static_cast<double>(x));
    if (std::isnan(x) || std::isinf(x) || x == 0) return same(exact, y) ? 0 : infinity;
    if (exact > 2e38 && y == infinity) return 0;
    return std::abs(y - exact) <= 2e-38 ? 0 : (std::abs(y - exact) - 2e-38) / exact;
  });
  RecordProperty("fast_exp", fmt::format("{:.2e}", relative));
  EXPECT_LE(relative, 8e-6);
}

TEST_P(CpuMath, CastsToF16RoundToNearestEven) {
  const auto wrong = [](float x, std::uint16_t y) {
    return same(runtime::float_from_bits(f16, runtime::float_to_bits(f16, x)),
                runtime::float_from_bits(f16, y))
               ? 0
               : 1;
  };
  EXPECT_EQ(worst<std::uint16_t>("f16", wrong, f16), 0);
}

TEST_P(CpuMath, EveryF16WidensExactly) {
  std::vector<std::uint16_t> x(1 << 16);
  std::iota(x.begin(), x.end(), 0);
  std::vector<float> y(x.size());
  elementwise("f32", f16, f32)(std::ssize(x) / lanes, x, y);
  for (const std::uint16_t bits : x) {
    ASSERT_TRUE(same(runtime::float_from_bits(f16, bits), y[bits])) << bits;
  }
}

TEST_P(CpuMath, OtherFunctionsComeFromTheCLibrary) {
  for (const char* type : {"f32", "f64"}) {
    const std::vector<double> x{2.5, 0.75};
    std::vector<double> y(2);
    CpuKernel(fmt::format(R"(input x: f64[2] output y: f64[2]
        kernel k {{
          let a = {}(x[ramp(0, 1, 2)])
          let rounded = floor(a) + ceil(a) + round(a) + max_number(a, 1.0) + min_number(a, 1.0)
          let rest = sin(a) + cos(a) + pow(a, a) + sqrt(a) + exp(a) + log(a) + tanh(a) + erf(a)
          y[ramp(0, 1, 2)] = f64(fma(a, rounded, rest))
        }})",
                          type),
              GetParam())(1, x, y);
    for (int i = 0; i < 2; ++i) {
      const double a = x[i];
      const double rest = std::sin(a) + std::cos(a) + std::pow(a, a) + std::sqrt(a) + std::exp(a) +
                          std::log(a) + std::tanh(a) + std::erf(a);
      EXPECT_NEAR(y[i], a * (i == 0 ? 10.5 : 3.75) + rest, 2e-5) << type;
    }
  }
}

// Loading fails if LLVM calls a helper function that we do not supply.
TEST_P(CpuMath, EveryOperationOfEveryTypeLoads) {
  const ir::TargetInfo target = BackendHarness("cpu", GetParam()).target;
  for (const int width : {1, 10}) {
    EXPECT_NO_THROW(CpuKernel(lowered::every_operation(target, width), GetParam())) << width;
  }
}

INSTANTIATE_TEST_SUITE_P(Levels, CpuMath, ::testing::Values("", oldest_arch));

}  // namespace
}  // namespace warpfold::codegen
