// The vector unit's float arithmetic. An f16 operation is computed in f32, where rounding a second
// time changes no sum, product, quotient or root. Approximations give the host's result.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numbers>

#include "codegen/emulator/amdgcn/operations.h"
#include "codegen/emulator/floats.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using std::uint64_t;

/// Adds operations on `T` for each type that is computed in it. In a name, {0} stands for that
/// type's suffix, and in a signature x stands for its letter.
template <class T>
class Family {
 public:
  explicit Family(Operations& table) : table_(table) {}

  void add(std::string_view names, const Operation& operation) const {
    for (const char letter : std::string_view(sizeof(T) == sizeof(float) ? "hf" : "d")) {
      Operation typed = operation;
      std::ranges::replace(typed.types, 'x', letter);
      const char* suffix = letter == 'h' ? "f16" : letter == 'f' ? "f32" : "f64";
      table_.add(fmt::format(fmt::runtime(names), suffix), typed);
    }
  }
  template <class F>
  void add(std::string_view names, const char* types, F function) const {
    add(names, {types, lanewise(function)});
  }

 private:
  Operations& table_;
};

template <class T>
int exponent_bits(T x) {
  constexpr int fraction = std::numeric_limits<T>::digits - 1;
  return static_cast<int>(std::bit_cast<BitsOf<T>>(std::abs(x)) >> fraction);
}

template <class T>
T fraction_of(T x, T below_one) {
  return std::min(x - std::floor(x), below_one);
}

template <class T>
int frexp_exponent(T x) {
  return std::isfinite(x) && x != 0 ? std::ilogb(x) + 1 : 0;
}

template <class T>
void add_arithmetic(Operations& t) {
  const Family<T> f(t);
  f.add("v_add_{0}", "x=xx", [](T a, T b) { return a + b; });
  f.add("v_sub_{0}", "x=xx", [](T a, T b) { return a - b; });
  f.add("v_subrev_{0}", "x=xx", [](T a, T b) { return b - a; });
  f.add("v_mul_{0}", "x=xx", [](T a, T b) { return a * b; });
  f.add("v_floor_{0}", "x=x", [](T a) { return std::floor(a); });
  f.add("v_ceil_{0}", "x=x", [](T a) { return std::ceil(a); });
  f.add("v_trunc_{0}", "x=x", [](T a) { return std::trunc(a); });
  f.add("v_rndne_{0}", "x=x", [](T a) {
    return std::isfinite(a) ? std::copysign(a - std::remainder(a, T{1}), a) : quieted(a);
  });
  f.add("v_frexp_mant_{0}", "x=x", [](T a) { return std::ldexp(a, -frexp_exponent(a)); });

  constexpr bool wide = sizeof(T) == sizeof(double);
  const auto scale = [](T a, int by) { return std::ldexp(a, by); };
  const auto exponent = [](T a) { return frexp_exponent(a); };
  t.add(wide ? "v_ldexp_f64" : "v_ldexp_f32", wide ? "d=du" : "f=fu", scale);
  t.add(wide ? "v_frexp_exp_i32_f64" : "v_frexp_exp_i32_f32", wide ? "u=d" : "u=f", exponent);
  t.add(wide ? "v_fract_f64" : "v_fract_f32", wide ? "d=d" : "f=f",
        [](T a) { return fraction_of(a, 1 - std::numeric_limits<T>::epsilon() / 2); });
  if constexpr (!wide) {
    t.add("v_ldexp_f16", "h=hs", scale);
    t.add("v_frexp_exp_i16_f16", "s=h", exponent);
    t.add("v_fract_f16", "h=h", [](T a) { return fraction_of(a, 1 - 0x1p-11F); });
  }
}

enum class Nan : std::uint8_t { skipped, skipped_if_quiet, kept };

template <Nan nan, class T>
T pick(T a, T b, bool greatest) {
  const bool keep =
      nan == Nan::kept || (nan == Nan::skipped_if_quiet && (is_signalling(a) || is_signalling(b)));
  return quieted(extreme(a, b, greatest, keep));
}

