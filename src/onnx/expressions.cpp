#include "onnx/expressions.h"

#include <cmath>

#include "tensor/definition.h"

namespace warpfold::graph::onnx {

Expr from_end(const Expr& index, const Expr& size) {
  const Expr i = cast(index_type, index);
  return select(i < 0, i + size, i);
}

Expr clamp(const Expr& x, const Expr& low, const Expr& high) { return min(max(x, low), high); }

Expr number(DType type, double value) { return ir::real_constant(type, value); }

bool is_whole(double value) { return value == std::floor(value) && std::abs(value) < 0x1p62; }

std::optional<Expr> literal_of(const Tensor& x) {
  if (x.definition()->is_input()) return std::nullopt;
  const Expr& value = x.definition()->body.at(x.component());
  return value->op == ir::Op::constant ? std::optional(value) : std::nullopt;
}

DType wide_type(DType type) { return type.is_float() && type.bits < 32 ? f32 : type; }

Expr widen(const Expr& x) { return wide_type(x.type()) == x.type() ? x : cast(f32, x); }

DType real_type(DType type) {
  return type.is_float() ? wide_type(type) : type.bits < 32 ? f32 : f64;
}

}  // namespace warpfold::graph::onnx
