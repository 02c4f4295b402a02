// The linear recurrence h = a * h + b. Each step is a map of h, and maps compose, so it is a scan.
#include <array>

#include "schedules/tiling/multiply_add.h"
#include "schedules/tiling/rows.h"
#include "warpfold/ops/reductions.h"

namespace warpfold::ops {
namespace {

// Rows that a CPU takes side by side, to cover the latency of a step.
constexpr int interleaved_rows = 4;
// Far past any float's exponent, and too small for a sum of three to overflow.
constexpr int largest_exponent = 1 << 29;

Expr clamp(const Expr& x, int low, int high) { return min(max(x, low), high); }

// What a run of steps does to h may overflow or underflow where h itself never does. So it is
// worked out in numbers that are a fraction and a power of two.
class WideRange {
 public:
  using Number = std::array<Expr, 2>;

  explicit WideRange(DType type)
      : type_(type),
        bits_(type == f64 ? i64 : i32),
        fraction_bits_(type == f64 ? 52 : 23),
        bias_(type == f64 ? 1023 : 127) {}

  // `value` times 2 to the `exponent`. Zero, infinities and NaN are their own fractions.
  Number split(const Expr& value, const Expr& exponent = cast(i32, 0)) const {
    const Expr field = cast(i32, bitcast(bits_, abs(value)) >> fraction_bits_);
    const Expr own = min(field - (bias_ - 1), bias_ - 1);
    return {value * power_of_two(-own), clamp(exponent + own, -largest_exponent, largest_exponent)};
  }

  // Three factors span the ratio of the largest float to the smallest.
  Expr join(const Number& x) const {
    const Expr whole = clamp(x[1], -3 * (bias_ - 3), 3 * (bias_ - 3));
    const Expr third = trunc_div(whole, 3);
    return x[0] * power_of_two(third) * power_of_two(third) * power_of_two(whole - 2 * third);
  }

  Number product(const Number& a, const Number& b) const { return split(a[0] * b[0], a[1] + b[1]); }

  // `a * b + c`, with both terms scaled to the exponent of the larger.
  Number step(const Number& a, const Number& b, const Number& c) const {
    const Expr fraction = a[0] * b[0];
    const Expr first = select(fraction == 0, -largest_exponent, a[1] + b[1]);
    const Expr second = select(c[0] == 0, -largest_exponent, c[1]);
    const Expr top = max(first, second);
    const auto scale = [&](const Expr& own) { return power_of_two(max(own - top, 1 - bias_)); };
    return split(fma(fraction, scale(first), c[0] * scale(second)), top);
  }

 private:
  Expr power_of_two(const Expr& exponent) const {
    return bitcast(type_, cast(bits_, exponent + bias_) << fraction_bits_);
  }

  DType type_;
  DType bits_;
  int fraction_bits_;
  int bias_;
};

// For a schedule that composes runs of steps before it knows the h that they start from.
Expr scan_in_any_grouping(const Expr& gain, const Expr& offset, const Var& t) {
  const DType type = gain.type();
  const WideRange wide(type);
  const Tuple identity{cast(type, 1), cast(i32, 0), cast(type, 0), cast(i32, 0)};
  const Reducer compose(identity, [&](const Tuple& f, const Tuple& g) {
    const WideRange::Number a = wide.product({f[0], f[1]}, {g[0], g[1]});
    const WideRange::Number b = wide.step({g[0], g[1]}, {f[2], f[3]}, {g[2], g[3]});
    return Tuple{a[0], a[1], b[0], b[1]};
  });
  const WideRange::Number a = wide.split(gain);
  const WideRange::Number b = wide.split(offset);
  const Tuple h = scan(compose, {a[0], a[1], b[0], b[1]}, t);
  return wide.join({h[2], h[3]});
}

// For one that takes the steps in turn, and so never uses a product of gains.
Expr scan_in_turn(const Expr& gain, const Expr& offset, const Var& t, const Target& target) {
  const DType type = gain.type();
  const Reducer compose({cast(type, 1), cast(type, 0)}, [&](const Tuple& f, const Tuple& g) {
    return Tuple{f[0] * g[0], multiply_add(g[0], f[1], g[1], target)};
  });
  return scan(compose, {gain, offset}, t)[1];
}

// The automatic schedule would scan a contiguous row a vector at a time.
Schedule interleave_rows(const Tensor& h, int axis) {
  Schedule s({h});
  Stage stage = s[h];
  if (axis == 0) return s;
  std::vector<Var> outer = stage.loops();
  outer.resize(axis);
  const auto [group, row] = stage.split(outer.back(), interleaved_rows);
  outer.back() = group;
  stage.reorder({stage.axis(axis), row}).unroll(row).parallel(stage.fuse(outer));
  return s;
}

}  // namespace

Operator linear_recurrence(const Shape& shape, DType type, int axis, const Target& target,
                           bool initial) {
  const Rows rows("linear_recurrence", shape, axis);
  require_float("linear_recurrence", type);
  const Tensor a = placeholder("a", shape, type);
  const Tensor b = placeholder("b", shape, type);
  const Tensor state = placeholder("state", rows.row_shape(), type);
  const Tensor h = compute("linear_recurrence", shape, [&](const Index& i) {
    const Var t(i[rows.axis]);
    Expr gain = widened(a(i));
    Expr offset = widened(b(i));
    if (initial) {
      const Expr first = multiply_add(gain, widened(state(rows.row_of(i))), offset, target);
      offset = select(t > 0, offset, first);
      // The first step has had its h. An infinite gain must not meet the scan's own zero.
      gain = select(t > 0, gain, 0);
    }
    return cast(type, target.is_gpu() ? scan_in_any_grouping(gain, offset, t)
                                      : scan_in_turn(gain, offset, t, target));
  });
  std::vector<Parameter> parameters{a, b, h};
  if (initial) parameters.insert(parameters.end() - 1, state);
  if (target.is_gpu() || !rows.are_contiguous()) return auto_schedule(parameters, target);
  return {interleave_rows(h, rows.axis), parameters};
}

}  // namespace warpfold::ops