template <Nan nan, class T>
struct Extremes {
  static T min(T a, T b) { return pick<nan>(a, b, false); }
  static T max(T a, T b) { return pick<nan>(a, b, true); }

  /// In the order of `add_extremes`.
  static std::array<Compute, 7> computes() {
    std::array<Compute, 7> all{lanewise([](T a, T b) { return min(a, b); }),
                               lanewise([](T a, T b) { return max(a, b); })};
    if constexpr (sizeof(T) == sizeof(float)) {
      all[2] = lanewise([](T a, T b, T c) { return min(min(a, b), c); });
      all[3] = lanewise([](T a, T b, T c) { return max(max(a, b), c); });
      all[4] = lanewise([](T a, T b, T c) { return max(min(a, b), c); });
      all[5] = lanewise([](T a, T b, T c) { return min(max(a, b), c); });
      all[6] = lanewise([](T a, T b, T c) {
        if (std::isunordered(a, b) || std::isnan(c)) return min(min(a, b), c);
        return max(min(a, b), min(max(a, b), c));
      });
    }
    return all;
  }
};

template <class T>
void add_extremes(Operations& t) {
  constexpr std::array<std::pair<const char*, const char*>, 7> names{{{"min", "minimum"},
                                                                      {"max", "maximum"},
                                                                      {"min3", "minimum3"},
                                                                      {"max3", "maximum3"},
                                                                      {"minmax", "minimummaximum"},
                                                                      {"maxmin", "maximumminimum"},
                                                                      {"med3", nullptr}}};
  const auto skipping = Extremes<Nan::skipped, T>::computes();
  const auto ieee = Extremes<Nan::skipped_if_quiet, T>::computes();
  const auto keeping = Extremes<Nan::kept, T>::computes();
  const Family<T> f(t);
  for (std::size_t i = 0; i < names.size() && skipping[i] != nullptr; ++i) {
    const char* types = i < 2 ? "x=xx" : "x=xxx";
    f.add(fmt::format("v_{0}_{{0}} v_{0}_num_{{0}}", names[i].first),
          {.types = types, .compute = skipping[i], .in_ieee_mode = ieee[i]});
    if (names[i].second != nullptr) {
      f.add(fmt::format("v_{}_{{0}}", names[i].second), {types, keeping[i]});
    }
  }
}

#ifdef __x86_64__
/// Products of matrices spend their time here, and std::fma is otherwise a call for each lane.
[[gnu::target("avx2,fma")]] void hardware_fma(const Sources& in, Word* __restrict out, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    const auto source = [&](int i) { return lane_value<float>(in.lanes[i], lane); };
    set_lane(out, lane, __builtin_fmaf(source(0), source(1), source(2)));
  }
}
#endif

Compute fma_f32() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return hardware_fma;
#endif
  return lanewise([](float a, float b, float c) { return std::fma(a, b, c); });
}

/// Rounds so that rounding again, to a half, gives what rounding once would have.
float sticky(double exact) {
  const auto near = static_cast<float>(exact);
  if (near == exact || !std::isfinite(near)) return near;
  return std::bit_cast<float>((std::bit_cast<Word>(near) - (std::abs(near) > std::abs(exact))) | 1);
}

template <class Format>
float dot2(Word a, Word b, float c) {
  const auto item = [](Word pair, int at) { return double{Format::decode(field(pair, at, 16))}; };
  return static_cast<float>(item(a, 0) * item(b, 0) + item(a, 16) * item(b, 16) + c);
}

