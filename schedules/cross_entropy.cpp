// Cross entropy, its backward pass, and those of softmax.
#include <limits>

#include "schedules/row_kernels.h"
#include "warpfold/ops/gradients.h"
#include "warpfold/ops/norms.h"

namespace warpfold::ops {
namespace {

using Index = RowSpace::Index;

struct CrossEntropy {
  CrossEntropy(RowSpace rows, std::optional<std::int64_t> ignored_label)
      : space(std::move(rows)),
        logits(placeholder("logits", space.shape(), space.type())),
        labels(placeholder("labels", space.row_shape(), i64)),
        ignored(ignored_label) {
    peak = space.per_row("peak", [&](const Index& i, const Index&) {
      return reduce(Reducer::max_number(space.wide()), {space.widened(logits(i))},
                    space.along())[0];
    });
  }

  Expr exponential(const Index& i, const Index& row) const {
    return fast_exp(space.widened(logits(i)) - peak(row));
  }
  // Reading it checks the label's range.
  Expr labelled_logit(const Index& row) const {
    return space.widened(logits(space.element(row, {labels(row)})));
  }
  Expr unless_ignored(const Index& row, const Expr& value, int otherwise) const {
    return ignored ? select(labels(row) == *ignored, otherwise, value) : value;
  }

  RowSpace space;
  Tensor logits, labels, peak;
  std::optional<std::int64_t> ignored;
};

// For y the forward pass's output, dx = y * (dy - sum(dy * y)), or dy - exp(y) * sum(dy) for logs.
Operator through_softmax(const RowSpace& space, bool logarithm, const Target& target) {
  const Tensor y = placeholder("y", space.shape(), space.type());
  const Tensor dy = placeholder("dy", space.shape(), space.type());
  const Tensor total = space.per_row("total", [&](const Index& i, const Index&) {
    const Expr gradient = space.widened(dy(i));
    return space.sum(logarithm ? gradient : gradient * space.widened(y(i)));
  });
  const Tensor dx = compute("dx", space.shape(), [&](const Index& i) {
    const Expr value = space.widened(y(i));
    const Expr gradient = space.widened(dy(i));
    const Expr sum = total(space.row_of(i));
    return cast(space.type(),
                logarithm ? gradient - fast_exp(value) * sum : value * (gradient - sum));
  });
  return schedule_rows(
      space,
      {.parameters = {y, dy, dx}, .streams = {y, dy}, .passes = {total}, .result = dx, .arrays = 2},
      target);
}

}  // namespace

Operator cross_entropy(const Shape& shape, DType type, int axis,
                       std::optional<std::int64_t> ignored, const Target& target) {
  const CrossEntropy op({"cross_entropy", shape, type, {axis}}, ignored);
  const RowSpace& space = op.space;
  const Tensor total = space.per_row(
      "total", [&](const Index& i, const Index& row) { return space.sum(op.exponential(i, row)); });
  const Tensor loss = compute("cross_entropy", space.row_shape(), [&](const Index& row) {
    return cast(type,
                op.unless_ignored(row, op.peak(row) - op.labelled_logit(row) + log(total(row)), 0));
  });
  return schedule_rows(space,
                       {.parameters = {op.logits, op.labels, loss},
                        .streams = {op.logits},
                        .stream_readers = {op.peak, total},
                        .passes = {op.peak, total},
                        .result = loss},
                       target);
}

Operator cross_entropy_backward(const Shape& shape, DType type, int axis,
                                std::optional<std::int64_t> ignored, const Target& target) {
  const CrossEntropy op({"cross_entropy_backward", shape, type, {axis}}, ignored);
  const RowSpace& space = op.space;
  const Tensor dloss = placeholder("dloss", space.row_shape(), type);
  // The label, or -1 to ignore the row, and the loss's gradient.
  const std::vector<Tensor> given = compute("given", space.row_shape(), [&](const Index& row) {
    const Expr label = op.labels(row);
    const Expr weight = select(0 <= label && label < space.length(), space.widened(dloss(row)),
                               op.labelled_logit(row));
    return load_once(
        {op.unless_ignored(row, cast(i32, label), -1), op.unless_ignored(row, weight, 0)});
  });
  const Tensor e =
      compute("e", shape, [&](const Index& i) { return op.exponential(i, space.row_of(i)); });
  const Tensor total =
      space.per_row("total", [&](const Index& i, const Index&) { return space.sum(e(i)); });
  const Tensor gain = compute("gain", space.row_shape(),
                              [&](const Index& row) { return 1 / total(row) * given[1](row); });
  const Tensor dlogits = compute("dlogits", shape, [&](const Index& i) {
    const Index row = space.row_of(i);
    const Expr hit = cast(i32, space.factor_of(i)[0]) == given[0](row);
    const Expr value = e(i) * gain(row) - select(hit, given[1](row), 0);
    return cast(type, ignored ? select(given[0](row) < 0, 0, value) : value);
  });
  Operator result = schedule_rows(space,
                                  {.parameters = {op.logits, op.labels, dloss, dlogits},
                                   .streams = {op.logits},
                                   .stream_readers = {op.peak, e},
                                   .passes = {given[0], op.peak, e, total},
                                   .per_row = {gain},
                                   .result = dlogits},
                                  target);
  // Labels are compared in 32 bits, a whole vector at a time.
  for (Variant variant : result.variants()) {
    variant.schedule.assume(space.length() <= std::numeric_limits<std::int32_t>::max());
  }
  return result;
}

Operator softmax_backward(const Shape& shape, DType type, int axis, const Target& target) {
  return through_softmax({"softmax_backward", shape, type, {axis}}, /*logarithm=*/false, target);
}

Operator log_softmax_backward(const Shape& shape, DType type, int axis, const Target& target) {
  return through_softmax({"log_softmax_backward", shape, type, {axis}}, /*logarithm=*/true, target);
}

}  // namespace warpfold::ops
