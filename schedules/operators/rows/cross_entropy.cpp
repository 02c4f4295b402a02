// Cross entropy, its backward pass, and those of softmax.
#include <limits>

#include "schedules/operators/rows/softmax.h"
#include "warpfold/gradients.h"
#include "warpfold/ops/gradients.h"
#include "warpfold/ops/norms.h"

namespace warpfold::ops {
namespace {

// What the forward and backward passes share.
struct CrossEntropy {
  CrossEntropy(const std::string& name, const Shape& shape, DType type, int axis,
               std::optional<std::int64_t> ignored)
      : rows(name, shape, axis), ignored(ignored) {
    require_float(name, type);
    logits = placeholder("logits", shape, type);
    labels = placeholder("labels", rows.row_shape(), i64);
    const Exponentials shifted(rows, logits);
    peak = shifted.peak;
    e = shifted.e;
    total = rows.per_row("total", [&](const Index& i, const Index&) { return rows.sum(e(i)); });
  }

  // Reading it checks the label's range.
  Expr labelled_logit(const Index& row) const {
    return widened(logits(rows.element(row, labels(row))));
  }
  Expr unless_ignored(const Index& row, const Expr& value, int otherwise) const {
    return ignored ? select(labels(row) == *ignored, otherwise, value) : value;
  }

  Rows rows;
  std::optional<std::int64_t> ignored;
  Tensor logits, labels, peak, e, total;
};

// The gradient reads the forward pass's output in place of its input.
Operator through_softmax(const std::string& name, const Shape& shape, DType type, int axis,
                         bool logarithm, const Target& target) {
  require_float(name, type);
  const Rows rows(name, shape, axis);
  const Tensor x = placeholder("x", shape, type);
  const Exponentials shifted(rows, x);
  const Tensor total =
      rows.per_row("total", [&](const Index& i, const Index&) { return rows.sum(shifted.e(i)); });
  const Tensor result = compute("result", shape, [&](const Index& i) {
    const Index row = rows.row_of(i);
    return logarithm ? widened(x(i)) - shifted.peak(row) - log(total(row))
                     : shifted.e(i) / total(row);
  });
  const Tensor y = placeholder("y", shape, type);
  const Tensor dy = placeholder("dy", shape, type);
  const Tensor saved = compute("saved", shape, [&](const Index& i) { return widened(y(i)); });
  const Tensor slope = gradients({result}, {x}, {dy}, {{result, saved}})[0];
  const Tensor dx = compute("dx", shape, [&](const Index& i) { return slope(i); });
  return auto_schedule({y, dy, dx}, target);
}

}  // namespace

Operator cross_entropy(const Shape& shape, DType type, int axis,
                       std::optional<std::int64_t> ignored, const Target& target) {
  const CrossEntropy c("cross_entropy", shape, type, axis, ignored);
  const Tensor loss = compute("cross_entropy", c.rows.row_shape(), [&](const Index& row) {
    const Expr value = c.peak(row) - c.labelled_logit(row) + log(c.total(row));
    return cast(type, c.unless_ignored(row, value, 0));
  });
  return auto_schedule({c.logits, c.labels, loss}, target);
}

// A derived gradient would check the label, and compare it in 64 bits, at every class.
Operator cross_entropy_backward(const Shape& shape, DType type, int axis,
                                std::optional<std::int64_t> ignored, const Target& target) {
  const CrossEntropy c("cross_entropy_backward", shape, type, axis, ignored);
  const Rows& rows = c.rows;
  const Tensor dloss = placeholder("dloss", rows.row_shape(), type);
  // The label, or -1 to ignore the row; the loss's gradient; and that over the row's sum.
  const std::vector<Tensor> given = compute("given", rows.row_shape(), [&](const Index& row) {
    const Expr label = c.labels(row);
    const Expr weight = c.unless_ignored(
        row,
        select(0 <= label && label < rows.length(), widened(dloss(row)), c.labelled_logit(row)), 0);
    // A bad label must not pass for an ignored one, or its weight would go unread and unchecked.
    const Expr position = max(cast(i32, label), 0);
    return Tuple{c.unless_ignored(row, position, -1), weight, 1 / c.total(row) * weight};
  });
  const Tensor dlogits = compute("dlogits", shape, [&](const Index& i) {
    const Index row = rows.row_of(i);
    const Expr hit = cast(i32, i[rows.axis]) == given[0](row);
    const Expr value = c.e(i) * given[2](row) - select(hit, given[1](row), 0);
    return cast(type, ignored ? select(given[0](row) < 0, 0, value) : value);
  });
  Operator op = auto_schedule({c.logits, c.labels, dloss, dlogits}, target);
  // Labels are compared in 32 bits, a whole vector at a time.
  for (Variant variant : op.variants()) {
    variant.schedule.assume(rows.length() <= std::numeric_limits<std::int32_t>::max());
  }
  return op;
}

Operator softmax_backward(const Shape& shape, DType type, int axis, const Target& target) {
  return through_softmax("softmax_backward", shape, type, axis, /*logarithm=*/false, target);
}

Operator log_softmax_backward(const Shape& shape, DType type, int axis, const Target& target) {
  return through_softmax("log_softmax_backward", shape, type, axis, /*logarithm=*/true, target);
}

}  // namespace warpfold::ops