void add_multiply_adds(Operations& t) {
  const auto add = [&](const char* names, const char* accumulating, char x, Compute compute) {
    t.add(names, {std::string{x, '=', x, x, x}, compute});
    t.add(accumulating, {std::string{x, '+', x, x, x}, compute});
  };
  add("v_fma_f32 v_fmaak_f32 v_fmamk_f32", "v_fmac_f32", 'f', fma_f32());
  add("v_fma_f64", "v_fmac_f64", 'd',
      lanewise([](double a, double b, double c) { return std::fma(a, b, c); }));
  add("v_fma_f16 v_fma_legacy_f16 v_fmaak_f16 v_fmamk_f16", "v_fmac_f16", 'h',
      lanewise([](float a, float b, float c) { return sticky(double{a} * b + c); }));
  // These round their product, and have no subnormals in any mode.
  add("v_mad_f32 v_madak_f32 v_madmk_f32", "v_mac_f32", 'f',
      lanewise([](float a, float b, float c) {
        return flushed(flushed(flushed(a) * flushed(b)) + flushed(c));
      }));
  add("v_mad_f16 v_mad_legacy_f16 v_madak_f16 v_madmk_f16", "v_mac_f16", 'h',
      lanewise([](float a, float b, float c) {
        const auto narrow = [](float x) {
          const float half = Half::decode(Half::encode(x));
          return std::abs(half) < 0x1p-14F ? std::copysign(0.0F, x) : half;
        };
        return narrow(narrow(narrow(a) * narrow(b)) + narrow(c));
      }));
  // In these, zero times anything is zero.
  t.add("v_mul_legacy_f32 v_mul_dx9_zero_f32", "f=ff",
        [](float a, float b) { return a == 0 || b == 0 ? 0 : a * b; });
  add("v_fma_legacy_f32 v_fma_dx9_zero_f32", "v_fmac_legacy_f32 v_fmac_dx9_zero_f32", 'f',
      lanewise(
          [](float a, float b, float c) { return a == 0 || b == 0 ? 0 + c : std::fma(a, b, c); }));

  const auto halves = [](Word a, Word b, float c) { return dot2<Half>(a, b, c); };
  const auto bfloats = [](Word a, Word b, float c) { return dot2<BFloat>(a, b, c); };
  t.add("v_dot2_f32_f16", "f=HHf", halves);
  t.add("v_dot2c_f32_f16 v_dot2acc_f32_f16", "f+HHf", halves);
  t.add("v_dot2_f16_f16", "h=HHh", halves);
  t.add("v_dot2_f32_bf16", "f=GGf", bfloats);
  t.add("v_dot2c_f32_bf16 v_dot2acc_f32_bf16", "f+GGf", bfloats);
  t.add("v_dot2_bf16_bf16", "g=GGg", bfloats);
}

/// The sine of `turns` whole turns, which is exact at each quarter.
float sine_of_turns(double turns) {
  const double near = std::remainder(turns, 1.0);
  const double folded = std::abs(near) > 0.25 ? std::copysign(0.5, near) - near : near;
  return static_cast<float>(std::sin(2 * std::numbers::pi * folded));
}

