// Conversions between double and the float formats of 8 and 16 bits.
#pragma once

#include <cstdint>

#include "warpfold/dtype.h"

namespace warpfold::runtime {

/// The bits of a narrow float, apart from its sign, which is the highest.
struct NarrowFormat {
  int fraction_bits;
  int least_exponent;     ///< Of a normal number.
  std::uint64_t largest;  ///< The bits of the greatest finite value.
  bool has_infinity;      ///< It follows `largest`. Whatever else is above that is NaN.
  bool has_minus_zero;    ///< If not, those bits are the only NaN.

  std::uint64_t nan() const {
    return largest + 1 + (has_infinity ? std::uint64_t{1} << (fraction_bits - 1) : 0);
  }
};
NarrowFormat narrow_format(DType type);

/// The bits of `value` in any float type, rounded once to nearest even.
std::uint64_t float_to_bits(DType type, double value);
double float_from_bits(DType type, std::uint64_t bits);

}  // namespace warpfold::runtime
