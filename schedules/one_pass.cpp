#include "schedules/one_pass.h"

namespace warpfold::ops {

Reducer welford(DType type) {
  const auto merge = [](const Tuple& a, const Tuple& b) {
    const Expr count = a[0] + b[0];
    const Expr gap = b[1] - a[1];
    const Expr shift = gap * (b[0] / max_number(count, 1));
    return Tuple{count, a[1] + shift, a[2] + b[2] + gap * a[0] * shift};
  };
  return {Tuple(3, cast(type, 0)), merge, Symmetry::commutative};
}

Reducer shifted_exponentials(DType type) {
  const auto merge = [](const Tuple& a, const Tuple& b) {
    const Expr rises = b[0] > a[0];
    const Expr scale = exp(select(a[0] == b[0], 0, -abs(b[0] - a[0])));
    return Tuple{select(rises, b[0], a[0]),
                 fma(select(rises, a[1], b[1]), scale, select(rises, b[1], a[1]))};
  };
  return {{lowest(type), cast(type, 0)}, merge, Symmetry::commutative};
}

}  // namespace warpfold::ops
