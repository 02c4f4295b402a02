// The built-in reducers.
#include "ir/program.h"
#include "warpfold/tensor.h"

namespace warpfold {
namespace {

Reducer symmetric(const Expr& identity, Expr (*operation)(const Expr&, const Expr&),
                  Symmetry symmetry = Symmetry::bitwise) {
  return {{identity},
          [&](const Tuple& a, const Tuple& b) { return Tuple{operation(a[0], b[0])}; },
          symmetry};
}

// A total order on (value, position), so either order of operands picks the same one.
Reducer arg_extreme(DType type, bool greatest, bool last) {
  const Tuple identity{greatest ? lowest(type) : highest(type),
                       last ? ir::constant(i64, -1) : highest(i64)};
  const auto combine = [&](const Tuple& a, const Tuple& b) {
    Expr better = greatest ? b[0] > a[0] : b[0] < a[0];
    Expr tied = a[0] == b[0];
    if (type.is_float()) {
      const Expr a_nan = is_nan(a[0]);
      const Expr b_nan = is_nan(b[0]);
      better = better || (b_nan && !a_nan);
      tied = tied || (a_nan && b_nan);
    }
    const Expr take = better || (tied && (last ? b[1] > a[1] : b[1] < a[1]));
    return Tuple{select(take, b[0], a[0]), select(take, b[1], a[1])};
  };
  return {identity, combine, Symmetry::bitwise};
}

DType accumulated(DType type) { return type.is_fp8() ? f32 : type; }

// A term of a sum or a product. Bools are counted.
Expr term(const Expr& value) {
  if (value.type().is_fp8()) return cast(f32, value);
  return value->type.is_bool() || value->type.is_index() ? cast(i64, value) : value;
}

}  // namespace

Reducer Reducer::sum(DType type) {
  return symmetric(ir::constant(accumulated(type), 0), operator+);
}
Reducer Reducer::prod(DType type) {
  // A fused multiply-add rounds just one of the two products in a complex one's imaginary part.
  return symmetric(ir::constant(accumulated(type), 1), operator*,
                   type.is_complex() ? Symmetry::commutative : Symmetry::bitwise);
}
Reducer Reducer::max(DType type) { return symmetric(lowest(type), warpfold::max); }
Reducer Reducer::min(DType type) { return symmetric(highest(type), warpfold::min); }
Reducer Reducer::max_number(DType type) { return symmetric(lowest(type), warpfold::max_number); }
Reducer Reducer::min_number(DType type) { return symmetric(highest(type), warpfold::min_number); }
Reducer Reducer::argmax(DType type, bool last) { return arg_extreme(type, true, last); }
Reducer Reducer::argmin(DType type, bool last) { return arg_extreme(type, false, last); }

Reducer Reducer::last(DType type) {
  return {{ir::constant(type, 0), false}, [](const Tuple& a, const Tuple& b) {
            return Tuple{select(b[1], b[0], a[0]), a[1] || b[1]};
          }};
}

std::vector<DType> Reducer::types() const {
  std::vector<DType> types;
  for (const Expr& value : combiner_->identity) types.push_back(value->type);
  return types;
}

Symmetry Reducer::symmetry() const { return combiner_->symmetry; }

Expr reduce_sum(const Expr& value, const ReduceAxes& axes) {
  return reduce(Reducer::sum(term(value).type()), {term(value)}, axes)[0];
}

Expr reduce_prod(const Expr& value, const ReduceAxes& axes) {
  return reduce(Reducer::prod(term(value).type()), {term(value)}, axes)[0];
}

Expr reduce_max(const Expr& value, const ReduceAxes& axes) {
  return reduce(Reducer::max(value.type()), {value}, axes)[0];
}

Expr reduce_min(const Expr& value, const ReduceAxes& axes) {
  return reduce(Reducer::min(value.type()), {value}, axes)[0];
}

Expr scatter_sum(const Expr& value, const ReduceAxes& axes, const std::vector<Destination>& to) {
  return scatter(Reducer::sum(term(value).type()), {term(value)}, axes, to)[0];
}

Expr scan_sum(const Expr& value, const Var& axis, ScanOptions options) {
  return scan(Reducer::sum(term(value).type()), {term(value)}, axis, options)[0];
}

}  // namespace warpfold
