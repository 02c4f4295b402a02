// Operations on bits that the scalar and the vector unit share.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "codegen/emulator/amdgcn/code_object.h"

namespace warpfold::codegen::emulator::amdgcn {

/// The lowest `bits` bits, of which there are 1 to 32, as a signed number.
constexpr std::int32_t sign_extended(Word value, int bits) {
  return static_cast<std::int32_t>(value << (32 - bits)) >> (32 - bits);
}

template <class T>
T reversed(T x) {
  T result = 0;
  for (std::size_t i = 0; i < 8 * sizeof(T); ++i, x >>= 1) result = result << 1 | (x & 1);
  return result;
}

// These three give -1 where there is no bit to stop the count.

template <class T>
Word leading_zeros(T x) {
  return x == 0 ? ~Word{0} : std::countl_zero(x);
}
template <class T>
Word trailing_zeros(T x) {
  return x == 0 ? ~Word{0} : std::countr_zero(x);
}
template <class T>
Word leading_signs(T x) {
  return leading_zeros<T>(static_cast<std::make_signed_t<T>>(x) < 0 ? ~x : x);
}

/// `width` bits from `offset` up, extended as T's sign says.
template <class T>
T extract(T x, Word offset, Word width) {
  constexpr Word bits = 8 * sizeof(T);
  const T shifted = x >> (offset % bits);
  if (width == 0) return 0;
  if (width >= bits) return shifted;
  return static_cast<T>(static_cast<std::make_unsigned_t<T>>(shifted) << (bits - width)) >>
         (bits - width);
}

}  // namespace warpfold::codegen::emulator::amdgcn
