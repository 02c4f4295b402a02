#include "schedules/operators/rows/softmax.h"

#include "schedules/tiling/rows.h"
#include "warpfold/ops/inference.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::ops {

Exponentials::Exponentials(const Rows& rows, const Tensor& x)
    : peak(rows.per_row("peak",
                        [&](const Index& i, const Index&) {
                          return reduce(Reducer::max_number(widened(x(i)).type()), {widened(x(i))},
                                        rows.along())[0];
                        })),
      e(compute("e", rows.shape,
                [&](const Index& i) { return fast_exp(widened(x(i)) - peak(rows.row_of(i))); })) {}

Tensor softmax_of(const Tensor& x, int axis, bool logarithm) {
  const std::string name = logarithm ? "log_softmax" : "softmax";
  require_float(name, x.type());
  const Rows rows(name, x.shape(), axis);
  const Exponentials shifted(rows, x);
  const Tensor total = rows.per_row("total", [&](const Index& i, const Index&) {
    return (logarithm ? log : fast_reciprocal)(rows.sum(shifted.e(i)));
  });
  return compute(name, rows.shape, [&](const Index& i) {
    const Index row = rows.row_of(i);
    return cast(x.type(), logarithm ? widened(x(i)) - shifted.peak(row) - total(row)
                                    : shifted.e(i) * total(row));
  });
}

Operator softmax(const Shape& shape, DType type, int axis, const Target& target) {
  const Tensor x = placeholder("x", shape, type);
  return auto_schedule({x, softmax_of(x, axis, /*logarithm=*/false)}, target);
}

Operator log_softmax(const Shape& shape, DType type, int axis, const Target& target) {
  const Tensor x = placeholder("x", shape, type);
  return auto_schedule({x, softmax_of(x, axis, /*logarithm=*/true)}, target);
}

Operator masked_softmax(const Shape& shape, DType type, const Target& target) {
  require_float("masked_softmax", type);
  const Rows rows("masked_softmax", shape, -1);
  const Tensor x = placeholder("x", shape, type);
  const Tensor lengths = placeholder("lengths", rows.row_shape(), i32);
  const Var scale("scale", f32);
  const auto is_within = [&](const Index& i) {
    return i.back() < cast(index_type, lengths(rows.row_of(i)));
  };
  const Tensor score = compute("score", shape, [&](const Index& i) {
    const Expr value = widened(x(i)) * scale;
    return select(is_within(i), value, lowest(value.type()));
  });
  const Tensor e = Exponentials(rows, score).e;
  const Tensor gain = rows.per_row(
      "gain", [&](const Index& i, const Index&) { return fast_reciprocal(rows.sum(e(i))); });
  const Tensor y = compute("masked_softmax", shape, [&](const Index& i) {
    return cast(type, select(is_within(i), e(i) * gain(rows.row_of(i)), 0));
  });
  return auto_schedule({x, lengths, scale, y}, target);
}

}  // namespace warpfold::ops