/// The 53 bits of 2 / pi that step `segment` of reducing the angle `x` needs.
double trig_preop(double x, Word segment) {
  static constexpr std::array<uint64_t, 19> two_over_pi = {
      0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484,
      0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f,
      0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d, 0x7527bac7ebe5f17b,
      0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
  const int exponent = exponent_bits(x);
  const int shift = static_cast<int>(segment & 31) * 53 + std::max(exponent - 1077, 0);
  uint64_t bits = 0;
  for (int i = shift; i < shift + 53; ++i) {
    bits = bits << 1 | (i < 1201 ? (two_over_pi[i / 64] >> (63 - i % 64)) & 1 : 0);
  }
  return std::ldexp(static_cast<double>(bits), (exponent >= 1968 ? 128 : 0) - 53 - shift);
}

// The f32 ones have no subnormals in any mode. No half is that small.
void add_approximations(Operations& t) {
  const Family<float> f(t);
  const auto reciprocal = [](float x) { return flushed(1 / flushed(x)); };
  f.add("v_rcp_{0}", "x=x", reciprocal);
  t.add("v_rcp_iflag_f32", "f=f", reciprocal);
  f.add("v_sqrt_{0}", "x=x", [](float x) { return std::sqrt(flushed(x)); });
  f.add("v_rsq_{0}", "x=x",
        [](float x) { return static_cast<float>(1 / std::sqrt(double{flushed(x)})); });
  f.add("v_exp_{0}", "x=x", [](float x) { return flushed(std::exp2(x)); });
  f.add("v_log_{0}", "x=x", [](float x) { return std::log2(flushed(x)); });
  f.add("v_sin_{0}", "x=x", [](float x) { return sine_of_turns(x); });
  f.add("v_cos_{0}", "x=x", [](float x) { return sine_of_turns(std::remainder(x, 1.0) + 0.25); });
  t.add("v_rcp_f64", "d=d", [](double x) { return 1 / x; });
  t.add("v_sqrt_f64", "d=d", [](double x) { return std::sqrt(x); });
  t.add("v_rsq_f64", "d=d", [](double x) { return 1 / std::sqrt(x); });
  t.add("v_trig_preop_f64", "d=du", [](double x, Word segment) { return trig_preop(x, segment); });
}

/// A quotient is refined from a reciprocal. These three keep every step of that in range.
template <class T>
struct Division {
  using Limits = std::numeric_limits<T>;
  static constexpr bool wide = sizeof(T) == sizeof(double);
  static constexpr int step = wide ? 128 : 64;

  /// Scales `x`, which is `d` or `n`. The flag says that only one of the two is scaled.
  static Flagged<T> scale(T x, T d, T n) {
    if (n == 0 || d == 0) return {Limits::quiet_NaN(), false};
    const auto scaled = [x](bool if_so, int by) { return if_so ? std::ldexp(x, by) : x; };
    if (exponent_bits(n) - exponent_bits(d) >= (wide ? 768 : 96))
      return {scaled(x == d, step), true};
    if (std::abs(d) < Limits::min()) return {scaled(true, step), false};
    const bool tiny_quotient = std::abs(n / d) < Limits::min();
    if (std::abs(1 / d) < Limits::min()) {
      return {scaled(!tiny_quotient || x == d, -step), tiny_quotient};
    }
    if (tiny_quotient) return {scaled(x == n, step), true};
    return {scaled(exponent_bits(n) <= (wide ? 53 : 23), step), false};
  }

  /// A multiply-add that also undoes the scaling of the quotient `c`, and still rounds once.
  static T fmas(T a, T b, T c, bool scaled) {
    const T sum = std::fma(a, b, c);
    if (!scaled || !std::isfinite(sum)) return sum;
    if (std::abs(c) >= 1) return std::ldexp(sum, step);
    // The result may be subnormal. What the first rounding dropped decides a tie in the second.
    const T dropped = std::fma(a, b, c - sum);
    const long double nudge =
        dropped == 0 ? 0 : std::copysign(sum * Limits::epsilon() / 64, dropped);
    return static_cast<T>(std::ldexp(sum + nudge, -step));
  }

  static T fixup(T quotient, T d, T n) {
    if (std::isnan(n) || std::isnan(d)) return quieted(std::isnan(n) ? n : d);
    if (n == 0 || d == 0 || std::isinf(n) || std::isinf(d)) return n / d;
    const bool underflows = exponent_bits(n) - exponent_bits(d) < (wide ? -1075 : -150);
    const T size = underflows ? 0 : std::isnan(quotient) ? Limits::infinity() : std::abs(quotient);
    return std::signbit(n) != std::signbit(d) ? -size : size;
  }

  static void add_to(Operations& t) {
    t.add(wide ? "v_div_scale_f64" : "v_div_scale_f32", wide ? "dm=ddd" : "fm=fff",
          [](T x, T d, T n) { return scale(x, d, n); });
    t.add(wide ? "v_div_fmas_f64" : "v_div_fmas_f32", wide ? "d=dddm" : "f=fffm",
          [](T a, T b, T c, bool scaled) { return fmas(a, b, c, scaled); });
    Family<T>(t).add("v_div_fixup_{0} v_div_fixup_legacy_{0}", "x=xxx",
                     [](T quotient, T d, T n) { return fixup(quotient, d, n); });
  }
};

}  // namespace

void add_float_operations(Operations& table) {
  add_arithmetic<float>(table);
  add_arithmetic<double>(table);
  add_extremes<float>(table);
  add_extremes<double>(table);
  add_multiply_adds(table);
  add_approximations(table);
  Division<float>::add_to(table);
  Division<double>::add_to(table);
}

}  // namespace warpfold::codegen::emulator::amdgcn
