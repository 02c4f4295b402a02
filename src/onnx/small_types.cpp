#include "onnx/small_types.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "onnx/expressions.h"

namespace warpfold::graph::onnx {
namespace {

constexpr std::array<SmallType, 8> small_types{{
    {21, "uint4", 4, u8},
    {22, "int4", 4, i8},
    {23, "float4e2m1", 4, f32, 2},
    {24, "float8e8m0", 8, f32, 8},
    {25, "uint2", 2, u8},
    {26, "int2", 2, i8},
    {27, "float6e2m3", 6, f32, 2},
    {28, "float6e3m2", 6, f32, 3},
}};

int fraction_bits(const SmallType& type) { return type.bits - 1 - type.exponent_bits; }
int bias(const SmallType& type) { return (1 << (type.exponent_bits - 1)) - 1; }

/// The fields of a small float fit in those of f8e4m3, which then gives this much less.
double excess_over_fp8(const SmallType& type) { return std::ldexp(1, 7 - bias(type)); }

Expr exponent_value(const Expr& code) {
  return select(code == 0, number(f32, 0x1p-127),
                select(code == 255, number(f32, std::numeric_limits<double>::quiet_NaN()),
                       bitcast(f32, cast(u32, code) << 23)));
}

Expr exponent_field(const Expr& x) { return (bitcast(u32, cast(f32, x)) >> 23) & 255; }

}  // namespace

const SmallType* small_type(std::int64_t code) {
  const auto* found = std::ranges::find(small_types, code, &SmallType::code);
  return found == small_types.end() ? nullptr : found;
}

double SmallType::least() const {
  if (held_as.is_float()) return -greatest();
  return held_as.is_signed() ? -greatest() - 1 : 0;
}

double SmallType::greatest() const {
  if (!held_as.is_float()) return (1 << (held_as.is_signed() ? bits - 1 : bits)) - 1;
  return std::ldexp(2 - std::ldexp(1, -fraction_bits(*this)), bias(*this) + 1);
}

Expr SmallType::decode(const Expr& byte) const {
  const int sign = 1 << (bits - 1);
  if (held_as == u8) return byte;
  if (held_as == i8) return cast(i8, byte ^ sign) - sign;
  if (is_exponent()) return exponent_value(byte);
  const Expr fields = (byte & sign) << (8 - bits) | (byte & (sign - 1))
                                                        << (3 - fraction_bits(*this));
  return cast(f32, bitcast(f8e4m3, fields)) * excess_over_fp8(*this);
}

Expr SmallType::encode(const Expr& value) const {
  if (!held_as.is_float()) return cast(u8, value) & ((1 << bits) - 1);
  if (is_exponent()) return cast(u8, exponent_field(value));
  const Expr fields = bitcast(u8, cast(f8e4m3, value / excess_over_fp8(*this)));
  return (fields & 128) >> (8 - bits) | (fields & 127) >> (3 - fraction_bits(*this));
}

Expr SmallType::nearest(const Expr& x) const {
  if (!held_as.is_float()) {
    if (!x.type().is_float()) return decode(encode(x));
    const Expr whole = round(widen(x));
    return cast(held_as, select(whole >= least() && whole <= greatest(), whole, 0));
  }
  // These floats have no NaN, which becomes zero.
  const Expr real = cast(x.type() == f64 ? f64 : f32, x);
  const Expr within = select(is_nan(real), 0, min(max(real, least()), greatest()));
  const auto step_at = [&](int exponent) {
    return number(real.type(), std::ldexp(1, exponent - fraction_bits(*this)));
  };
  Expr step = step_at(1 - bias(*this));
  for (int exponent = 2 - bias(*this); exponent <= bias(*this) + 1; ++exponent) {
    step = select(abs(within) >= std::ldexp(1, exponent), step_at(exponent), step);
  }
  return cast(f32, round(within / step) * step);
}

Expr power_of_two(const Expr& x, std::string_view round_mode, bool saturate) {
  const Expr size = abs(cast(x.type() == f64 ? f64 : f32, x));
  // Rounding to f32 may have reached the next power.
  const Expr rough = cast(i32, min(exponent_field(size), 254));
  const Expr below = rough - cast(i32, rough > 0 && exponent_value(rough) > size);
  const Expr power = cast(size.type(), exponent_value(below));
  const Expr goes_up = round_mode == "up"        ? size > power
                       : round_mode == "nearest" ? size >= power * 1.5
                                                 : size == highest(size.type());
  const Expr code = min(below + cast(i32, goes_up), saturate ? 254 : 255);
  return exponent_value(select(is_nan(size), 255, code));
}

Expr packed_item(const Tensor& bytes, const Index& row, const Expr& position, int bits) {
  const auto byte = [&](const Expr& at) { return bytes(joined(row, {at})); };
  if (bits == 8) return byte(position);
  const int mask = (1 << bits) - 1;
  if (8 % bits == 0) {
    const int per_byte = 8 / bits;
    return (byte(position / per_byte) >> cast(u8, position % per_byte * bits)) & mask;
  }
  const Expr first = position * bits;
  const Expr both = cast(u32, byte(first / 8)) | cast(u32, byte((first + (bits - 1)) / 8)) << 8;
  return cast(u8, both >> cast(u32, first % 8)) & mask;
}

}  // namespace warpfold::graph::onnx
