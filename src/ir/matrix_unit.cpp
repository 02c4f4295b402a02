#include "ir/matrix_unit.h"

#include <cmath>

#include "ir/expr.h"

namespace warpfold::ir {
namespace {

bool holds_exactly(DType wide, DType narrow) {
  if (wide == narrow) return true;
  if (narrow.is_bool() || wide.bits <= narrow.bits) return false;
  return wide.is_float() || (narrow.is_integer() && (wide.is_signed() || !narrow.is_signed()));
}

bool is_zero(const Expr& e) {
  if (e->op == Op::cast) return is_zero(e->args[0]);
  return e->op == Op::constant && e->integer == 0 && e->real == 0 && !std::signbit(e->real);
}

// Without its outermost widening casts, until it has the type `wanted`.
Expr narrowed(const Expr& e, std::optional<DType> wanted) {
  if (e->type == wanted) return e;
  if (e->op == Op::cast && holds_exactly(e->type, e->args[0]->type)) {
    return narrowed(e->args[0], wanted);
  }
  if (e->op != Op::select || !is_zero(e->args[2])) return e;
  const Expr value = narrowed(e->args[1], wanted);
  return make(Op::select, {e->args[0], value, constant(value->type, 0)});
}

std::optional<Expr> factor_as(const Expr& factor, DType type, Math math) {
  const Expr value = narrowed(factor, type);
  const bool may_round = type == bf16 && math >= Math::bf16;
  if (!holds_exactly(type, value->type) && !may_round) return std::nullopt;
  return cast(type, value);
}

}  // namespace

Expr unwidened(const Expr& factor) { return narrowed(factor, std::nullopt); }

std::optional<std::pair<Expr, Expr>> factors_for(const MatrixUnit& unit, const Expr& left,
                                                 const Expr& right, Math math) {
  if (unit.sum != left->type || unit.math > math) return std::nullopt;
  const std::optional<Expr> a = factor_as(left, unit.left, math);
  const std::optional<Expr> b = factor_as(right, unit.right, math);
  return a && b ? std::optional(std::pair(*a, *b)) : std::nullopt;
}

}  // namespace warpfold::ir
