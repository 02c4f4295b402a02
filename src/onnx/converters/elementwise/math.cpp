#include "onnx/converters/elementwise/math.h"

#include <cmath>
#include <numbers>
#include <ranges>
#include <vector>

namespace warpfold::graph::onnx {
namespace {

Expr with_sign_of(const Expr& x, const Expr& magnitude) {
  return select(x < 0, -magnitude, select(x > 0, magnitude, x));
}

/// exp(x) / 2, which is finite a little further than exp(x).
Expr half_exp(const Expr& x) {
  const Expr root = exp(x * 0.5);
  return root * 0.5 * root;
}

/// Past this, 1 is lost beside x * x.
constexpr double large = 1e9;

}  // namespace

Expr softplus(const Expr& x) { return max(x, 0) + log1p(exp(-abs(x))); }

Expr atan(const Expr& x) {
  // Halving the angle twice leaves a tangent below 0.2, where the series is short.
  const Expr steep = abs(x) > 1;
  Expr t = select(steep, 1 / abs(x), abs(x));
  for (int i = 0; i < 2; ++i) t = t / (1 + sqrt(1 + t * t));
  const Expr square = t * t;
  Expr series = 0.0;
  for (int k = x.type() == f64 ? 11 : 5; k >= 0; --k) series = 1.0 / (2 * k + 1) - square * series;
  const Expr angle = 4 * t * series;
  return with_sign_of(x, select(steep, std::numbers::pi / 2 - angle, angle));
}

Expr asin(const Expr& x) { return atan(x / sqrt((1 - x) * (1 + x))); }
Expr acos(const Expr& x) { return 2 * atan(sqrt((1 - x) / (1 + x))); }

Expr sinh(const Expr& x) {
  const Expr m = expm1(abs(x));
  return with_sign_of(x, select(abs(x) < 20, (m + m / (m + 1)) * 0.5, half_exp(abs(x))));
}

Expr cosh(const Expr& x) {
  const Expr half = half_exp(abs(x));
  return half + 0.25 / half;
}

Expr asinh(const Expr& x) {
  const Expr a = abs(x);
  return with_sign_of(
      x, select(a > large, log(a) + std::numbers::ln2, log1p(a + a * a / (1 + sqrt(1 + a * a)))));
}

Expr acosh(const Expr& x) {
  return select(x > large, log(x) + std::numbers::ln2, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)));
}

Expr atanh(const Expr& x) { return with_sign_of(x, log1p(2 * abs(x) / (1 - abs(x))) * 0.5); }

Expr fmod(const Expr& x, const Expr& y) {
  // Long division, by digits short enough that a quotient is off by one at most.
  const int digit_bits = x.type() == f64 ? 51 : 22;
  const int range_bits = x.type() == f64 ? 2098 : 277;
  std::vector<Expr> divisors{abs(y)};
  while (std::ssize(divisors) * digit_bits < range_bits) {
    divisors.push_back(divisors.back() * std::ldexp(1.0, digit_bits));
  }
  Expr rest = abs(x);
  for (const Expr& divisor : std::views::reverse(divisors)) {
    const Expr left = fma(-floor(rest / divisor), divisor, rest);
    rest = select(rest < divisor, rest, select(left < 0, left + divisor, left));
  }
  return select(x < 0, -rest, rest);
}

Expr power_by_integer(const Expr& x, const Expr& exponent) {
  const Expr magnitude = pow(abs(x), cast(x.type(), exponent));
  const Expr negative = bitcast(x.type() == f64 ? i64 : i32, x) < 0;
  return select(negative && (exponent & 1) != 0, -magnitude, magnitude);
}

Expr whole_power(const Expr& base, const Expr& exponent) {
  // Past 63, or below 0, only the parity matters to any power that fits.
  const Expr n = cast(i64, exponent);
  const Expr bits = select(n < 0 || n > 63, 62 + (n & 1), n);
  const Expr one = cast(base.type(), 1);
  Expr power = one;
  Expr square = base;
  for (int bit = 0; bit < 6; ++bit) {
    power = power * select(((bits >> bit) & 1) != 0, square, one);
    square = square * square;
  }
  return select(n < 0 && abs(base) != 1, 0, power);
}

}  // namespace warpfold::graph::onnx
