// Philox 4x32-10, and uniform and normal numbers made from its words.
//
// Each target has its own logarithm, sine and square root, whose last bits differ. So this file
// builds the three from multiplications and fused multiply-adds, which round alike everywhere.
#include "warpfold/random.h"

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <numbers>

#include "runtime/half.h"
#include "warpfold/error.h"

namespace warpfold {
namespace {

constexpr int philox_rounds = 10;
constexpr std::array<std::uint32_t, 2> multipliers{0xD2511F53, 0xCD9E8D57};
constexpr std::array<std::uint32_t, 2> key_increments{0x9E3779B9, 0xBB67AE85};

constexpr int f32_fraction_bits = 23;

Expr whole(DType type, const Expr& operand) {
  if (operand.type().is_integer()) return cast(type, operand);
  throw InputError(fmt::format("a seed or a counter must be an integer, but {} is {}",
                               operand.to_string(), operand.type().name()));
}

Expr low_half(const Expr& wide) { return cast(u32, wide); }
Expr high_half(const Expr& wide) { return cast(u32, wide >> u32.bits); }

std::array<Expr, 4> words_for(const Expr& seed, const Expr& counter, const Expr& stream) {
  const Expr key = whole(u64, seed);
  const Expr first = whole(u64, counter);
  const Expr second = whole(u64, stream);
  return philox({low_half(first), high_half(first), low_half(second), high_half(second)},
                {low_half(key), high_half(key)});
}

Expr single(double value) { return cast(f32, static_cast<float>(value)); }

// Of a normal f32. It is m * 2^e with m within a factor of sqrt(2) of 1, where the series for
// log(m) converges fast enough.
Expr logarithm(const Expr& x) {
  constexpr int terms = 17;
  const Expr bits = bitcast(i32, x);
  const Expr exponent =
      (bits - std::bit_cast<int>(std::numbers::sqrt2_v<float> / 2)) >> f32_fraction_bits;
  const Expr rest = bitcast(f32, bits - (exponent << f32_fraction_bits)) - 1;
  Expr series = single(1.0 / terms);
  for (int n = terms - 1; n > 0; --n) series = fma(series, -rest, single(1.0 / n));
  return fma(cast(f32, exponent), single(std::numbers::ln2), series * rest);
}

// For a magnitude of at most pi / 2.
Expr sine(const Expr& x) {
  constexpr int degree = 13;
  const auto coefficient = [](int n) { return single(1 / std::tgamma(n + 1)); };
  const Expr square = -(x * x);
  Expr series = coefficient(degree);
  for (int n = degree - 2; n > 0; n -= 2) series = fma(series, square, coefficient(n));
  return series * x;
}

// Of zero or a normal f32. Halving and negating its exponent gives 1 / sqrt(x) to within 9%, and
// Newton's method does the rest.
Expr square_root(const Expr& x) {
  constexpr int steps = 4;
  constexpr int one = std::bit_cast<int>(1.0F);
  Expr inverse = bitcast(f32, one + one / 2 - (bitcast(i32, x) >> 1));
  for (int step = 0; step < steps; ++step) {
    inverse = fma(inverse * single(0.5), fma(-(x * inverse), inverse, single(1)), inverse);
  }
  return x * inverse;
}

}  // namespace

std::array<Expr, 4> philox(const std::array<Expr, 4>& counter, const std::array<Expr, 2>& key) {
  std::array<Expr, 4> words;
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = whole(u32, counter[i]);
  for (std::uint32_t round = 0; round < philox_rounds; ++round) {
    const auto round_key = [&](int i) { return whole(u32, key[i]) + round * key_increments[i]; };
    const Expr first = cast(u64, words[0]) * multipliers[0];
    const Expr second = cast(u64, words[2]) * multipliers[1];
    words = {high_half(second) ^ words[1] ^ round_key(0), low_half(second),
             high_half(first) ^ words[3] ^ round_key(1), low_half(first)};
  }
  return words;
}

Expr random_bits(const Expr& seed, const Expr& counter, const Expr& stream) {
  return words_for(seed, counter, stream)[0];
}

Expr random_uniform(const Expr& seed, const Expr& counter, const Expr& stream, DType type) {
  if (!type.is_float()) throw InputError("random_uniform gives a float, not " + type.name());
  const std::array<Expr, 4> words = words_for(seed, counter, stream);
  if (type == f64) {
    constexpr int precision = 53;
    const Expr bits = cast(u64, words[0]) << u32.bits | cast(u64, words[1]);
    return cast(f64, bits >> (u64.bits - precision)) * std::ldexp(1.0, -precision);
  }
  const int precision =
      1 + (type == f32 ? f32_fraction_bits : runtime::narrow_format(type).fraction_bits);
  return cast(type,
              cast(f32, words[0] >> (u32.bits - precision)) * single(std::ldexp(1.0, -precision)));
}

// The Box-Muller transform. The sine of half a turn has the same distribution as that of a whole
// one.
Expr random_normal(const Expr& seed, const Expr& counter, const Expr& stream) {
  const std::array<Expr, 4> words = words_for(seed, counter, stream);
  const Expr above_zero = fma(cast(f32, words[0]), single(0x1p-32), single(0x1p-33));
  const Expr angle = cast(f32, bitcast(i32, words[1] | 1)) * single(std::numbers::pi * 0x1p-32);
  return square_root(abs(logarithm(above_zero) * single(2))) * sine(angle);
}

}  // namespace warpfold
