// Resize and Upsample, one axis at a time.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

constexpr int most_taps = 256;

/// How one axis changes. Coordinates are f32, as they are in the runtimes that files are made for:
/// which cell is the nearest depends on their rounding.
struct Stretch {
  int axis = 0;
  Expr from;
  Expr to;
  Expr scale;
  double roi_start = 0;
  double roi_end = 1;
};

std::string transformation(const Call& c) {
  return c.opset < 11 ? "asymmetric" : c.text("coordinate_transformation_mode", "half_pixel");
}

/// The place in the input that position `at` of the result samples.
Expr coordinate(const Call& c, const Stretch& s, const Expr& at) {
  const std::string mode = transformation(c);
  const Expr x = cast(f32, at);
  const Expr from = cast(f32, s.from);
  const Expr to = cast(f32, s.to);
  Expr centred = (x + 0.5) / s.scale - 0.5;
  if (mode == "asymmetric") return x / s.scale;
  if (mode == "tf_half_pixel_for_nn") return (x + 0.5) / s.scale;
  if (mode == "pytorch_half_pixel") return select(s.to > 1, centred, 0);
  if (mode == "half_pixel_symmetric") return from / 2 * (1 - to / (from * s.scale)) + centred;
  if (mode == "align_corners") return select(s.to > 1, x * (from - 1) / (to - 1), 0);
  if (mode == "half_pixel") return centred;
  const Expr along =
      s.roi_start * (from - 1) + x * (s.roi_end - s.roi_start) * (from - 1) / (to - 1);
  return select(s.to > 1, along, (s.roi_start + s.roi_end) / 2 * (from - 1));
}

Expr nearest_cell(const Call& c, const Stretch& s, const Expr& at) {
  std::string mode = c.text("nearest_mode", "round_prefer_floor");
  if (c.opset < 11) mode = s.scale->real < 1 ? "ceil" : "floor";
  const double scale = s.scale->real;
  if (mode == "floor" && transformation(c) == "asymmetric" && scale >= 1 &&
      scale == std::floor(scale)) {
    return at / static_cast<std::int64_t>(scale);
  }
  const Expr x = coordinate(c, s, at);
  const Expr cell = mode == "floor"               ? floor(x)
                    : mode == "ceil"              ? ceil(x)
                    : mode == "round_prefer_ceil" ? floor(x + 0.5)
                                                  : ceil(x - 0.5);
  return min(max(cast(index_type, cell), 0), s.from - 1);
}

Expr cubic_weight(const Expr& d, double a) {
  const Expr near = ((a + 2) * d - (a + 3)) * d * d + 1;
  const Expr far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
  return select(d <= 1, near, select(d < 2, far, 0));
}

Expr interpolate(const Call& c, const Stretch& s, const Tensor& x, const Index& i) {
  const bool cubic = c.text("mode", "") == "cubic";
  // Antialiasing widens the filter when it shrinks the axis.
  const double squeeze = c.flag("antialias") ? std::min(c.host.constant(s.scale)->real, 1.0) : 1;
  const double radius = std::ceil((cubic ? 2 : 1) / squeeze);
  expect(2 * radius <= most_taps, "it shrinks an axis too far for antialiasing");

  const Expr place = coordinate(c, s, i[s.axis]);
  const Expr below = cast(index_type, floor(place));
  Expr sum = 0.0F;
  Expr total = 0.0F;
  for (int tap = 1 - static_cast<int>(radius); tap <= radius; ++tap) {
    const Expr cell = below + tap;
    const Expr distance = abs(tap - (place - floor(place))) * squeeze;
    Expr weight =
        cubic ? cubic_weight(distance, c.real("cubic_coeff_a", -0.75)) : max(1 - distance, 0);
    if (c.flag("exclude_outside")) weight = select(cell >= 0 && cell < s.from, weight, 0);
    sum = sum + weight * widen(x(replaced(i, s.axis, min(max(cell, 0), s.from - 1))));
    total = total + weight;
  }
  return squeeze < 1 || c.flag("exclude_outside") ? sum / total : sum;
}

