#include "schedules/automatic/sweeps/skipping.h"

namespace warpfold::ops {

SkippingSum::SkippingSum(const Tensor& values, const Shape& shape, Expr count, Sum sum)
    : count_(std::move(count)), sum_(std::move(sum)) {
  const Var j = reduce_axis("j", values.shape()[0]);
  const Var c = reduce_axis("c", values.shape()[1]);
  const DType type = values.type() == f64 ? f64 : f32;
  probe =
      compute("probe", {1}, [&](Var) { return reduce_sum(cast(type, values(j, c)) * 0, {j, c}); });
  careful = compute("careful_sums", shape,
                    [&](Var a, Var b) { return sum_(a, b, count_if(probe(0) != 0), true); });
}

Expr SkippingSum::operator()(const Var& a, const Var& b) const {
  return careful(a, b) + sum_(a, b, count_if(probe(0) == 0), false);
}

Expr SkippingSum::count_if(const Expr& test) const { return min(select(test, count_, 0), count_); }

}  // namespace warpfold::ops
