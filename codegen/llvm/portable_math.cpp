// The polynomials are weighted minimax fits, listed from the constant term up.
#include "codegen/llvm/portable_math.h"

#include <bit>
#include <initializer_list>
#include <limits>
#include <numbers>
#include <ranges>
#include <utility>

namespace warpfold::codegen {
namespace {

using ir::Op;

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float log2e = std::numbers::log2e_v<float>;
// ln 2 in two parts. The first is short enough that its product with any exponent is exact.
constexpr float ln2_high = 0x1.62e4p-1F;
constexpr float ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
constexpr float rounder = 0x1.8p23F;
constexpr int fraction_bits = 23;
constexpr int bias = 127;

constexpr int bits_of(float x) { return std::bit_cast<int>(x); }
Expr bits_of(const Expr& x) { return bitcast(i32, x); }
Expr from_bits(const Expr& bits) { return bitcast(f32, bits); }

// Each is one instruction on x86, and keeps NaN.
Expr at_least(const Expr& x, float low) { return select(x < low, low, x); }
Expr at_most(const Expr& x, float high) { return select(x > high, high, x); }

Expr with_sign_of(const Expr& x, const Expr& magnitude) {
  return from_bits(bits_of(magnitude) | (bits_of(x) & bits_of(-0.0F)));
}

class Math {
 public:
  Math(bool has_fma, bool has_ldexp) : has_fma_(has_fma), has_ldexp_(has_ldexp) {}

  Expr fast_exp(const Expr& x, bool natural) const {
    return bounded_exp(
        natural ? at_most(at_least(x, -88), 89) : at_most(at_least(x, -bias), bias + 1), natural);
  }

  Expr exp(const Expr& x) const {
    const Expr bounded = at_most(at_least(x, -104), 89);
    constexpr float offset = rounder + 2 * bias;
    const Expr rounded = multiply_add(bounded, log2e, offset);
    const Expr whole = rounded - offset;
    const Expr r = multiply_add(whole, -ln2_low, multiply_add(whole, -ln2_high, bounded));
    const Expr p = polynomial(
        r, {1, 1, 0.49999994F, 0.166665211F, 0.041668281F, 0.0083686905F, 0.00138195115F});
    const Expr n = bits_of(rounded);
    if (has_ldexp_) return ir::call("llvm.ldexp", f32, {p, n - bits_of(offset)}, x->lanes);
    // The power of two is applied in two halves, so that a subnormal result is rounded once. The
    // low bits of n hold the sum of their exponent fields.
    const Expr half = n >> 1 << fraction_bits;
    return p * from_bits(half) * from_bits((n << fraction_bits) - half);
  }

  // x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  Expr log(const Expr& x) const {
    const Expr subnormal = x < std::numeric_limits<float>::min();
    const Expr bits = bits_of(select(subnormal, x * 0x1p23F, x));
    const Expr exponent = (bits - bits_of(std::numbers::sqrt2_v<float> / 2)) >> fraction_bits;
    const Expr f = from_bits(bits - (exponent << fraction_bits)) - 1;
    const Expr n = cast(f32, exponent) - select(subnormal, 23.0F, 0.0F);
    const Expr tail = polynomial(f, {-0.499999911F, 0.333339483F, -0.250017852F, 0.199621558F,
                                     -0.165700272F, 0.149167806F, -0.143099099F, 0.0874054208F});
    const Expr sum = multiply_add(n, ln2_high, multiply_add(f * f, tail, n * ln2_low) + f);
    const Expr outside = select(x == 0, -infinity, std::numeric_limits<float>::quiet_NaN());
    return select(x > 0, select(x == infinity, x, sum), outside);
  }

  Expr tanh(const Expr& x) const {
    const Expr a = at_most(abs(x), 10);
    const Expr square = a * a;
    const Expr tail = polynomial(
        square, {-0.333332807F, 0.133314088F, -0.0537369139F, 0.0206298102F, -0.00569442427F});
    const Expr large = 1 - 2 / (bounded_exp(a + a, true) + 1);
    return with_sign_of(x, select(a < 0.625F, multiply_add(a * square, tail, a), large));
  }

  Expr erf(const Expr& x) const {
    const Expr a = at_most(abs(x), 4);
    const Expr tail = polynomial(a * a, {0.128379166F, -0.37612626F, 0.112835787F, -0.0268533472F,
                                         0.0051871622F, -0.00079978531F, 7.80690316e-05F});
    const Expr b = a - 1;
    const Expr log2_erfc = multiply_add(
        b * b * b, polynomial(b, {-0.059589576F, 0.013792838F, -0.00229783426F, 0.000186547812F}),
        polynomial(b, {-2.66841674F, -3.80721879F, -1.21643162F}));
    return with_sign_of(x,
                        select(a < 1, multiply_add(a, tail, a), 1 - bounded_exp(log2_erfc, false)));
  }

 private:
  Expr multiply_add(const Expr& a, const Expr& b, const Expr& c) const {
    return has_fma_ ? fma(a, b, c) : a * b + c;
  }

  Expr polynomial(const Expr& x, std::initializer_list<float> coefficients) const {
    Expr sum;
    for (const float c : std::views::reverse(coefficients)) {
      sum = sum.defined() ? multiply_add(sum, x, c) : c;
    }
    return sum;
  }

  // 2^n * p(r), where n + r is x, or x / ln 2 if `natural`. The exponent field of 2^n runs from 0,
  // which gives zero, to 255, which gives infinity. Latency limits a loop of these, so p is
  // evaluated in pairs of terms.
  Expr bounded_exp(const Expr& x, bool natural) const {
    constexpr float offset = rounder + bias;
    const auto scaled_plus = [&](const Expr& term) {
      return natural ? multiply_add(x, log2e, term) : x + term;
    };
    const Expr biased = scaled_plus(offset);
    const Expr r = scaled_plus(offset - biased);
    const Expr high = multiply_add(r * r, polynomial(r, {0.00967151299F, 0.00132647273F}),
                                   polynomial(r, {0.240222424F, 0.0555073358F}));
    return multiply_add(r * r, high, polynomial(r, {1, 0.693147004F})) *
           from_bits(bits_of(biased) << fraction_bits);
  }

  bool has_fma_;
  bool has_ldexp_;
};

}  // namespace

Expr portable_math(const Expr& e, bool has_fma, bool has_ldexp) {
  const Math math(has_fma, has_ldexp);
  if (e->type != f32) return e;
  // clang-format off
  switch (e->op) {
    case Op::fast_exp: return math.fast_exp(e->args[0], true);
    case Op::fast_exp2: return math.fast_exp(e->args[0], false);
    case Op::exp: return math.exp(e->args[0]);
    case Op::log: return math.log(e->args[0]);
    case Op::tanh: return math.tanh(e->args[0]);
    case Op::erf: return math.erf(e->args[0]);
    default: return e;
  }
  // clang-format on
}

}  // namespace warpfold::codegen
