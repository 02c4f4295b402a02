#include "schedules/operators/rows/one_pass.h"

namespace warpfold::ops {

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
