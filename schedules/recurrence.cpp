// The linear recurrence h = a * h + b. Each step is a map of h, and maps compose, so it is a scan.
#include <array>

#include "schedules/multiply_add.h"
#include "schedules/rows.h"
#include "warpfold/ops/reductions.h"

namespace warpfold::ops {
namespace {

using Index = std::vector<Expr>;

// Rows that a CPU takes side by side, to cover the latency of a step.
constexpr int interleaved_rows = 4;
// Far past any float's exponent, and too small for a sum of two to overflow.
constexpr int largest_exponent = 1 << 29;

Expr clamp(const Expr& x, int low, int high) { return min(max(x, low), high); }

// A product of many steps' gains may overflow or underflow where h itself never does. So it is kept
// as a fraction and a power of two.
class Gains {
 public:
  explicit Gains(DType type)
      : type_(type),
        bits_(type == f64 ? i64 : i32),
        fraction_bits_(type == f64 ? 52 : 23),
        bias_(type == f64 ? 1023 : 127) {}

  // `gain` times 2 to the `exponent`. Zero, infinities and NaN are their own fractions.
  std::array<Expr, 2> split(const Expr& gain, const Expr& exponent) const {
    const Expr field = cast(i32, bitcast(bits_, abs(gain)) >> fraction_bits_);
    const Expr own = min(field - (bias_ - 1), bias_ - 1);
    return {gain * power_of_two(-own), clamp(exponent + own, -largest_exponent, largest_exponent)};
  }

  // Three factors span the ratio of the largest float to the smallest.
  Expr step(const Expr& fraction, const Expr& exponent, const Expr& h, const Expr& offset) const {
    const Expr whole = clamp(exponent, -3 * (bias_ - 3), 3 * (bias_ - 3));
    const Expr third = trunc_div(whole, 3);
    const Expr factor = power_of_two(third);
    return fma(h * fraction * factor * factor, power_of_two(whole - 2 * third), offset);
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
  const Gains gains(type);
  const Reducer compose({cast(type, 1), cast(i32, 0), cast(type, 0)},
                        [&](const Tuple& f, const Tuple& g) {
                          const auto [fraction, exponent] = gains.split(f[0] * g[0], f[1] + g[1]);
                          return Tuple{fraction, exponent, gains.step(g[0], g[1], f[2], g[2])};
                        });
  const auto [fraction, exponent] = gains.split(gain, cast(i32, 0));
  return scan(compose, {fraction, exponent, offset}, t)[2];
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
  if (!type.is_float()) {
    throw InputError("linear_recurrence takes f16, bf16, f32 or f64, not " + type.name());
  }
  const DType wide = type == f64 ? f64 : f32;
  const Tensor a = placeholder("a", shape, type);
  const Tensor b = placeholder("b", shape, type);
  const Tensor state = placeholder("state", rows.row_shape(), type);
  const Tensor h = compute("linear_recurrence", shape, [&](const Index& i) {
    const Var t(i[rows.axis]);
    Expr gain = cast(wide, a(i));
    Expr offset = cast(wide, b(i));
    if (initial) {
      const Expr first = multiply_add(gain, cast(wide, state(rows.row_of(i))), offset, target);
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
