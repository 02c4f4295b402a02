#include "arith/fold.h"

#include <algorithm>

#include "arith/polynomial.h"

namespace warpfold::arith {
namespace {

using ir::Op;

template <class T>
Expr compared(const Expr& e, T a, T b) {
  switch (e->op) {
    case Op::eq: return a == b;
    case Op::ne: return a != b;
    case Op::lt: return a < b;
    case Op::le: return a <= b;
    default: return e;
  }
}

// One of these in double and then rounded is the same as one in any narrower format.
Expr fold_reals(const Expr& e, double a, double b) {
  switch (e->op) {
    case Op::add: return ir::real_constant(e->type, a + b);
    case Op::sub: return ir::real_constant(e->type, a - b);
    case Op::mul: return ir::real_constant(e->type, a * b);
    case Op::neg: return ir::real_constant(e->type, -a);
    case Op::cast: return ir::real_constant(e->type, a);
    default: return compared(e, a, b);
  }
}

Expr fold_integers(const Expr& e, DType type, std::int64_t a, std::int64_t b) {
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  const auto result = [&](auto value) {
    return ir::constant(e->type, static_cast<std::int64_t>(value));
  };
  // Every other type's values fit an int64_t.
  if (type == u64 && (a < 0 || b < 0)) return compared(e, x, y);
  const std::uint64_t count = y % type.bits;
  switch (e->op) {
    case Op::cast: return result(a);
    case Op::add: return result(x + y);
    case Op::sub: return result(x - y);
    case Op::mul: return result(x * y);
    case Op::neg: return result(-x);
    case Op::abs: return result(a < 0 ? -x : x);
    case Op::div: return result(floor_div(a, b));
    case Op::mod: return result(floor_mod(a, b));
    case Op::trunc_div: return result(b == 0 || b == -1 ? floor_div(a, b) : a / b);
    case Op::trunc_mod: return result(b == 0 || b == -1 ? 0 : a % b);
    case Op::min: return result(std::min(a, b));
    case Op::max: return result(std::max(a, b));
    case Op::bit_and: return result(a & b);
    case Op::bit_or: return result(a | b);
    case Op::bit_xor: return result(a ^ b);
    case Op::bit_not: return result(type.is_bool() ? a ^ 1 : ~a);
    case Op::shl: return result(x << count);
    case Op::shr: return result(a >> count);
    default: return compared(e, a, b);
  }
}

}  // namespace

Expr fold(const Expr& e) {
  if (e->args.empty() || e->op == Op::load || e->op == Op::read || e->op == Op::dot ||
      !std::ranges::all_of(e->args, [](const Expr& arg) { return arg->op == Op::constant; })) {
    return e;
  }
  const Expr& a = e->args.front();
  const Expr& b = e->args.back();
  return a->type.is_float() ? fold_reals(e, a->real, b->real)
                            : fold_integers(e, a->type, a->integer, b->integer);
}

}  // namespace warpfold::arith
