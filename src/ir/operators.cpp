// The public expression builders: they check and convert their operands, and fold only sizes.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "ir/complex.h"
#include "ir/expr.h"
#include "ir/text.h"
#include "ir/typing.h"
#include "runtime/half.h"
#include "warpfold/error.h"

namespace warpfold {
namespace {

using ir::Op;
using ir::Promotion;
using ir::Typing;

Expr checked(const Expr& e) {
  if (!e.defined()) throw InputError("an expression is used before it is given a value");
  return e;
}

// The type of an operand that must not be complex.
DType real_type(const Expr& e) {
  if (!e.type().is_complex()) return e->type;
  throw InputError(
      fmt::format("this operation needs a real number, but {} is {}. Take its real, imag or abs",
                  e.to_string(), e->type.name()));
}

bool any_complex(const Expr& a, const Expr& b) {
  return a.type().is_complex() || b.type().is_complex();
}

Promotion promoted(const Expr& a, const Expr& b) {
  real_type(a);
  real_type(b);
  return ir::promote(a, b);
}

// `op` on the operands in the promoted type, each with the lanes of the widest.
Expr computed(Op op, const Promotion& to, std::vector<Expr> operands) {
  int lanes = 1;
  for (const Expr& e : operands) lanes = std::max(lanes, e->lanes);
  for (Expr& e : operands) {
    const bool is_condition = op == Op::select && &e == operands.data();
    e = ir::broadcast(is_condition ? e : to.operand(e), lanes);
  }
  return ir::make(op, std::move(operands));
}

// Nothing if it overflows, or is not arithmetic.
std::optional<std::int64_t> exact_result(Op op, std::int64_t a, std::int64_t b) {
  std::int64_t result = 0;
  const auto unless = [&](bool overflows) {
    return overflows ? std::nullopt : std::optional(result);
  };
  switch (op) {
    case Op::add: return unless(__builtin_add_overflow(a, b, &result));
    case Op::sub: return unless(__builtin_sub_overflow(a, b, &result));
    case Op::mul: return unless(__builtin_mul_overflow(a, b, &result));
    case Op::neg: return exact_result(Op::sub, 0, a);
    case Op::min: return std::min(a, b);
    case Op::max: return std::max(a, b);
    default: break;
  }
  if (!ir::is_arithmetic(op)) return std::nullopt;
  const bool is_quotient = op == Op::div || op == Op::trunc_div;
  if (b == 0 || b == -1) return exact_result(Op::mul, a, is_quotient ? b : 0);
  const bool floors = (op == Op::div || op == Op::mod) && a % b != 0 && (a < 0) != (b < 0);
  return is_quotient ? a / b - (floors ? 1 : 0) : a % b + (floors ? b : 0);
}

// An operation on sizes, worked out if its operands are constants or one of them changes nothing.
Expr folded(const Expr& e) {
  if (e->type != index_type || e->lanes > 1) return e;
  const Op op = e->op;
  const Expr& a = e->args.front();
  const Expr& b = e->args.back();
  if (a->op == Op::constant && b->op == Op::constant) {
    const auto result = exact_result(op, a->integer, b->integer);
    return result ? Expr(*result) : e;
  }
  const bool adds = op == Op::add || op == Op::sub;
  if (!adds && op != Op::mul && op != Op::div) return e;
  const int neutral = adds ? 0 : 1;
  if (ir::is_constant(b, neutral)) return a;
  return ir::is_constant(a, neutral) && (op == Op::add || op == Op::mul) ? b : e;
}

Expr apply(Op op, const Promotion& to, std::vector<Expr> operands) {
  return to.result(folded(computed(op, to, std::move(operands))));
}

// Arithmetic on two bools counts, as it does in C++.
Promotion counting(const Promotion& to) { return to.type.is_bool() ? Promotion{i32} : to; }

Expr arithmetic(Op op, const Expr& a, const Expr& b) {
  if (any_complex(a, b)) return ir::complex_arithmetic(op, a, b);
  return apply(op, counting(promoted(a, b)), {a, b});
}

Expr comparison(Op op, const Expr& a, const Expr& b) {
  if (ir::differ_in_sign(checked(a), checked(b))) {
    const bool first = a->type.is_signed();
    const Expr negative = (first ? a : b) < 0;
    const Expr otherwise = comparison(op, cast(u64, a), cast(u64, b));
    const bool if_negative = op == Op::ne || (op != Op::eq && first);
    return if_negative ? negative || otherwise : !negative && otherwise;
  }
  Promotion to = promoted(a, b);
  if (op == Op::lt || op == Op::le) to = counting(to);
  if (to.typing != Typing::held) to.typing = Typing::fixed;
  return computed(op, to, {a, b});
}

Promotion whole(Op op, const Expr& a, const Expr& b) {
  const Promotion to = promoted(a, b);
  if (to.type.is_float()) {
    throw InputError(fmt::format("{} needs integers, but its operands are {} and {}",
                                 ir::op_name(op), a->type.name(), b->type.name()));
  }
  return to;
}

Expr on_integers(Op op, const Expr& a, const Expr& b) {
  return apply(op, counting(whole(op, a, b)), {a, b});
}

Expr on_bits(Op op, const Expr& a, const Expr& b) { return apply(op, whole(op, a, b), {a, b}); }

// Choosing is no arithmetic, so an fp8 stays one beside another, or beside a literal zero.
Promotion chosen(const Expr& a, const Expr& b) {
  const auto keeps_type = [](const Expr& one, const Expr& other) {
    const bool is_zero = ir::is_literal(other) && other->op == Op::constant &&
                         other->integer == 0 && other->real == 0;
    return one->type.is_fp8() && (other->type == one->type || is_zero);
  };
  const Promotion to = promoted(a, b);
  if (keeps_type(a, b)) return {a->type};
  return keeps_type(b, a) ? Promotion{b->type} : to;
}

Expr extremum(Op on_floats, Op on_whole, Op on_bools, const Expr& a, const Expr& b) {
  const Promotion to = chosen(a, b);
  if (to.type.is_bool()) return apply(on_bools, to, {a, b});
  return apply(to.type.is_float() ? on_floats : on_whole, to, {a, b});
}

// By squaring. It multiplies where it could select, as each branch would read the base anew.
Expr whole_power(const Expr& x, const Expr& y, DType type) {
  const auto known = y->type == u64 ? std::nullopt : y.constant();
  if (known.value_or(0) < 0) {
    throw InputError(
        fmt::format("the integer {} has a negative power. Cast it to a float", x.to_string()));
  }
  const Expr base = cast(type, x);
  const Expr exponent = cast(type, y);
  const auto magnitude_bits = [](DType t) { return t.bits - (t.is_signed() ? 1 : 0); };
  const int bits = known ? static_cast<int>(std::bit_width<std::uint64_t>(*known))
                         : std::min(magnitude_bits(y->type), magnitude_bits(type));
  Expr power = ir::constant(type, 1);
  Expr square = base;
  for (int bit = 0; bit < bits; ++bit, square = square * square) {
    if (!known) power = power * (1 + (exponent >> bit & 1) * (square - 1));
    if (known && (*known >> bit & 1) != 0) power = power * square;
  }
  return known || !y->type.is_signed() ? power : power * (exponent >= 0 || abs(base) == 1);
}

Expr condition(const Expr& e) {
  if (!e.type().is_bool()) {
    throw InputError(fmt::format("a condition must be a bool, but {} is {}. Compare it with zero",
                                 e.to_string(), e->type.name()));
  }
  return e;
}

Expr unary(Op op, const Expr& x) { return apply(op, counting(promoted(x, x)), {x}); }
Expr math(Op op, const Expr& x) {
  real_type(x);
  return apply(op, ir::promote_to_float(x, x), {x});
}
// A function that is a formula of others. That of a half is computed in f32.
Expr in_one_rounding(const Expr& x, Expr (*formula)(const Expr&)) {
  if (ir::is_half(real_type(x))) return cast(x->type, formula(cast(f32, x)));
  return formula(x->type.is_float() ? x : cast(f32, x));
}
Expr rounding(Op op, const Expr& x) { return real_type(x).is_float() ? unary(op, x) : x; }
Expr as_literal(const Expr& constant) { return ir::with_typing(constant, Typing::literal); }

}  // namespace

Expr::Expr(bool value) : Expr(ir::constant(boolean, value ? 1 : 0)) {}
Expr::Expr(float value) : Expr(as_literal(ir::real_constant(f32, value))) {}
Expr::Expr(double value) : Expr(as_literal(ir::real_constant(f64, value))) {}
Expr Expr::literal(std::int64_t bits, bool is_signed) {
  return is_signed || bits >= 0 ? ir::constant(index_type, bits)
                                : as_literal(ir::constant(u64, bits));
}
DType Expr::type() const { return checked(*this)->type; }
std::optional<std::int64_t> Expr::constant() const { return ir::as_integer(checked(*this)); }
std::string Expr::to_string() const { return ir::to_text(checked(*this)); }

Var::Var(const std::string& name, DType type) : Var(ir::variable(name, type)) {}
Var::Var(const Expr& variable) : Expr(checked(variable)) {
  if (variable->op != Op::variable) throw InputError(variable.to_string() + " is not a variable");
}
const std::string& Var::name() const { return checked(*this).node()->name; }

Expr operator+(const Expr& a, const Expr& b) { return arithmetic(Op::add, a, b); }
Expr operator-(const Expr& a, const Expr& b) { return arithmetic(Op::sub, a, b); }
Expr operator*(const Expr& a, const Expr& b) { return arithmetic(Op::mul, a, b); }
Expr operator/(const Expr& a, const Expr& b) { return arithmetic(Op::div, a, b); }
Expr operator%(const Expr& a, const Expr& b) { return on_integers(Op::mod, a, b); }
Expr operator-(const Expr& a) {
  if (a.type().is_complex()) return make_complex(-real(a), -imag(a));
  return unary(Op::neg, a);
}
Expr trunc_div(const Expr& a, const Expr& b) { return on_integers(Op::trunc_div, a, b); }
Expr trunc_mod(const Expr& a, const Expr& b) { return on_integers(Op::trunc_mod, a, b); }
Expr ceil_div(const Expr& a, const Expr& b) {
  const auto divisor = ir::as_integer(checked(b));
  if (a.type().is_index() && divisor > 0) return on_integers(Op::div, a + b - 1, b);
  return on_integers(Op::div, a, b) + (a % b != 0);
}

Expr operator==(const Expr& a, const Expr& b) {
  if (any_complex(a, b)) return real(a) == real(b) && imag(a) == imag(b);
  return comparison(Op::eq, a, b);
}
Expr operator!=(const Expr& a, const Expr& b) {
  if (any_complex(a, b)) return !(a == b);
  return comparison(Op::ne, a, b);
}
Expr operator<(const Expr& a, const Expr& b) { return comparison(Op::lt, a, b); }
Expr operator<=(const Expr& a, const Expr& b) { return comparison(Op::le, a, b); }
Expr operator>(const Expr& a, const Expr& b) { return b < a; }
Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }

