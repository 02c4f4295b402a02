// Resize and Upsample, one axis at a time.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

constexpr int most_taps = 256;

/// A scale that is a whole number of these is taken as that fraction.
constexpr std::int64_t finest_scale = 1024;

struct Ratio {
  Expr over;
  Expr under;
};

/// How one axis changes.
struct Stretch {
  int axis = 0;
  Expr from;
  Expr to;
  Expr scale;  ///< An f32, if the node gives scales.
  /// The scale as a ratio of integers, where sizes give it or no rounding has touched it.
  std::optional<Ratio> exact;
  double roi_start = 0;
  double roi_end = 1;
};

std::string transformation(const Call& c) {
  return c.opset < 11 ? "asymmetric" : c.text("coordinate_transformation_mode", "half_pixel");
}

/// The place in the input that position `at` of the result samples, if integers can give it.
std::optional<Ratio> exact_coordinate(const Call& c, const Stretch& s, const Expr& at) {
  const std::string mode = transformation(c);
  if (mode == "align_corners") return Ratio{at * (s.from - 1), max(s.to - 1, 1)};
  if (!s.exact || mode == "tf_crop_and_resize") return std::nullopt;
  const auto& [out, in] = *s.exact;
  if (mode == "asymmetric") return Ratio{at * in, out};
  Expr twice = (2 * at + 1) * in;
  if (mode != "tf_half_pixel_for_nn") twice = twice - out;
  if (mode == "pytorch_half_pixel") twice = select(s.to > 1, twice, 0);
  if (mode == "half_pixel_symmetric") twice = twice + s.from * out - s.to * in;
  return Ratio{twice, 2 * out};
}

/// The same place otherwise. A scale such as 0.6 is itself rounded, and arithmetic in f32 mostly
/// undoes that, as it does in the runtimes that files are made for.
Expr coordinate(const Call& c, const Stretch& s, const Expr& at, DType real) {
  const std::string mode = transformation(c);
  const Expr x = cast(real, at);
  const Expr from = cast(real, s.from);
  const Expr to = cast(real, s.to);
  if (mode == "tf_crop_and_resize") {
    const Expr along =
        s.roi_start * (from - 1) + x * (s.roi_end - s.roi_start) * (from - 1) / (to - 1);
    return select(s.to > 1, along, (s.roi_start + s.roi_end) / 2 * (from - 1));
  }
  const Expr scale = cast(real, s.scale);
  Expr centred = (x + 0.5) / scale - 0.5;
  if (mode == "asymmetric") return x / scale;
  if (mode == "tf_half_pixel_for_nn") return (x + 0.5) / scale;
  if (mode == "pytorch_half_pixel") return select(s.to > 1, centred, 0);
  if (mode == "half_pixel_symmetric") return from / 2 * (1 - to / (from * scale)) + centred;
  return centred;
}

Expr nearest_cell(const Call& c, const Stretch& s, const Expr& at) {
  std::string mode = c.text("nearest_mode", "round_prefer_floor");
  if (c.opset < 11) mode = s.scale->real < 1 ? "ceil" : "floor";
  Expr cell;
  if (const std::optional<Ratio> place = exact_coordinate(c, s, at)) {
    const auto& [n, d] = *place;
    cell = mode == "floor"               ? n / d
           : mode == "ceil"              ? (n + d - 1) / d
           : mode == "round_prefer_ceil" ? (2 * n + d) / (2 * d)
                                         : (2 * n + d - 1) / (2 * d);
  } else {
    const Expr x = coordinate(c, s, at, f32);
    cell = cast(index_type, mode == "floor"               ? floor(x)
                            : mode == "ceil"              ? ceil(x)
                            : mode == "round_prefer_ceil" ? floor(x + 0.5)
                                                          : ceil(x - 0.5));
  }
  return clamp(c.sizes.simplify(cell), 0, s.from - 1);
}

