// The public expression builders: they check and convert their operands, and fold nothing.
#include <fmt/core.h>

#include <limits>

#include "ir/complex.h"
#include "ir/expr.h"
#include "ir/text.h"
#include "warpfold/error.h"

namespace warpfold {
namespace {

using ir::Op;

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

// How firmly an operand holds on to its type against another of the same family.
int firmness(const Expr& e) {
  const bool literal =
      e->op == Op::constant && (e->type == index_type || e->type == f32 || e->type == f64);
  if (literal) return 0;
  return e->type.is_index() ? 1 : 2;
}

DType common_type(const Expr& a, const Expr& b) {
  const DType s = real_type(a);
  const DType t = real_type(b);
  if (s == t) return s;
  if (s.is_float() != t.is_float()) {
    const Expr& real = s.is_float() ? a : b;
    const Expr& whole = s.is_float() ? b : a;
    return firmness(real) == 0 && firmness(whole) > 0 ? f32 : real->type;
  }
  if (s.is_bool() || t.is_bool()) return s.is_bool() ? t : s;
  if (firmness(a) != firmness(b)) {
    const bool first = firmness(a) > firmness(b);
    const Expr& weak = first ? b : a;
    const DType firm = first ? s : t;
    if (weak->type.is_float()) return firm;
    // An index, or a literal that does not fit, widens narrow data rather than wrapping to it.
    const bool fits =
        firmness(weak) == 0 && ir::is_constant(ir::constant(firm, weak->integer), weak->integer);
    return fits || firm.bits == 64 ? firm : i64;
  }
  if (s.bits != t.bits) return s.bits > t.bits ? s : t;
  if (s.is_float()) return f32;
  return s.is_signed() ? t : s;
}

Expr convert(const Expr& e, DType type, int lanes) {
  if (e->op != Op::constant) return ir::broadcast(cast(type, e), lanes);
  return ir::broadcast(
      e->type.is_float() ? ir::real_constant(type, e->real) : ir::constant(type, e->integer),
      lanes);
}

Expr binary_as(Op op, DType type, const Expr& a, const Expr& b) {
  const int lanes = std::max(a->lanes, b->lanes);
  return ir::make(op, {convert(a, type, lanes), convert(b, type, lanes)});
}

// Arithmetic on two bools counts, as it does in C++.
Expr arithmetic(Op op, const Expr& a, const Expr& b) {
  if (op <= Op::div && any_complex(a, b)) return ir::complex_arithmetic(op, a, b);
  const DType type = common_type(a, b);
  return binary_as(op, type.is_bool() ? i32 : type, a, b);
}

DType integer_type(Op op, const Expr& a, const Expr& b) {
  const DType type = common_type(a, b);
  if (type.is_float()) {
    throw InputError(fmt::format("{} needs integers, but its operands are {} and {}",
                                 ir::op_name(op), a->type.name(), b->type.name()));
  }
  return type;
}

Expr on_integers(Op op, const Expr& a, const Expr& b) {
  integer_type(op, a, b);
  return arithmetic(op, a, b);
}

Expr on_bits(Op op, const Expr& a, const Expr& b) {
  return binary_as(op, integer_type(op, a, b), a, b);
}

Expr extremum(Op on_floats, Op on_whole, Op on_bools, const Expr& a, const Expr& b) {
  const DType type = common_type(a, b);
  if (type.is_bool()) return binary_as(on_bools, type, a, b);
  return binary_as(type.is_float() ? on_floats : on_whole, type, a, b);
}

Expr condition(const Expr& e) {
  if (!e.type().is_bool()) {
    throw InputError(fmt::format("a condition must be a bool, but {} is {}. Compare it with zero",
                                 e.to_string(), e->type.name()));
  }
  return e;
}

Expr as_real(const Expr& x) { return real_type(x).is_float() ? x : cast(f32, x); }
Expr math(Op op, const Expr& x) { return ir::make(op, {as_real(x)}); }
Expr rounding(Op op, const Expr& x) { return real_type(x).is_float() ? ir::make(op, {x}) : x; }

}  // namespace

Expr::Expr(bool value) : Expr(ir::constant(boolean, value ? 1 : 0)) {}
Expr::Expr(float value) : Expr(ir::real_constant(f32, value)) {}
Expr::Expr(double value) : Expr(ir::real_constant(f64, value)) {}
Expr Expr::literal(std::int64_t bits, bool is_signed) {
  return ir::constant(is_signed || bits >= 0 ? index_type : u64, bits);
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
  return ir::make(Op::neg, {a.type().is_bool() ? cast(i32, a) : a});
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
  return binary_as(Op::eq, common_type(a, b), a, b);
}
Expr operator!=(const Expr& a, const Expr& b) {
  if (any_complex(a, b)) return !(a == b);
  return binary_as(Op::ne, common_type(a, b), a, b);
}
Expr operator<(const Expr& a, const Expr& b) { return arithmetic(Op::lt, a, b); }
Expr operator<=(const Expr& a, const Expr& b) { return arithmetic(Op::le, a, b); }
Expr operator>(const Expr& a, const Expr& b) { return b < a; }
Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }

