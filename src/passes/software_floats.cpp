#include "passes/software_floats.h"

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "runtime/half.h"

namespace warpfold::passes {
namespace {

constexpr int f32_fraction_bits = 23;
constexpr int f32_bias = 127;
constexpr int sign_of_byte = 0x80;
constexpr int byte_to_top = 24;

// How the bits of an fp8's normal numbers lie in those of an f32.
struct Widening {
  explicit Widening(DType type)
      : format(runtime::narrow_format(type)),
        shift(f32_fraction_bits - format.fraction_bits),
        bias_gap((f32_bias + format.least_exponent - 1) << f32_fraction_bits),
        largest(static_cast<int>(format.largest)),
        // The last place of this number is the least subnormal.
        magic(std::ldexp(1.0F, format.least_exponent + shift)) {}

  runtime::NarrowFormat format;
  int shift;
  int bias_gap;
  int largest;
  float magic;
};

Expr number_like(const Expr& x, double value) { return ir::real_constant(x->type, value); }

}  // namespace

Expr widen_fp8(const Expr& x) {
  const Widening w(x->type);
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  const Expr bits = cast(i32, bitcast(u8, x));
  const Expr magnitude = bits & (sign_of_byte - 1);
  const Expr subnormal = bitcast(f32, magnitude | std::bit_cast<int>(w.magic)) - w.magic;
  Expr value = select(magnitude < 1 << w.format.fraction_bits, subnormal,
                      bitcast(f32, (magnitude << w.shift) + w.bias_gap));
  value =
      select(w.format.has_minus_zero ? magnitude > w.largest : bits == sign_of_byte, nan, value);
  if (w.format.has_infinity) value = select(magnitude == w.largest + 1, highest(f32), value);
  return bitcast(f32, bitcast(i32, value) | (bits & sign_of_byte) << byte_to_top);
}

Expr narrow_to_fp8(DType type, const Expr& x) {
  const Widening w(type);
  const Expr a = abs(x);
  const Expr bits = bitcast(i32, a);
  const Expr to_even = (bits >> w.shift & 1) + ((1 << (w.shift - 1)) - 1);
  const Expr normal = min((bits - w.bias_gap + to_even) >> w.shift, w.largest + 1);
  const Expr subnormal = bitcast(i32, a + w.magic) - std::bit_cast<int>(w.magic);
  const Expr magnitude = select(a < std::ldexp(1.0F, w.format.least_exponent), subnormal,
                                select(is_nan(a), static_cast<int>(w.format.nan()), normal));
  const Expr with_sign = magnitude | (bitcast(i32, x) >> byte_to_top & sign_of_byte);
  return bitcast(
      type, cast(u8, w.format.has_minus_zero ? with_sign : select(magnitude == 0, 0, with_sign)));
}

// 2^n is applied in two halves, so that a subnormal result is rounded once.
Expr software_exp2(const Expr& x) {
  const bool wide = x->type == f64;
  const DType integer = wide ? i64 : i32;
  const int fraction_bits = wide ? 52 : f32_fraction_bits;
  const int bias = wide ? 1023 : f32_bias;
  const Expr limit = number_like(x, 2 * (bias - 1));
  const Expr bounded = select(x > limit, limit, select(x < -limit, -limit, x));
  // Adding this rounds to an integer, and leaves that integer in the low bits.
  const Expr rounder = number_like(x, std::ldexp(1.5, fraction_bits));
  const Expr shifted = bounded + rounder;
  const Expr n = bitcast(integer, shifted) - bitcast(integer, rounder);
  const auto power = [&](const Expr& k) { return bitcast(x->type, (k + bias) << fraction_bits); };
  const Expr rest = (bounded - (shifted - rounder)) * number_like(x, std::numbers::ln2);
  return exp(rest) * power(n >> 1) * power(n - (n >> 1));
}

Expr software_expm1(const Expr& x) {
  const Expr t = tanh(x * number_like(x, 0.5));
  const Expr tiny = number_like(x, x->type == f64 ? 0x1p-54 : 0x1p-25);
  return select(abs(x) < tiny, x,
                select(abs(x) < number_like(x, 0.75), (t + t) / (1 - t), exp(x) - 1));
}

// The quotient makes up for what 1 + x lost in rounding.
Expr software_log1p(const Expr& x) {
  const Expr sum = 1 + x;
  return select(sum == 1 || sum == highest(x->type), x, log(sum) * (x / (sum - 1)));
}

}  // namespace warpfold::passes
