// The float formats and rounding modes that chips have and the host lacks.
#pragma once

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>

namespace warpfold::codegen::emulator {

enum class Rounding : std::uint8_t { nearest_even, toward_zero, down, up };

/// A binary format with infinities, NaNs and subnormals, of at most 32 bits.
template <int exponent_bits, int fraction_bits>
struct FloatFormat {
  static constexpr int bias = (1 << (exponent_bits - 1)) - 1;
  static constexpr std::uint32_t sign = 1U << (exponent_bits + fraction_bits);
  static constexpr std::uint32_t infinity = sign - (1U << fraction_bits);

  static float decode(std::uint32_t bits) {
    const std::uint32_t magnitude = bits & (sign - 1);
    const std::uint32_t widened = magnitude << (23 - fraction_bits);
    // Read as an f32, the bits are too small by the difference of the two biases.
    constexpr auto scale = std::bit_cast<float>(std::uint32_t{254 - bias} << 23);
    const float value = magnitude >= infinity ? std::bit_cast<float>(widened | 0x7f800000)
                                              : std::bit_cast<float>(widened) * scale;
    return (bits & sign) != 0 ? -value : value;
  }

  /// Rounds once. Every NaN becomes the one whose fraction is all ones.
  static std::uint32_t encode(double value, Rounding mode = Rounding::nearest_even) {
    const bool negative = std::signbit(value);
    const std::uint32_t sign_bit = negative ? sign : 0;
    if (std::isnan(value)) return sign - 1;
    if (std::isinf(value)) return sign_bit | infinity;
    const std::uint64_t bits = std::bit_cast<std::uint64_t>(value) << 1 >> 1;
    const int exponent = static_cast<int>(bits >> 52) - 1023 + bias;
    const std::uint64_t one = std::uint64_t{1} << 52;
    const std::uint64_t significand = bits < one ? bits : (bits & (one - 1)) | one;
    const int dropped = std::min(52 - fraction_bits + std::max(1 - exponent, 0), 63);
    const std::uint64_t rest = significand & ((std::uint64_t{1} << dropped) - 1);
    const std::uint64_t half = std::uint64_t{1} << (dropped - 1);
    std::uint64_t result =
        (std::uint64_t(std::max(exponent - 1, 0)) << fraction_bits) + (significand >> dropped);
    const bool nearest = mode == Rounding::nearest_even;
    const bool outward = mode == (negative ? Rounding::down : Rounding::up);
    result += nearest ? rest + (result & 1) > half : outward && rest != 0;
    return sign_bit | std::min<std::uint64_t>(result, nearest || outward ? infinity : infinity - 1);
  }
};

using Half = FloatFormat<5, 10>;
using BFloat = FloatFormat<8, 7>;
using Tf32 = FloatFormat<8, 10>;
using E5m2 = FloatFormat<5, 2>;

/// It has no infinity, and uses the top exponent for numbers. So it is computed as the lower half
/// of a format with one more bit of exponent.
struct E4m3 {
  using Wider = FloatFormat<5, 3>;
  static constexpr std::uint32_t nan = 0x7f;

  static float decode(std::uint32_t bits) {
    const float magnitude = (bits & nan) == nan ? NAN : Wider::decode(bits & nan) * 256;
    return (bits & 0x80) != 0 ? -magnitude : magnitude;
  }
  static std::uint32_t encode(double x) {
    if (std::isnan(x)) return nan;
    return (std::signbit(x) ? 0x80 : 0) | std::min(Wider::encode(std::abs(x) / 256), nan - 1);
  }
};

/// `operation(operands...)`, with the host's arithmetic rounding that way.
template <class Operation, class... T>
auto rounded(Rounding mode, const Operation& operation, T... operands) {
  if (mode == Rounding::nearest_even) return operation(operands...);
  // Going through volatile values keeps the arithmetic between the two changes of mode.
  const auto opaque = [](auto value) {
    const volatile auto copy = value;
    return copy;
  };
  std::fesetround(mode == Rounding::up     ? FE_UPWARD
                  : mode == Rounding::down ? FE_DOWNWARD
                                           : FE_TOWARDZERO);
  const auto result = opaque(operation(opaque(operands)...));
  std::fesetround(FE_TONEAREST);
  return result;
}

/// Zero, with its sign, for a subnormal.
template <class T>
T flushed(T x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(T{0}, x) : x;
}

/// On every chip, +0 is above -0 in either order. A NaN is skipped, or with `nan` returned.
template <class T>
T extreme(T a, T b, bool greatest, bool nan) {
  if (std::isnan(a)) return nan ? a : b;
  if (std::isnan(b)) return nan ? b : a;
  const bool below = a < b || (a == b && std::signbit(a));
  return below == greatest ? b : a;
}

}  // namespace warpfold::codegen::emulator
