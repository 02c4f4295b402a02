// Reductions: definitions alone, which the automatic schedule tiles.
#include "warpfold/ops/reductions.h"

#include <algorithm>

#include "schedules/operators/rows/moments.h"

namespace warpfold::ops {
namespace {

using ReduceAll = std::function<Expr(const Expr& element, const ReduceAxes& axes)>;

Operator reduction(const std::string& name, const Shape& shape, DType type, const Axes& axes,
                   const Target& target, const ReduceAll& reduce_all) {
  const Rows rows(name, shape, axes);
  const Tensor x = placeholder("x", shape, type);
  const auto body = [&](const Index& i, const Index&) { return reduce_all(x(i), rows.along()); };
  return auto_schedule({x, rows.per_row(name, body)}, target);
}

// Integers are added and multiplied in 64 bits, as in NumPy.
Expr as_term(const Expr& x) {
  return x.type().is_integer() ? cast(x.type().is_signed() ? i64 : u64, x) : x;
}

template <auto reduce_all>
Expr total(const Expr& x, const ReduceAxes& k) {
  return reduce_all(as_term(x), k);
}

// The greatest or least of 0 or 1 for each element, in lanes as wide as the elements.
template <auto reduce_all>
Expr truth(const Expr& x, const ReduceAxes& k) {
  const DType flag{DType::Kind::uint, std::clamp<std::uint8_t>(x.type().bits, u8.bits, u32.bits)};
  return cast(boolean, reduce_all(cast(flag, cast(boolean, x)), k));
}

Operator position_of(const std::string& name, const Shape& shape, DType type, int axis,
                     const Reducer& reducer, const Target& target) {
  const Expr length = Rows(name, shape, axis).length();
  if (length.constant() == 0) throw InputError(name + " of an empty axis has no answer");
  Operator op = reduction(
      name, shape, type, {axis}, target,
      [&](const Expr& x, const ReduceAxes& k) { return reduce(reducer, {x, k[0]}, k)[1]; });
  for (Variant variant : op.variants()) variant.schedule.assume(length > 0);
  return op;
}

}  // namespace

Operator sum(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return reduction("sum", shape, type, axes, target, total<reduce_sum>);
}

Operator prod(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return reduction("prod", shape, type, axes, target, total<reduce_prod>);
}

Operator max(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return reduction("max", shape, type, axes, target, reduce_max);
}

Operator min(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return reduction("min", shape, type, axes, target, reduce_min);
}

Operator any(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return reduction("any", shape, type, axes, target, truth<reduce_max>);
}

Operator all(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return reduction("all", shape, type, axes, target, truth<reduce_min>);
}

Operator mean(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  require_float("mean", type);
  const Rows rows("mean", shape, axes);
  return reduction("mean", shape, type, axes, target, [&](const Expr& x, const ReduceAxes& k) {
    return cast(type, rows.average(reduce_sum(widened(x), k)));
  });
}

Operator var(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  require_float("var", type);
  const Rows rows("var", shape, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor origin = origin_of(rows, x);
  const Tensor y = rows.per_row("var", [&](const Index& i, const Index& row) {
    const Tuple sums = sums_about_origin(rows, widened(x(i)) - origin(row));
    return cast(type, variance_from(rows, sums[0], sums[1]));
  });
  return auto_schedule({x, y}, target);
}

Operator logsumexp(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  require_float("logsumexp", type);
  const Rows rows("logsumexp", shape, axes);
  const Tensor x = placeholder("x", shape, type);
  // An infinite peak is not subtracted, so that it gives an infinity rather than NaN.
  const Tensor shift = rows.per_row("shift", [&](const Index& i, const Index&) {
    const Expr value = widened(x(i));
    const Expr peak = reduce(Reducer::max_number(value.type()), {value}, rows.along())[0];
    return select(abs(peak) < highest(peak.type()), peak, 0);
  });
  const Tensor y = rows.per_row("logsumexp", [&](const Index& i, const Index& row) {
    return cast(type, log(rows.sum(exp(widened(x(i)) - shift(row)))) + shift(row));
  });
  return auto_schedule({x, y}, target);
}

Operator argmax(const Shape& shape, DType type, int axis, const Target& target) {
  return position_of("argmax", shape, type, axis, Reducer::argmax(type), target);
}

Operator argmin(const Shape& shape, DType type, int axis, const Target& target) {
  return position_of("argmin", shape, type, axis, Reducer::argmin(type), target);
}

Operator cumsum(const Shape& shape, DType type, int axis, const Target& target) {
  const int along = Rows("cumsum", shape, axis).axis;
  const Tensor x = placeholder("x", shape, type);
  const Tensor y = compute("cumsum", shape,
                           [&](const Index& i) { return scan_sum(as_term(x(i)), Var(i[along])); });
  return auto_schedule({x, y}, target);
}

}  // namespace warpfold::ops
