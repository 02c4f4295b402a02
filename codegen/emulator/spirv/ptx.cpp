// NVIDIA's instructions, from the PTX ISA. An approximate one gives the nearest float.
#include <algorithm>
#include <bit>
#include <cfenv>
#include <charconv>
#include <cmath>
#include <functional>
#include <limits>

#include "codegen/emulator/spirv/intrinsics.h"
#include "runtime/half.h"

namespace warpfold::codegen::emulator::spirv {
namespace {

using std::bit_cast;
using std::int32_t;
using std::uint32_t;
using std::uint64_t;

enum class Mode : std::uint8_t { up, down, bfly, idx };

/// The operands are the mask, the value, and `b` and `c` of shfl.sync.
template <Mode mode>
uint32_t shuffle(Lane& lane) {
  const int b = lane.operands[2] & 31;
  const int clamp = lane.operands[3] & 31;
  const int segment_bits = (lane.operands[3] >> 8) & 31;
  const int first = lane.index & segment_bits;
  const int bound = first | (clamp & ~segment_bits);
  const int source = mode == Mode::up     ? lane.index - b
                     : mode == Mode::down ? lane.index + b
                     : mode == Mode::bfly ? lane.index ^ b
                                          : first | (b & ~segment_bits);
  const bool within = mode == Mode::up ? source >= bound : source <= bound;
  const uint32_t value = lane.read(within ? source : lane.index, 1);
  const bool in_warp = source >= 0 && source < lane.warp_size && lane.operands[2] <= 31;
  return in_warp || segment_bits != 0 ? value : lane.past_the_end(value);
}

int compute_capability(std::string_view arch) {
  int value = 0;
  if (arch.starts_with("sm_")) std::from_chars(arch.data() + 3, arch.data() + arch.size(), value);
  return value;
}

/// The operands are the value and the mask.
template <class T, auto combine>
uint32_t redux(Lane& lane) {
  const int capability = compute_capability(lane.arch);
  if constexpr (std::is_floating_point_v<T>) {
    const bool specific = lane.arch.ends_with('a') || lane.arch.ends_with('f');
    lane.require(capability / 10 == 10 && specific, "redux.sync on f32");
  }
  lane.require(capability >= 80, "redux.sync");
  T total = bit_cast<T>(lane.operands[0]);
  for (int other = 0; other < lane.warp_size; ++other) {
    if (other != lane.index && lane.active(other)) {
      total = combine(total, bit_cast<T>(lane.read(other, 0)));
    }
  }
  return bit_cast<uint32_t>(total);
}

template <bool greatest, bool nan>
float float_extreme(float a, float b) {
  const float result = extreme(a, b, greatest, nan);
  return std::isnan(result) ? bit_cast<float>(0x7fffffff) : result;
}

template <bool greatest, bool nan>
void add_float_extreme(Intrinsics& table) {
  const std::string name = std::string(greatest ? "max" : "min") + (nan ? ".NaN" : "");
  table[name + ".f32"] = function(float_extreme<greatest, nan>);
  table["llvm.nvvm.redux.sync.f" + name] = table["redux.sync." + name + ".f32"] =
      exchange(redux<float, float_extreme<greatest, nan>>, 1);
}

void add_cross_lane(Intrinsics& table) {
  table["llvm.nvvm.shfl.sync.up"] = exchange(shuffle<Mode::up>, 0);
  table["llvm.nvvm.shfl.sync.down"] = exchange(shuffle<Mode::down>, 0);
  table["llvm.nvvm.shfl.sync.bfly"] = exchange(shuffle<Mode::bfly>, 0);
  table["llvm.nvvm.shfl.sync.idx"] = exchange(shuffle<Mode::idx>, 0);

  constexpr auto least = [](auto a, auto b) { return std::min(a, b); };
  constexpr auto greatest = [](auto a, auto b) { return std::max(a, b); };
  table["llvm.nvvm.redux.sync.add"] = exchange(redux<uint32_t, std::plus{}>, 1);
  table["llvm.nvvm.redux.sync.and"] = exchange(redux<uint32_t, std::bit_and{}>, 1);
  table["llvm.nvvm.redux.sync.or"] = exchange(redux<uint32_t, std::bit_or{}>, 1);
  table["llvm.nvvm.redux.sync.xor"] = exchange(redux<uint32_t, std::bit_xor{}>, 1);
  table["llvm.nvvm.redux.sync.min"] = exchange(redux<int32_t, least>, 1);
  table["llvm.nvvm.redux.sync.max"] = exchange(redux<int32_t, greatest>, 1);
  table["llvm.nvvm.redux.sync.umin"] = exchange(redux<uint32_t, least>, 1);
  table["llvm.nvvm.redux.sync.umax"] = exchange(redux<uint32_t, greatest>, 1);
  add_float_extreme<false, false>(table);
  add_float_extreme<false, true>(table);
  add_float_extreme<true, false>(table);
  add_float_extreme<true, true>(table);
}

template <int rounding, class T>
T fused(T a, T b, T c) {
  if (rounding == FE_TONEAREST) return std::fma(a, b, c);
  // Being volatile keeps the arithmetic between the two changes of mode.
  const volatile T first = a;
  std::fesetround(rounding);
  const volatile T result = std::fma(first, b, c);
  std::fesetround(FE_TONEAREST);
  return result;
}

template <class T, int rounding>
void add_rounded(Intrinsics& table, const std::string& suffix) {
  table["llvm.nvvm.fma." + suffix] = function(fused<rounding, T>);
  table["llvm.nvvm.add." + suffix] = function([](T a, T b) { return fused<rounding>(a, T{1}, b); });
}

template <class T>
int32_t nearest_integer(T x) {
  using Limits = std::numeric_limits<int32_t>;
  return std::isnan(x) ? 0 : std::clamp<double>(std::rint(x), Limits::min(), Limits::max());
}

template <class T>
void add_arithmetic(Intrinsics& table, const std::string& letter) {
  add_rounded<T, FE_TONEAREST>(table, "rn." + letter);
  add_rounded<T, FE_TOWARDZERO>(table, "rz." + letter);
  add_rounded<T, FE_DOWNWARD>(table, "rm." + letter);
  add_rounded<T, FE_UPWARD>(table, "rp." + letter);
  const auto add = [&](const std::string& name, auto body) {
    table["llvm.nvvm." + name + "." + letter] = function(body);
  };
  add("mul.rn", [](T a, T b) { return a * b; });
  add("div.rn", [](T a, T b) { return a / b; });
  add("div.approx", [](T a, T b) { return a * (1 / b); });
  add("sqrt.rn", [](T x) { return std::sqrt(x); });
  add("sqrt.approx", [](T x) { return std::sqrt(x); });
  add("rsqrt.approx", [](T x) -> T { return 1 / std::sqrt(double{x}); });
  add("floor", [](T x) { return std::floor(x); });
  add("trunc", [](T x) { return std::trunc(x); });
  add("round", [](T x) { return std::rint(x); });
  add("saturate", [](T x) { return x > 0 ? std::min(x, T{1}) : 0; });
  table["llvm.nvvm." + letter + "2i.rn"] = function(nearest_integer<T>);
  table["llvm.nvvm.fabs.f" + std::to_string(8 * sizeof(T))] =
      function([](T x) { return std::abs(x); });
}

void add_approximations(Intrinsics& table) {
  table["llvm.nvvm.ex2.approx.f32"] = function([](float x) { return std::exp2(x); });
  table["llvm.nvvm.ex2.approx.ftz.f32"] = table["ex2.approx.ftz.f32"] =
      function([](float x) { return flushed(std::exp2(x)); });
  table["llvm.nvvm.rcp.approx.ftz.f"] = table["rcp.approx.ftz.f32"] =
      function([](float x) { return flushed(1 / flushed(x)); });
  // It ignores the lower word of its operand, and clears that of its result.
  table["llvm.nvvm.rcp.approx.ftz.d"] = function([](double x) {
    const auto upper = [](double value) {
      if (std::fpclassify(value) == FP_SUBNORMAL) return std::copysign(0.0, value);
      return std::isnan(value) ? value : bit_cast<double>(bit_cast<uint64_t>(value) >> 32 << 32);
    };
    return upper(1 / upper(x));
  });
}

template <DType type>
void add_half(Intrinsics& table) {
  table["cvt.f32." + type.name()] = function(
      [](uint32_t bits) -> float { return runtime::float_from_bits(type, bits & 0xffff); });
  table["cvt.rn." + type.name() + ".f32"] =
      function([](float x) -> uint32_t { return runtime::float_to_bits(type, x); });
  table["cvt.rn." + type.name() + "x2.f32"] = function([](float upper, float lower) -> uint32_t {
    return runtime::float_to_bits(type, upper) << 16 | runtime::float_to_bits(type, lower);
  });
}

void add_conversions(Intrinsics& table) {
  add_half<f16>(table);
  add_half<bf16>(table);
  table["llvm.nvvm.d2i.lo"] = function([](double x) -> uint32_t { return bit_cast<uint64_t>(x); });
  table["llvm.nvvm.d2i.hi"] =
      function([](double x) -> uint32_t { return bit_cast<uint64_t>(x) >> 32; });
  table["llvm.nvvm.lohi.i2d"] = function(
      [](uint32_t low, uint32_t high) { return bit_cast<double>(uint64_t{high} << 32 | low); });
}

/// The carry chains with which libdevice reduces a large argument of sin or cos.
void add_wide_arithmetic(Intrinsics& table) {
  using Wide = __uint128_t;
  /// Comes back in two registers, as LLVM's pair of any integer types does.
  struct Pair {
    uint64_t low;
    uint64_t high;
  };
  static constexpr auto split = [](Wide x) {
    return Pair{static_cast<uint64_t>(x), static_cast<uint64_t>(x >> 64)};
  };
  static constexpr auto join = [](uint64_t low, uint64_t high) { return Wide{high} << 64 | low; };

  table["mad.lo.cc.u32 madc.hi.u32"] = function([](uint32_t a, uint32_t b, uint32_t c) {
    const uint64_t result = uint64_t{a} * b + c;
    return Pair{result, result >> 32};
  });
  table["add.cc.u32 addc.cc.u32 addc.cc.u32 addc.u32"] =
      function([](uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
        return split(join(a, b) + join(c, d));
      });
  table["sub.cc.u32 subc.cc.u32 subc.cc.u32 subc.u32"] =
      function([](uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
        return split(join(a, b) - join(c, d));
      });
  table[(
      "mul.lo.u32 mul.hi.u32 mad.lo.cc.u32 madc.hi.u32 mad.lo.cc.u32 madc.hi.cc.u32 "
      "madc.hi.u32 mad.lo.cc.u32 addc.u32")] =
      function([](uint64_t a, uint64_t b) { return split(Wide{a} * b); });
  table[(
      "mad.lo.cc.u32 madc.hi.cc.u32 madc.hi.u32 mad.lo.cc.u32 madc.hi.cc.u32 madc.hi.u32 "
      "mad.lo.cc.u32 madc.lo.cc.u32 addc.u32")] =
      function([](uint64_t a, uint64_t b, uint64_t c) { return split(Wide{a} * b + c); });
}

}  // namespace

Intrinsics ptx_intrinsics() {
  Intrinsics table = {
      {"llvm.nvvm.read.ptx.sreg.tid.x", function(running_thread)},
      {"llvm.nvvm.read.ptx.sreg.ctaid.x", function(running_block)},
      {"llvm.nvvm.barrier.cta.sync.aligned.all", {Intrinsic::Kind::barrier}},
      {"llvm.nvvm.prefetch.global.L2", {Intrinsic::Kind::hint}},
      {"prefetch.global.L2", {Intrinsic::Kind::hint}},
  };
  add_cross_lane(table);
  add_arithmetic<float>(table, "f");
  add_arithmetic<double>(table, "d");
  add_approximations(table);
  add_conversions(table);
  add_wide_arithmetic(table);
  return table;
}

}  // namespace warpfold::codegen::emulator::spirv
