#include "runtime/half.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace warpfold::runtime {

NarrowFormat narrow_format(DType type) {
  switch (type.kind) {
    case DType::Kind::bfloat: return {7, -126, 0x7f7f, true, true};
    case DType::Kind::e4m3: return {3, -6, 0x7e, false, true};
    case DType::Kind::e5m2: return {2, -14, 0x7b, true, true};
    case DType::Kind::e4m3_fnuz: return {3, -7, 0x7f, false, false};
    case DType::Kind::e5m2_fnuz: return {2, -15, 0x7f, false, false};
    default: return {10, -14, 0x7bff, true, true};
  }
}

std::uint64_t float_to_bits(DType type, double value) {
  if (type == f64) return std::bit_cast<std::uint64_t>(value);
  if (type == f32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const NarrowFormat format = narrow_format(type);
  const std::uint64_t sign = std::signbit(value) ? std::uint64_t{1} << (type.bits - 1) : 0;
  if (std::isnan(value)) return sign | format.nan();
  if (std::isinf(value)) return sign | (format.largest + 1);
  const int exponent = std::max(std::ilogb(value), format.least_exponent);
  // The leading one, or a carry out of the fraction, adds itself to the exponent field.
  const auto significand = static_cast<std::uint64_t>(
      std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent)));
  const auto field = static_cast<std::uint64_t>(exponent - format.least_exponent);
  const std::uint64_t magnitude =
      std::min((field << format.fraction_bits) + significand, format.largest + 1);
  return magnitude == 0 && !format.has_minus_zero ? 0 : sign | magnitude;
}

double float_from_bits(DType type, std::uint64_t bits) {
  if (type == f64) return std::bit_cast<double>(bits);
  if (type == f32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const NarrowFormat format = narrow_format(type);
  const std::uint64_t sign_bit = std::uint64_t{1} << (type.bits - 1);
  const std::uint64_t magnitude = bits & (sign_bit - 1);
  double value = std::numeric_limits<double>::quiet_NaN();
  if (!format.has_minus_zero && magnitude == 0 && (bits & sign_bit) != 0) return value;
  if (format.has_infinity && magnitude == format.largest + 1) {
    value = std::numeric_limits<double>::infinity();
  } else if (magnitude <= format.largest) {
    const std::uint64_t field = std::max<std::uint64_t>(magnitude >> format.fraction_bits, 1) - 1;
    value = std::ldexp(static_cast<double>(magnitude - (field << format.fraction_bits)),
                       static_cast<int>(field) + format.least_exponent - format.fraction_bits);
  }
  return (bits & sign_bit) != 0 ? -value : value;
}

}  // namespace warpfold::runtime
