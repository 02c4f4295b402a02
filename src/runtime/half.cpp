#include "runtime/half.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace warpfold::runtime {
namespace {

struct HalfFormat {
  int fraction_bits;
  int least_exponent;  // Of a normal number.
  std::uint64_t infinity;
};

constexpr std::uint64_t sign_bit = 0x8000;

HalfFormat format_of(DType type) {
  return type == f16 ? HalfFormat{10, -14, 0x7c00} : HalfFormat{7, -126, 0x7f80};
}

}  // namespace

std::uint64_t float_to_bits(DType type, double value) {
  if (type == f64) return std::bit_cast<std::uint64_t>(value);
  if (type == f32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const auto [fraction_bits, least_exponent, infinity] = format_of(type);
  const std::uint64_t sign = std::signbit(value) ? sign_bit : 0;
  if (std::isnan(value)) return sign | infinity | (1U << (fraction_bits - 1));
  if (std::isinf(value)) return sign | infinity;
  const int exponent = std::max(std::ilogb(value), least_exponent);
  // The leading one, or a carry out of the fraction, adds itself to the exponent field.
  const auto significand = static_cast<std::uint64_t>(
      std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent)));
  const auto field = static_cast<std::uint64_t>(exponent - least_exponent);
  return sign | std::min((field << fraction_bits) + significand, infinity);
}

double float_from_bits(DType type, std::uint64_t bits) {
  if (type == f64) return std::bit_cast<double>(bits);
  if (type == f32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const auto [fraction_bits, least_exponent, infinity] = format_of(type);
  const std::uint64_t magnitude = bits & (sign_bit - 1);
  double value = std::numeric_limits<double>::quiet_NaN();
  if (magnitude == infinity) {
    value = std::numeric_limits<double>::infinity();
  } else if (magnitude < infinity) {
    const std::uint64_t field = std::max<std::uint64_t>(magnitude >> fraction_bits, 1) - 1;
    value = std::ldexp(static_cast<double>(magnitude - (field << fraction_bits)),
                       static_cast<int>(field) + least_exponent - fraction_bits);
  }
  return (bits & sign_bit) != 0 ? -value : value;
}

}  // namespace warpfold::runtime
