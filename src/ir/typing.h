// The types of the user's expressions: which type an operation on mixed operands has, and how each
// operand gets there. docs/scheduling.md states the rules.
#pragma once

#include "ir/expr.h"

namespace warpfold::ir {

inline bool is_half(DType type) { return type == f16 || type == bf16; }

/// `e` with that typing.
Expr with_typing(const Expr& e, Typing typing);
/// Whether it is made of literals alone.
bool is_literal(const Expr& e);
/// Whether `type` holds each value of a literal. A float may round, but not to zero or infinity.
bool fits(const Expr& literal, DType type);

/// The type that an operation's result has.
struct Promotion {
  DType type;
  Typing typing = Typing::fixed;

  /// An operand, in the type that the operation is computed in.
  Expr operand(const Expr& e) const;
  /// From the operation on such operands.
  Expr result(const Expr& computed) const;
};

/// For real operands. Throws InputError if no type holds both.
Promotion promote(const Expr& a, const Expr& b);
/// The same for an operation that takes integers as floats.
Promotion promote_to_float(const Expr& a, const Expr& b);
/// Whether one is a u64 and the other may be negative, so that no type holds both.
bool differ_in_sign(const Expr& a, const Expr& b);

/// A real value as by a cast, with nothing about its type left open.
Expr converted(const Expr& e, DType type);
/// Any value in its own type, with nothing left open. Fixed nodes have only such operands.
inline Expr settled(const Expr& e) { return cast(e.type(), e); }
/// A half as the f32 that a sum takes: its products are not rounded to halves.
Expr summand(const Expr& half);

}  // namespace warpfold::ir