Expr operator&&(const Expr& a, const Expr& b) { return condition(a) & condition(b); }
Expr operator||(const Expr& a, const Expr& b) { return condition(a) | condition(b); }
Expr operator!(const Expr& a) { return ~condition(a); }

Expr operator&(const Expr& a, const Expr& b) { return on_bits(Op::bit_and, a, b); }
Expr operator|(const Expr& a, const Expr& b) { return on_bits(Op::bit_or, a, b); }
Expr operator^(const Expr& a, const Expr& b) { return on_bits(Op::bit_xor, a, b); }
Expr operator~(const Expr& a) { return apply(Op::bit_not, whole(Op::bit_not, a, a), {a}); }
Expr operator<<(const Expr& a, const Expr& b) { return on_integers(Op::shl, a, b); }
Expr operator>>(const Expr& a, const Expr& b) { return on_integers(Op::shr, a, b); }

Expr select(const Expr& test, const Expr& if_true, const Expr& if_false) {
  if (any_complex(if_true, if_false)) {
    return make_complex(select(test, real(if_true), real(if_false)),
                        select(test, imag(if_true), imag(if_false)));
  }
  return apply(Op::select, chosen(if_true, if_false), {condition(test), if_true, if_false});
}

Expr cast(DType type, const Expr& value) {
  if (type.is_complex()) {
    if (value.type() == type && value->op != Op::complex) return value;
    return make_complex(cast(type.part(), real(value)), cast(type.part(), imag(value)));
  }
  if (type.is_bool() && value.type().is_complex()) return value != 0;
  real_type(value);
  return ir::converted(value, type);
}

