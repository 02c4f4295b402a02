// Operators that read an image between its cells: GridSample, AffineGrid and RoiAlign.
#include "onnx/converters/signals/sampling.h"

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

using Mode = Sampling::Mode;
using Outside = Sampling::Outside;

constexpr std::size_t most_taps = 256;

/// A cell along one axis, and its share of a sample.
struct Tap {
  Expr index;
  Expr weight;
  Expr inside = true;
};
using Taps = std::vector<Tap>;

/// Keys's cubic with a = -0.75, at distances of up to 1 and from 1 to 2.
Expr cubic_near(const Expr& d) { return (1.25 * d - 2.25) * d * d + 1; }
Expr cubic_far(const Expr& d) { return ((-0.75 * d + 3.75) * d - 6) * d + 3; }

Taps taps_at(const Expr& given, const Expr& size, Sampling how) {
  const DType real = given.type();
  const bool at_edge = how.outside == Outside::mirror_at_edge;
  const bool mirrors = at_edge || how.outside == Outside::mirror_at_centre;
  const Expr period = at_edge ? 2 * size : max(2 * size - 2, 1);
  // A place far outside is brought to one that gives the same value, and whose index is small.
  const Expr turn = cast(real, period);
  const Expr at =
      mirrors ? given - floor(given / turn) * turn : clamp(given, -3, cast(real, size + 2));
  const Expr whole = how.mode == Mode::nearest ? round(at) : floor(at);
  const Expr t = at - whole;
  const Expr first = cast(index_type, cast(i32, whole));
  Taps taps{{first, number(real, 1)}};
  if (how.mode == Mode::linear) taps = {{first, 1 - t}, {first + 1, t}};
  if (how.mode == Mode::cubic) {
    taps = {{first - 1, cubic_far(t + 1)},
            {first, cubic_near(t)},
            {first + 1, cubic_near(1 - t)},
            {first + 2, cubic_far(2 - t)}};
  }
  for (Tap& tap : taps) {
    if (how.outside == Outside::zeros) tap.inside = tap.index >= 0 && tap.index < size;
    const Expr place = tap.index % period;
    if (mirrors) tap.index = min(place, period - (at_edge ? 1 : 0) - place);
    tap.index = clamp(tap.index, 0, size - 1);
  }
  return taps;
}

/// Weighs the cells of each axis after `index`, and combines them.
Expr weighed(const Tensor& x, const Index& index, std::span<const Taps> axes,
             Expr (*combine)(const Expr&, const Expr&)) {
  Expr total;
  for (const Tap& tap : axes[0]) {
    const Index at = joined(index, {tap.index});
    const Expr value = axes.size() == 1 ? cast(tap.weight.type(), x(at))
                                        : weighed(x, at, axes.subspan(1), combine);
    const Expr term = select(tap.inside, value, 0) * tap.weight;
    total = total.defined() ? combine(total, term) : term;
  }
  return total;
}

std::vector<Taps> taps_of(const Tensor& x, const Tuple& at, Sampling how) {
  std::vector<Taps> axes;
  std::size_t count = 1;
  for (const Expr& place : at) {
    axes.push_back(taps_at(place, x.shape()[x.rank() - at.size() + axes.size()], how));
    count *= axes.back().size();
    expect(count <= most_taps, "a sample of over {} cells is not supported", most_taps);
  }
  return axes;
}

Tensor grid_sample(const Call& c) {
  const Tensor x = c[0];
  expect(x.rank() > 2 && c.floats(1).rank() == x.rank(),
         "its input and its grid must have the same number of axes, and three or more");
  const int count = x.rank() - 2;
  const Shape places = part(c[1].shape(), 1, count + 1);
  const Tensor grid = c.conform(c[1], joined(joined({x.shape()[0]}, places), {count}));
  const bool corners = c.flag("align_corners");
  const std::string mode = c.text("mode", "linear");
  const std::string padding = c.text("padding_mode", "zeros");
  const Sampling how{mode == "nearest"         ? Mode::nearest
                     : mode.ends_with("cubic") ? Mode::cubic
                                               : Mode::linear,
                     padding == "zeros"    ? Outside::zeros
                     : padding == "border" ? Outside::border
                     : corners             ? Outside::mirror_at_centre
                                           : Outside::mirror_at_edge};
  const DType real = grid.type() == f64 ? f64 : real_type(x.type());
  return c.compute(joined(part(x.shape(), 0, 2), places), [&](const Index& i) {
    Tuple at;
    for (int axis = 0; axis < count; ++axis) {
      const Expr size = cast(real, x.shape()[axis + 2]);
      const Expr from_start = cast(real, grid(joined(without(i, 1), {count - 1 - axis}))) + 1;
      at.push_back(corners ? from_start / 2 * (size - 1) : (from_start * size - 1) / 2);
    }
    return cast(x.type(), sample(x, part(i, 0, 2), at, how));
  });
}