Expr operator&&(const Expr& a, const Expr& b) { return condition(a) & condition(b); }
Expr operator||(const Expr& a, const Expr& b) { return condition(a) | condition(b); }
Expr operator!(const Expr& a) { return ~condition(a); }

Expr operator&(const Expr& a, const Expr& b) { return on_bits(Op::bit_and, a, b); }
Expr operator|(const Expr& a, const Expr& b) { return on_bits(Op::bit_or, a, b); }
Expr operator^(const Expr& a, const Expr& b) { return on_bits(Op::bit_xor, a, b); }
Expr operator~(const Expr& a) {
  integer_type(Op::bit_not, a, a);
  return ir::make(Op::bit_not, {a});
}
Expr operator<<(const Expr& a, const Expr& b) { return on_integers(Op::shl, a, b); }
Expr operator>>(const Expr& a, const Expr& b) { return on_integers(Op::shr, a, b); }

Expr select(const Expr& test, const Expr& if_true, const Expr& if_false) {
  if (any_complex(if_true, if_false)) {
    return make_complex(select(test, real(if_true), real(if_false)),
                        select(test, imag(if_true), imag(if_false)));
  }
  const DType type = common_type(if_true, if_false);
  const int lanes = std::max({condition(test)->lanes, if_true->lanes, if_false->lanes});
  return ir::make(Op::select, {ir::broadcast(test, lanes), convert(if_true, type, lanes),
                               convert(if_false, type, lanes)});
}

Expr cast(DType type, const Expr& value) {
  if (value.type() == type) return value;
  if (type.is_complex()) {
    return make_complex(cast(type.part(), real(value)), cast(type.part(), imag(value)));
  }
  if (type.is_bool() && value->type.is_complex()) return value != 0;
  real_type(value);
  return ir::make({.op = Op::cast, .type = type, .lanes = value->lanes, .args = {value}});
}

Expr bitcast(DType type, const Expr& value) {
  if (value.type() == type) return value;
  if (real_type(value).bits != type.bits || type.is_complex() || type.is_bool() ||
      value->type.is_bool()) {
    throw InputError(fmt::format("cannot bitcast {} to {}: they must be numbers of equal width",
                                 value->type.name(), type.name()));
  }
  return ir::make({.op = Op::bitcast, .type = type, .lanes = value->lanes, .args = {value}});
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
  return x.type().is_float() || x->type.is_signed() ? ir::make(Op::abs, {x}) : x;
}
Expr is_nan(const Expr& x) {
  if (x.type().is_complex()) return is_nan(real(x)) || is_nan(imag(x));
  return ir::make(Op::ne, {checked(x), x});
}
Expr floor(const Expr& x) { return rounding(Op::floor, x); }
Expr ceil(const Expr& x) { return rounding(Op::ceil, x); }
Expr round(const Expr& x) { return rounding(Op::round, x); }
Expr fma(const Expr& a, const Expr& b, const Expr& c) {
  Expr sum = a * b + c;
  const DType type = sum->type;
  if (!type.is_float()) return sum;
  return ir::make(Op::fma, {convert(a, type, sum->lanes), convert(b, type, sum->lanes),
                            convert(c, type, sum->lanes)});
}
Expr sqrt(const Expr& x) { return math(Op::sqrt, x); }
Expr exp(const Expr& x) {
  if (x.type().is_complex()) return ir::complex_exp(x);
  return math(Op::exp, x);
}
Expr log(const Expr& x) { return math(Op::log, x); }
Expr tanh(const Expr& x) { return math(Op::tanh, x); }
Expr erf(const Expr& x) { return math(Op::erf, x); }
Expr sin(const Expr& x) { return math(Op::sin, x); }
Expr cos(const Expr& x) { return math(Op::cos, x); }
Expr pow(const Expr& x, const Expr& y) {
  const DType type = common_type(x, y);
  return binary_as(Op::pow, type.is_float() ? type : f32, x, y);
}
Expr fast_exp(const Expr& x) { return math(Op::fast_exp, x); }
Expr fast_reciprocal(const Expr& x) { return math(Op::fast_reciprocal, x); }

Expr make_complex(const Expr& real_part, const Expr& imaginary_part) {
  const DType type = common_type(real_part, imaginary_part) == f64 ? c128 : c64;
  return ir::make(
      {.op = Op::complex,
       .type = type,
       .args = {convert(real_part, type.part(), 1), convert(imaginary_part, type.part(), 1)}});
}

namespace {

// An f32 or f64 constant would pass for a literal and take its neighbour's type, which is harmless
// for an infinity.
Expr limit(DType type, bool high) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (type.is_complex()) {
    throw InputError(type.name() + " has no least or greatest value. Compare real, imag or abs");
  }
  if (type.is_float()) return ir::real_constant(type, high ? infinity : -infinity);
  const std::uint64_t sign = type.is_signed() ? std::uint64_t{1} << (type.bits - 1) : 0;
  return ir::constant(type, static_cast<std::int64_t>(high ? sign - 1 : sign));
}

}  // namespace

Expr lowest(DType type) { return limit(type, false); }
Expr highest(DType type) { return limit(type, true); }

}  // namespace warpfold