Expr bitcast(DType type, const Expr& value) {
  if (value.type() == type) return ir::settled(value);
  if (real_type(value).bits != type.bits || type.is_complex() || type.is_bool() ||
      value->type.is_bool()) {
    throw InputError(fmt::format("cannot bitcast {} to {}: they must be numbers of equal width",
                                 value->type.name(), type.name()));
  }
  return ir::make(
      {.op = Op::bitcast, .type = type, .lanes = value->lanes, .args = {ir::settled(value)}});
}

Expr max(const Expr& a, const Expr& b) { return extremum(Op::max, Op::max, Op::bit_or, a, b); }
Expr min(const Expr& a, const Expr& b) { return extremum(Op::min, Op::min, Op::bit_and, a, b); }
Expr max_number(const Expr& a, const Expr& b) {
  return extremum(Op::max_number, Op::max, Op::bit_or, a, b);
}
Expr min_number(const Expr& a, const Expr& b) {
  return extremum(Op::min_number, Op::min, Op::bit_and, a, b);
}

Expr abs(const Expr& x) {
  if (x.type().is_complex()) return ir::magnitude(x);
  return x.type().is_float() || x->type.is_signed() ? unary(Op::abs, x) : x;
}
Expr is_nan(const Expr& x) {
  if (x.type().is_complex()) return is_nan(real(x)) || is_nan(imag(x));
  return x != x;  // NOLINT(misc-redundant-expression)
}
Expr floor(const Expr& x) { return rounding(Op::floor, x); }
Expr ceil(const Expr& x) { return rounding(Op::ceil, x); }
Expr round(const Expr& x) { return rounding(Op::round, x); }
Expr fma(const Expr& a, const Expr& b, const Expr& c) {
  Expr sum = a * b + c;
  return sum->type.is_float() ? apply(Op::fma, promoted(a * b, c), {a, b, c}) : sum;
}
Expr sqrt(const Expr& x) { return math(Op::sqrt, x); }
Expr rsqrt(const Expr& x) {
  return in_one_rounding(x, [](const Expr& y) { return 1 / sqrt(y); });
}
Expr exp(const Expr& x) {
  if (x.type().is_complex()) return ir::complex_exp(x);
  return math(Op::exp, x);
}
Expr log(const Expr& x) { return math(Op::log, x); }
Expr tanh(const Expr& x) { return math(Op::tanh, x); }
Expr erf(const Expr& x) { return math(Op::erf, x); }
Expr exp2(const Expr& x) { return math(Op::exp2, x); }
Expr expm1(const Expr& x) { return math(Op::expm1, x); }
Expr log1p(const Expr& x) { return math(Op::log1p, x); }
Expr sigmoid(const Expr& x) {
  return in_one_rounding(x, [](const Expr& y) {
    const Expr small = exp(select(y < 0, y, -y));
    return select(y < 0, small, 1) / (1 + small);
  });
}
Expr sin(const Expr& x) { return math(Op::sin, x); }
Expr cos(const Expr& x) { return math(Op::cos, x); }
Expr pow(const Expr& x, const Expr& y) {
  const Promotion to = counting(promoted(x, y));
  if (to.type.is_float()) return apply(Op::pow, to, {x, y});
  // A power may well overflow, which an index must not.
  return whole_power(x, y, to.type.is_index() ? i64 : to.type);
}
Expr fast_exp(const Expr& x) { return math(Op::fast_exp, x); }
Expr fast_reciprocal(const Expr& x) { return math(Op::fast_reciprocal, x); }

