#include "codegen/cpu/rules.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "codegen/llvm/portable_math.h"

namespace warpfold::codegen::cpu {
namespace {

using ir::Op;

constexpr int dropped_bits = 13;            // Of the fraction, from f32 to f16.
constexpr int bias_gap = (127 - 15) << 23;  // Between their exponent fields.
constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr int f16_infinity = 0x7c00;

Expr bits_of(const Expr& x) { return bitcast(i32, x); }

Expr widen_f16(const Expr& x) {
  const Expr bits = cast(i32, bitcast(u16, x));
  const Expr magnitude = bits & 0x7fff;
  const Expr moved = magnitude << dropped_bits;
  const Expr normal =
      select(magnitude < f16_infinity, moved + bias_gap, moved | std::bit_cast<int>(infinity));
  const Expr subnormal = bits_of(cast(f32, magnitude) * 0x1p-24F);
  return bitcast(f32, select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16));
}

Expr narrow_to_f16(const Expr& x) {
  const Expr a = abs(x);
  const Expr bits = bits_of(a);
  const Expr to_even = ((bits >> dropped_bits) & 1) + ((1 << (dropped_bits - 1)) - 1);
  const Expr normal = min((bits - bias_gap + to_even) >> dropped_bits, f16_infinity);
  // The last place of 0.5 is the smallest f16, so the addition does the rounding.
  const Expr subnormal = bits_of(a + 0.5F) - std::bit_cast<int>(0.5F);
  const Expr magnitude = select(a < 0x1p-14F, subnormal, select(a <= infinity, normal, 0x7e00));
  return bitcast(f16, cast(u16, magnitude | ((bits_of(x) >> 16) & 0x8000)));
}

// Some cores compare on the ports that add, and would leave their multipliers idle in a max-plus
// product. So a sum that goes straight into a running maximum or minimum is issued as `a * 1 + b`.
Expr add_on_multiplier(const Expr& e) {
  if (e->op != Op::select || (e->type != f32 && e->type != f64)) return e;
  const Expr& test = e->args[0];
  const Expr& sum = e->args[1];
  const Expr& best = e->args[2];
  if (test->op != Op::lt || sum->op != Op::add || best->op != Op::load ||
      best->buffer->scope != ir::Scope::local ||
      !std::ranges::is_permutation(test->args, std::array{sum, best}, ir::equal)) {
    return e;
  }
  // The fence hides the constant from LLVM, which would make an addition of it again.
  const Expr one = ir::call("llvm.arithmetic.fence", e->type,
                            {ir::broadcast(ir::constant(e->type, 1), e->lanes)}, e->lanes);
  const Expr fused = ir::make(Op::fma, {sum->args[0], one, sum->args[1]});
  const Expr wins = ir::equal(test->args[0], sum) ? fused < best : best < fused;
  return ir::with_args(e, {wins, fused, best});
}

// x86 gives the second operand where they are equal or unordered. Asking both ways round settles
// the sign of a zero and keeps NaN, with none of the blends that LLVM would use.
Expr extreme_both_ways(const Expr& e) {
  const Expr& a = e->args[0];
  const Expr& b = e->args[1];
  const DType bits = e->type == f32 ? i32 : i64;
  const auto pick = [&](const Expr& x, const Expr& y) {
    return bitcast(bits, select(e->op == Op::min ? x < y : y < x, x, y));
  };
  if (e->op == Op::min) return bitcast(e->type, pick(a, b) | pick(b, a));
  return bitcast(e->type, (pick(a, b) & pick(b, a)) | -cast(bits, is_nan(a) || is_nan(b)));
}

bool is_extreme_of_vectors(const Expr& e) {
  return (e->op == Op::min || e->op == Op::max) && (e->type == f32 || e->type == f64) &&
         e->lanes > 1 && std::ranges::none_of(e->args, [](const Expr& arg) {
           return arg->op == Op::broadcast && arg->args[0]->op == Op::constant;
         });
}

}  // namespace

ir::IntrinsicRules rules(bool has_fma, bool converts_f16, bool has_maximum, bool has_ldexp) {
  return {.expression = [=](const Expr& e) {
    if (!has_maximum && is_extreme_of_vectors(e)) return extreme_both_ways(e);
    if (e->op == Op::cast && !converts_f16) {
      if (e->type == f16) return narrow_to_f16(e->args[0]);
      if (e->args[0]->type == f16) return widen_f16(e->args[0]);
    }
    return portable_math(has_fma ? add_on_multiplier(e) : e, has_fma, has_ldexp);
  }};
}

}  // namespace warpfold::codegen::cpu