Tensor affine_grid(const Call& c) {
  const Shape size = c.formulas(1);
  expect(size.size() == 4 || size.size() == 5, "its size must have four or five numbers");
  for (const Expr& each : size) c.sizes.require(each >= 0, "a size is negative");
  const int count = static_cast<int>(size.size()) - 2;
  const Tensor theta = c.conform(c.floats(0), {size[0], count, count + 1});
  const DType real = wide_type(theta.type());
  return c.compute(joined(without(size, 1), {count}), [&](const Index& i) {
    Expr total = widen(theta(i[0], i.back(), count));
    for (int axis = 0; axis < count; ++axis) {
      const Expr& length = size[axis + 2];
      const Expr span = c.flag("align_corners") ? max(length - 1, 1) : length;
      const Expr place = cast(real, 2 * i[axis + 1] + 1 - length) / cast(real, span);
      total = total + widen(theta(i[0], i.back(), count - 1 - axis)) * place;
    }
    return cast(theta.type(), total);
  });
}

/// The samples of each bin of each region along one axis, as tensors of [regions, bins].
struct Samples {
  Samples(const Call& c, const Tensor& regions, int corner, std::int64_t bins, const Expr& size) {
    const bool centred =
        c.opset >= 16 && c.text("coordinate_transformation_mode", "half_pixel") == "half_pixel";
    const std::int64_t ratio = modest(c.whole("sampling_ratio", 0));
    const Tensors all = compute("samples", {regions.shape()[0], bins}, [&](const Index& i) {
      const auto edge = [&](int at) {
        return widen(regions(i[0], at)) * c.real("spatial_scale", 1) - (centred ? 0.5 : 0.0);
      };
      const DType real = edge(0).type();
      const Expr width = edge(corner + 2) - edge(corner);
      const Expr bin = (centred ? width : max(width, 1)) / bins;
      const Expr many = ratio > 0 ? number(real, static_cast<double>(ratio)) : max(ceil(bin), 0);
      const Expr origin = edge(corner) + cast(real, i[1]) * bin;
      if (ratio > 0) return Tuple{origin, bin, many, number(real, 0), cast(i32, many)};
      // Only the samples near the image are taken, so that a vast region costs no more than it.
      // They are at least half a cell apart.
      const Expr skipped = max(min(floor((-1 - origin) / bin * many) - 2, many - 1), 0);
      const Expr taken = clamp(many - skipped, min(many, 1), cast(real, 2 * size + 8));
      return Tuple{origin, bin, many, skipped, cast(i32, taken)};
    });
    start = all[0], length = all[1], count = all[2], first = all[3], near = all[4];
  }

  Expr place(const Index& bin, const Expr& k) const {
    return start(bin) + (first(bin) + cast(start.type(), k) + 0.5) * length(bin) / count(bin);
  }

  Tensor start, length, count, first, near;
};

Tensor roi_align(const Call& c) {
  const Tensor x = c.floats_of_rank(0, 4);
  const Tensor images = c.indices(2);
  expect(images.rank() == 1, "its batch_indices must have one axis");
  const Tensor regions = c.like(1, x, {images.shape()[0], 4});
  const std::int64_t height = c.positive("output_height", 1);
  const std::int64_t width = c.positive("output_width", 1);
  const Samples rows(c, regions, 1, height, x.shape()[2]);
  const Samples columns(c, regions, 0, width, x.shape()[3]);
  return c.compute({images.shape()[0], x.shape()[1], height, width}, [&](const Index& i) {
    const Index row{i[0], i[2]};
    const Index column{i[0], i[3]};
    const ReduceAxes k{reduce_axis("y", cast(index_type, rows.near(row))),
                       reduce_axis("x", cast(index_type, columns.near(column)))};
    Tuple at{rows.place(row, k[0]), columns.place(column, k[1])};
    Expr inside = true;
    for (int axis = 0; axis < 2; ++axis) {
      const Expr size = cast(at[axis].type(), x.shape()[axis + 2]);
      inside = inside && at[axis] >= -1 && at[axis] <= size;
      at[axis] = clamp(at[axis], 0, size - 1);
    }
    const std::vector<Taps> taps = taps_of(x, at, {.outside = Outside::border});
    const Index plane{images(i[0]), i[1]};
    const Expr count = rows.count(row) * columns.count(column);
    if (c.text("mode", "avg") == "avg") {
      const Expr value = select(inside, weighed(x, plane, taps, operator+), 0);
      return cast(x.type(), reduce_sum(value, k) / max(count, 1));
    }
    // ONNX takes the largest of the weighed cells, and not of the samples.
    const Expr value = select(inside, weighed(x, plane, taps, max), 0);
    return cast(x.type(), select(count > 0, reduce_max(value, k), 0));
  });
}

const std::string edges = "align_corners padding_mode=zeros|border|reflection ";

const Family family({
    {"AffineGrid", {20}, 2, "align_corners", affine_grid},
    {"GridSample", {16, 19}, 2, edges + "mode=bilinear|nearest|bicubic", grid_sample},
    {"GridSample", {20}, 2, edges + "mode=linear|nearest|cubic", grid_sample},
    {"RoiAlign",
     {10},
     3,
     "coordinate_transformation_mode@16=half_pixel|output_half_pixel mode=avg|max output_height "
     "output_width sampling_ratio spatial_scale",
     roi_align},
});

}  // namespace

Expr sample(const Tensor& x, const Index& plane, const Tuple& at, Sampling how) {
  return weighed(x, plane, taps_of(x, at, how), operator+);
}

}  // namespace warpfold::graph::onnx