/// Sets the new sizes from input 3, or the scales that keep the aspect ratio.
void stretch_to_sizes(const Call& c, std::vector<Stretch>& stretches) {
  const Shape sizes = c.formulas(3);
  expect(sizes.size() == stretches.size(), "it needs one size for each axis");
  const std::string policy = c.text("keep_aspect_ratio_policy", "stretch");
  Reals scales;
  for (std::size_t k = 0; k < sizes.size(); ++k) {
    Stretch& s = stretches[k];
    s.to = sizes[k];
    c.sizes.require(s.to >= 0, "a size is negative");
    s.scale = cast(f32, s.to) / cast(f32, s.from);
    if (c.sizes.proves(s.to == s.from)) s.scale = 1.0F;
    if (policy != "stretch" || (s.to.constant() && s.from.constant())) {
      s.scale = c.host.constant(s.scale);
      scales.push_back(s.scale->real);
    }
  }
  if (policy == "stretch" || scales.empty()) return;
  const Expr scale =
      number(f32, policy == "not_larger" ? std::ranges::min(scales) : std::ranges::max(scales));
  for (Stretch& s : stretches) {
    s.scale = scale;
    s.to = c.host.evaluate(cast(i64, floor(scale * cast(f32, s.from) + 0.5)));
  }
}

void stretch_by_scales(const Call& c, const Reals& scales, std::vector<Stretch>& stretches) {
  expect(scales.size() == stretches.size(), "it needs one scale for each axis");
  for (std::size_t k = 0; k < scales.size(); ++k) {
    Stretch& s = stretches[k];
    expect(scales[k] > 0 && scales[k] < 0x1p31, fmt::format("it cannot scale by {}", scales[k]));
    expect(s.roi_end - s.roi_start == 1, "runtimes disagree on a crop with scales. Give sizes");
    s.scale = number(f32, scales[k]);
    const Expr length = cast(f32, s.from) * s.scale;
    s.to = scales[k] == 1 ? s.from : c.host.evaluate(cast(i64, floor(length)));
    if (scales[k] != std::floor(scales[k]) && transformation(c) == "align_corners") {
      c.sizes.require(c.host.evaluate(cast(i64, ceil(length))) == s.to,
                      "runtimes disagree on align_corners where a scaled size is not whole. Give "
                      "sizes in place of scales");
    }
  }
}

std::vector<Stretch> stretches_of(const Call& c) {
  const Tensor x = c[0];
  Integers all(x.rank());
  std::iota(all.begin(), all.end(), 0);
  std::vector<Stretch> stretches;
  for (const int axis : positions(c.find<Integers>("axes").value_or(all), x.rank())) {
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
  std::erase_if(stretches, [](const Stretch& s) {
    return ir::equal(s.scale, 1.0F) && s.roi_start == 0 && s.roi_end == 1;
  });
  return stretches;
}

Tensor resize(const Call& c) {
  const bool nearest = c.text("mode", "nearest") == "nearest";
  Tensor x = nearest ? c[0] : c.floats(0);
  const std::vector<Stretch> stretches = stretches_of(c);
  for (const Stretch& s : stretches) {
    c.sizes.require(s.from > 0 || s.to == 0, fmt::format("axis {} is empty", s.axis));
    x = c.compute(replaced(x.shape(), s.axis, s.to), [&](const Index& i) {
      return nearest ? x(replaced(i, s.axis, nearest_cell(c, s, i[s.axis])))
                     : interpolate(c, s, x, i);
    });
  }
  const DType type = c[0].type();
  const bool crops = transformation(c) == "tf_crop_and_resize";
  if (!crops && x.type() == type) return x;
  return c.compute(x.shape(), [&](const Index& i) {
    Expr value = cast(type, x(i));
    for (const Stretch& s : crops ? stretches : std::vector<Stretch>()) {
      const Expr place = coordinate(c, s, i[s.axis]);
      value = select(place < 0 || place > cast(f32, s.from - 1),
                     number(type, c.real("extrapolation_value", 0)), value);
    }
    return value;
  });
}

}  // namespace

Converters resize_converters() {
  const std::string attributes =
      "antialias@18 axes@18 cubic_coeff_a exclude_outside extrapolation_value "
      "keep_aspect_ratio_policy@18=stretch|not_larger|not_smaller mode=nearest|linear|cubic "
      "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
      "coordinate_transformation_mode=half_pixel|pytorch_half_pixel|align_corners|asymmetric|"
      "tf_crop_and_resize";
  return {
      {"Resize", {10, 10}, 2, "mode=nearest|linear", resize},
      {"Resize", {11, 12}, 4, attributes + "|tf_half_pixel_for_nn", resize},
      {"Resize", {13, 18}, 4, attributes, resize},
      {"Resize", {19}, 4, attributes + "|half_pixel_symmetric", resize},
      {"Upsample", {9, 9}, 2, "mode=nearest|linear", resize},
  };
}

}  // namespace warpfold::graph::onnx