/// The cell at or below the place that `at` samples, and how far beyond it that place is.
std::pair<Expr, Expr> cell_and_fraction(const Call& c, const Stretch& s, const Expr& at,
                                        DType real) {
  if (const std::optional<Ratio> place = exact_coordinate(c, s, at)) {
    const auto& [n, d] = *place;
    return {c.sizes.simplify(n / d),
            cast(real, c.sizes.simplify(n % d)) / cast(real, c.sizes.simplify(d))};
  }
  const Expr place = coordinate(c, s, at, real);
  return {cast(index_type, floor(place)), place - floor(place)};
}

Expr cubic_weight(const Expr& d, double a) {
  // Factored, so that the weight is exactly 0 at distances of 1 and 2.
  const Expr near = (d - 1) * (((a + 2) * d - 1) * d - 1);
  const Expr far = a * (d - 1) * (d - 2) * (d - 2);
  return select(d <= 1, near, select(d < 2, far, 0));
}

double scale_of(const Call& c, const Stretch& s) {
  if (!s.exact) return s.scale->real;
  return static_cast<double>(c.sizes.constant(s.exact->over)) /
         static_cast<double>(std::max<std::int64_t>(c.sizes.constant(s.exact->under), 1));
}

Expr interpolate(const Call& c, const Stretch& s, const Tensor& x, const Index& i) {
  const bool cubic = c.text("mode", "") == "cubic";
  // Antialiasing widens the filter when it shrinks the axis.
  const double squeeze = c.flag("antialias") ? std::min(scale_of(c, s), 1.0) : 1;
  const double radius = std::ceil((cubic ? 2 : 1) / squeeze);
  expect(2 * radius <= most_taps, "it shrinks an axis too far for antialiasing");

  const DType real = real_type(x.type());
  const auto [below, fraction] = cell_and_fraction(c, s, i[s.axis], real);
  Expr sum = number(real, 0);
  Expr total = number(real, 0);
  for (int tap = 1 - static_cast<int>(radius); tap <= radius; ++tap) {
    const Expr cell = below + tap;
    const Expr distance = abs(tap - fraction) * squeeze;
    Expr weight =
        cubic ? cubic_weight(distance, c.real("cubic_coeff_a", -0.75)) : max(1 - distance, 0);
    if (c.flag("exclude_outside")) weight = select(cell >= 0 && cell < s.from, weight, 0);
    // A cell of no weight is left out, so that an infinity or a NaN in it does not spread.
    const Expr value = cast(real, x(replaced(i, s.axis, clamp(cell, 0, s.from - 1))));
    sum = sum + weight * select(weight == 0, 0, value);
    total = total + weight;
  }
  return squeeze < 1 || c.flag("exclude_outside") ? sum / total : sum;
}

/// Sets the new sizes from input 3, or the scales that keep the aspect ratio.
void stretch_to_sizes(const Call& c, std::vector<Stretch>& stretches) {
  const Shape sizes = c.formulas(3);
  expect(sizes.size() == stretches.size(), "it needs one size for each axis");
  const std::string policy = c.text("keep_aspect_ratio_policy", "stretch");
  for (std::size_t k = 0; k < sizes.size(); ++k) {
    Stretch& s = stretches[k];
    s.to = sizes[k];
    c.sizes.require(s.to >= 0, "a size is negative");
    s.exact = c.sizes.proves(s.to == s.from) ? Ratio{1, 1} : Ratio{s.to, s.from};
  }
  if (policy == "stretch" || stretches.empty()) return;
  const auto by_scale = [&](const Stretch& s) { return scale_of(c, s); };
  const Ratio scale = (policy == "not_larger" ? std::ranges::min(stretches, {}, by_scale)
                                              : std::ranges::max(stretches, {}, by_scale))
                          .exact.value();
  for (Stretch& s : stretches) {
    s.exact = scale;
    s.to = c.sizes.simplify((2 * scale.over * s.from + scale.under) / (2 * scale.under));
  }
}

