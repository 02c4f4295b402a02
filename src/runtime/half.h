// Conversions between double and the 16-bit float formats.
#pragma once

#include <cstdint>

#include "warpfold/dtype.h"

namespace warpfold::runtime {

/// The bits of `value` in any float type, rounded once to nearest even.
std::uint64_t float_to_bits(DType type, double value);
double float_from_bits(DType type, std::uint64_t bits);

}  // namespace warpfold::runtime