Expr make_complex(const Expr& real_part, const Expr& imaginary_part) {
  real_type(real_part);
  real_type(imaginary_part);
  Promotion to = ir::promote_to_float(real_part, imaginary_part);
  if (to.type != f64 && to.type != f32) to = {f32};
  return ir::make({.op = Op::complex,
                   .type = to.type == f64 ? c128 : c64,
                   .args = {to.operand(real_part), to.operand(imaginary_part)}});
}

namespace {

Expr limit(DType type, bool high) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (type.is_complex()) {
    throw InputError(type.name() + " has no least or greatest value. Compare real, imag or abs");
  }
  if (type.is_fp8()) {
    const runtime::NarrowFormat format = runtime::narrow_format(type);
    const double most =
        runtime::float_from_bits(type, format.largest + (format.has_infinity ? 1 : 0));
    return ir::real_constant(type, high ? most : -most);
  }
  if (type.is_float()) {
    // An f32 or f64 infinity is the same as a literal one, and fits any float beside it.
    return ir::with_typing(ir::real_constant(type, high ? infinity : -infinity),
                           ir::is_half(type) ? Typing::fixed : Typing::literal);
  }
  const std::uint64_t sign = type.is_signed() ? std::uint64_t{1} << (type.bits - 1) : 0;
  return ir::constant(type, static_cast<std::int64_t>(high ? sign - 1 : sign));
}

}  // namespace

Expr lowest(DType type) { return limit(type, false); }
Expr highest(DType type) { return limit(type, true); }

}  // namespace warpfold
