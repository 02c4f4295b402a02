// Narrow elements side by side in a 32-bit word, and the dot product of two such words.
#pragma once

#include <vector>

#include "ir/expr.h"

namespace warpfold::ir {

/// Four values of 8 bits or two of 16, the first in the lowest bits.
inline Expr pack(std::vector<Expr> parts) { return make(Op::pack, std::move(parts)); }

/// The sum of the products of two words' elements. For an i32 those are a u8 and an i8, and for an
/// f32 they are bf16.
inline Expr dot(DType sum, const Expr& left, const Expr& right) {
  return make(Op::dot, {constant(sum, 0), left, right});
}

/// An Op::pack or an Op::dot in other operations.
Expr written_out(const Expr& e);

}  // namespace warpfold::ir