void stretch_by_scales(const Call& c, const Reals& scales, std::vector<Stretch>& stretches) {
  expect(scales.size() == stretches.size(), "it needs one scale for each axis");
  for (std::size_t k = 0; k < scales.size(); ++k) {
    Stretch& s = stretches[k];
    expect(scales[k] > 0 && scales[k] < 0x1p31, "it cannot scale by {}", scales[k]);
    expect(s.roi_end - s.roi_start == 1, "runtimes disagree on a crop with scales. Give sizes");
    s.scale = number(f32, scales[k]);
    if (const double steps = scales[k] * finest_scale; is_whole(steps)) {
      const std::int64_t common = std::gcd(static_cast<std::int64_t>(steps), finest_scale);
      s.exact = Ratio{static_cast<std::int64_t>(steps) / common, finest_scale / common};
    }
    const Expr length = cast(f32, s.from) * s.scale;
    s.to = scales[k] == 1 ? s.from : c.host.evaluate(cast(i64, floor(length)));
  }
}

std::vector<Stretch> stretches_of(const Call& c) {
  const Tensor x = c[0];
  std::vector<Stretch> stretches;
  for (const int axis : c.axes(x.rank())) {
    stretches.push_back({.axis = axis, .from = x.shape()[axis]});
  }
  if (transformation(c) == "tf_crop_and_resize") {
    const Reals roi = c.reals(1);
    expect(roi.size() == 2 * stretches.size(), "its roi needs a start and an end for each axis");
    for (std::size_t k = 0; k < stretches.size(); ++k) {
      stretches[k].roi_start = roi[k];
      stretches[k].roi_end = roi[stretches.size() + k];
    }
  }
  const std::size_t input = c.opset < 11 ? 1 : 2;
  const Reals scales = c.has(input) ? c.reals(input) : Reals{};
  const bool sized = c.has(3) && !c.formulas(3).empty();
  expect(sized == scales.empty(), "it needs either scales or sizes");
  sized ? stretch_to_sizes(c, stretches) : stretch_by_scales(c, scales, stretches);
  std::erase_if(stretches, [&](const Stretch& s) {
    return s.exact && c.sizes.proves(s.exact->over == s.exact->under) && s.roi_start == 0 &&
           s.roi_end == 1;
  });
  return stretches;
}

Tensor resize(const Call& c) {
  const bool nearest = c.text("mode", "nearest") == "nearest";
  Tensor x = c[0];
  expect(nearest || !x.type().is_bool(), "it cannot interpolate bools");
  const std::vector<Stretch> stretches = stretches_of(c);
  for (const Stretch& s : stretches) {
    c.sizes.require(s.from > 0 || s.to == 0, "axis {} is empty", s.axis);
    x = c.compute(replaced(x.shape(), s.axis, s.to), [&](const Index& i) {
      return nearest ? x(replaced(i, s.axis, nearest_cell(c, s, i[s.axis])))
                     : interpolate(c, s, x, i);
    });
  }
  const DType type = c[0].type();
  const bool crops = transformation(c) == "tf_crop_and_resize";
  if (!crops && x.type() == type) return x;
  return c.compute(x.shape(), [&](const Index& i) {
    Expr value = cast(type, type.is_integer() && x.type().is_float() ? round(x(i)) : x(i));
    for (const Stretch& s : crops ? stretches : std::vector<Stretch>()) {
      const Expr place = coordinate(c, s, i[s.axis], nearest ? f32 : real_type(type));
      value = select(place < 0 || place > cast(place.type(), s.from - 1),
                     number(type, c.real("extrapolation_value", 0)), value);
    }
    return value;
  });
}

const std::string attributes =
    "antialias@18 axes@18 cubic_coeff_a exclude_outside extrapolation_value "
    "keep_aspect_ratio_policy@18=stretch|not_larger|not_smaller mode=nearest|linear|cubic "
    "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
    "coordinate_transformation_mode=half_pixel|pytorch_half_pixel|align_corners|asymmetric|"
    "tf_crop_and_resize";

const Family family({
    {"Resize", {10, 10}, 2, "mode=nearest|linear", resize},
    {"Resize", {11, 12}, 4, attributes + "|tf_half_pixel_for_nn", resize},
    {"Resize", {13, 18}, 4, attributes, resize},
    {"Resize", {19}, 4, attributes + "|half_pixel_symmetric", resize},
    {"Upsample", {9, 9}, 2, "mode=nearest|linear", resize},
});

}  // namespace
}  // namespace warpfold::graph::onnx
