// Cross entropy, its backward pass, and those of softmax.
#include <limits>

#include "schedules/operators/rows/one_pass.h"
#include "schedules/operators/rows/row_kernels.h"
#include "schedules/tiling/multiply_add.h"
#include "tensor/index.h"
#include "warpfold/ops/gradients.h"
#include "warpfold/ops/norms.h"

namespace warpfold::ops {
namespace {

class CrossEntropy {
 public:
  // With `one_pass`, a row's peak and its sum of exponentials are found together.
  CrossEntropy(const RowSpace& space, std::optional<std::int64_t> ignored, bool one_pass = false)
      : space_(space),
        ignored_(ignored),
        logits_(placeholder("logits", space.shape(), space.type())),
        labels_(placeholder("labels", space.row_shape(), i64)) {
    if (!one_pass) {
      peak_ = space.per_row("peak", [&](const Index& i, const Index&) {
        return reduce(Reducer::max_number(space.wide()), {logit(i)}, space.along())[0];
      });
      return;
    }
    const std::vector<Tensor> both = space.per_row("total", [&](const Index& i, const Index&) {
      const Tuple sum = reduce(shifted_exponentials(space.wide()), {logit(i), 1}, space.along());
      // The product is NaN if the peak is infinite, as the sum of two passes is.
      return Tuple{sum[0], sum[1] + 0 * sum[0]};
    });
    peak_ = both[0];
    total_ = both[1];
  }

  RowKernel forward() const {
    const Tensor total = total_of([&](const Index& i) { return exponential(i); });
    const Tensor loss = compute("cross_entropy", space_.row_shape(), [&](const Index& row) {
      const Expr value = peak_(row) - labelled_logit(row) + log(total(row));
      return cast(space_.type(), unless_ignored(row, value, 0));
    });
    return {.parameters = {logits_, labels_, loss},
            .streams = {logits_},
            .stream_readers = {peak_, total},
            .passes = {peak_, total},
            .result = loss};
  }

  RowKernel backward(const Target& target) const {
    const Tensor dloss = placeholder("dloss", space_.row_shape(), space_.type());
    // The label, or -1 to ignore the row, and the loss's gradient.
    const std::vector<Tensor> given = compute("given", space_.row_shape(), [&](const Index& row) {
      const Expr label = labels_(row);
      const Expr weight = select(0 <= label && label < space_.length(), space_.widened(dloss(row)),
                                 labelled_logit(row));
      return load_once({unless_ignored(row, cast(i32, label), -1), unless_ignored(row, weight, 0)});
    });
    const Tensor e = compute("e", space_.shape(), [&](const Index& i) { return exponential(i); });
    const Tensor total = total_of(e);
    const Tensor gain = compute("gain", space_.row_shape(),
                                [&](const Index& row) { return 1 / total(row) * given[1](row); });
    const Tensor dlogits = compute("dlogits", space_.shape(), [&](const Index& i) {
      const Index row = space_.row_of(i);
      const Expr hit = cast(i32, space_.factor_of(i)[0]) == given[0](row);
      const Expr value = multiply_add(e(i), gain(row), select(hit, -given[1](row), 0), target);
      return cast(space_.type(), ignored_ ? select(given[0](row) < 0, 0, value) : value);
    });
    return {.parameters = {logits_, labels_, dloss, dlogits},
            .streams = {logits_},
            .stream_readers = {peak_, e},
            .passes = {given[0], peak_, e, total},
            .per_row = {gain},
            .result = dlogits};
  }

 private:
  Expr logit(const Index& i) const { return space_.widened(logits_(i)); }
  // Reading it checks the label's range.
  Expr labelled_logit(const Index& row) const { return logit(space_.element(row, {labels_(row)})); }
  Expr exponential(const Index& i) const { return fast_exp(logit(i) - peak_(space_.row_of(i))); }

  Expr unless_ignored(const Index& row, const Expr& value, int otherwise) const {
    return ignored_ ? select(labels_(row) == *ignored_, otherwise, value) : value;
  }

  template <class Exponential>
  Tensor total_of(const Exponential& e) const {
    if (total_) return *total_;
    return space_.per_row("total", [&](const Index& i, const Index&) { return space_.sum(e(i)); });
  }

  const RowSpace& space_;
  std::optional<std::int64_t> ignored_;
  Tensor logits_, labels_, peak_;
  std::optional<Tensor> total_;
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
    return cast(space.type(), logarithm ? multiply_add(-fast_exp(value), sum, gradient, target)
                                        : value * (gradient - sum));
  });
  return schedule_rows(
      space,
      {.parameters = {y, dy, dx}, .streams = {y, dy}, .passes = {total}, .result = dx, .arrays = 2},
      target);
}

}  // namespace

Operator cross_entropy(const Shape& shape, DType type, int axis,
                       std::optional<std::int64_t> ignored, const Target& target) {
  const RowSpace space("cross_entropy", shape, type, {axis});
  return schedule_rows(space, CrossEntropy(space, ignored).forward(), target,
                       CrossEntropy(space, ignored, target.is_gpu()).forward().parameters);
}

Operator cross_entropy_backward(const Shape& shape, DType type, int axis,
                                std::optional<std::int64_t> ignored, const Target& target) {
  const RowSpace space("cross_entropy_backward", shape, type, {axis});
  Operator op =
      schedule_rows(space, CrossEntropy(space, ignored).backward(target), target,
                    CrossEntropy(space, ignored, target.is_gpu()).backward(target).parameters);
  // Labels are compared in 32 bits, a whole vector at a time.
  for (Variant variant : op.variants()) {
    variant.schedule.assume(space.length() <= std::numeric_limits<std::int32_t>::max());
  }
  return op;
}

Operator softmax_backward(const Shape& shape, DType type, int axis, const Target& target) {
  return through_softmax({"softmax_backward", shape, type, {axis}}, /*logarithm=*/false, target);
}

Operator log_softmax_backward(const Shape& shape, DType type, int axis, const Target& target) {
  return through_softmax({"log_softmax_backward", shape, type, {axis}}, /*logarithm=*/true, target);
}

}  // namespace warpfold::ops
