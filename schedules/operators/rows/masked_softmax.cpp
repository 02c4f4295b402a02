#include "schedules/operators/rows/row_kernels.h"
#include "tensor/index.h"
#include "warpfold/ops/inference.h"

namespace warpfold::ops {

Operator masked_softmax(const Shape& shape, DType type, const Target& target) {
  const RowSpace space("masked_softmax", shape, type, {-1});
  const Tensor x = placeholder("x", shape, type);
  const Tensor lengths = placeholder("lengths", space.row_shape(), i32);
  const Var scale("scale", f32);
  const Tensor length = compute("length", space.row_shape(),
                                [&](const Index& row) { return load_once({lengths(row)})[0]; });
  const auto is_within = [&](const Expr& column, const Index& i) {
    return column < cast(index_type, length(space.row_of(i)));
  };
  const Tensor score = compute("score", shape, [&](const Index& i) {
    const Expr value = space.widened(x(i)) * scale;
    const Expr alone = select(is_within(i.back(), i), value, lowest(space.wide()));
    // A GPU cannot mask part of a load, so it takes whole vectors where it can.
    const int vector = target.vector_bytes() / type.bytes();
    const Expr last = i.back() / vector * vector + (vector - 1);
    return target.is_gpu() ? select(is_within(last, i), value, alone) : alone;
  });
  const Tensor peak = space.per_row("peak", [&](const Index& i, const Index&) {
    return reduce(Reducer::max_number(space.wide()), {score(i)}, space.along())[0];
  });
  const Tensor e = compute(
      "e", shape, [&](const Index& i) { return fast_exp(score(i) - peak(space.row_of(i))); });
  const Tensor gain = space.per_row(
      "gain", [&](const Index& i, const Index&) { return fast_reciprocal(space.sum(e(i))); });
  const Tensor y = compute("masked_softmax", shape, [&](const Index& i) {
    return cast(type, select(is_within(i.back(), i), e(i) * gain(space.row_of(i)), 0));
  });
  return schedule_rows(
      space,
      {.parameters = {x, lengths, scale, y}, .passes = {length, score, peak, e, gain}, .result = y},
      target);
}

}  // namespace warpfold::ops
