// Operators that move elements to places that follow from the sizes alone.
#include <algorithm>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

/// No axis is this long. Exporters write larger numbers for "to the end".
constexpr std::int64_t endless = std::int64_t{1} << 56;

/// The axes that `count` entries of a list apply to: those named, or else the first ones.
std::vector<int> axes_for(const std::optional<Integers>& named, std::size_t count, int rank) {
  expect(!named || named->size() == count, "its lists differ in length");
  const std::vector<int> first = first_axes(static_cast<int>(count));
  return positions(named.value_or(Integers(first.begin(), first.end())), rank);
}

Tensor transpose(const Call& c) {
  const std::optional<Integers> named = c.find<Integers>("perm");
  std::vector<int> order = axes_for(named, c[0].rank(), c[0].rank());
  if (!named) std::ranges::reverse(order);
  return c.transpose(c[0], order);
}

Tensor concat(const Call& c) {
  return c.concat(c.all(), position(c.need<std::int64_t>("axis"), c[0].rank()));
}

Values split(const Call& c) {
  const int axis = c.axis(0, c[0].rank());
  const Expr size = c[0].shape()[axis];
  const std::int64_t count = std::ssize(c.node.outputs);
  expect(count > 0 && c.whole("num_outputs", count) == count, "its number of outputs is wrong");
  std::optional<Shape> parts = c.list("split", 13, 1);
  if (!parts) {
    const Expr each = c.opset < 18 ? size / count : ceil_div(size, count);
    parts = Shape(count, each);
    if (c.opset >= 18) parts->back() = size - each * (count - 1);
  }
  expect(std::ssize(*parts) == count, "it must have one output for each part");
  const Tensors results = c.split(c[0], axis, *parts);
  return {results.begin(), results.end()};
}

/// A start or an end of a slice, counted from the front and brought within `low` to `high`.
Expr slice_bound(const Call& c, Expr at, const Expr& size, const Expr& low, const Expr& high) {
  if (at.constant() >= endless) return high;
  if (at.constant().value_or(0) <= -endless) return c.sizes.smaller(low, high);
  const std::optional<bool> negative = c.sizes.decide(at < 0);
  if (negative != false) at = negative ? at + size : select(at < 0, at + size, at);
  return c.sizes.smaller(c.sizes.larger(at, low), high);
}

Tensor slice(const Call& c) {
  const Tensor x = c[0];
  const std::optional<Shape> starts = c.list("starts", 10, 1);
  const std::optional<Shape> ends = c.list("ends", 10, 2);
  expect(starts && ends, "it lacks its starts or its ends");
  const std::vector<int> axes = axes_for(c.fixed_list("axes", 10, 3), starts->size(), x.rank());
  const Integers steps = c.has(4) ? c.integers(4) : Integers(axes.size(), 1);
  expect(ends->size() == axes.size() && steps.size() == axes.size(), "its lists differ in length");

  Shape shape = x.shape();
  Index begins(axes.size());
  Integers strides(axes.size());
  for (std::size_t k = 0; k < axes.size(); ++k) {
    const Expr size = shape[axes[k]];
    const std::int64_t step = strides[k] = std::clamp(steps[k], -endless, endless);
    expect(step != 0, "a step is zero");
    const Expr high = step > 0 ? size : c.sizes.simplify(size - 1);
    begins[k] = slice_bound(c, (*starts)[k], size, 0, high);
    const Expr end = slice_bound(c, (*ends)[k], size, step > 0 ? 0 : -1, high);
    const Expr span = c.sizes.larger(step > 0 ? end - begins[k] : begins[k] - end, 0);
    shape[axes[k]] = c.sizes.simplify(ceil_div(span, std::abs(step)));
  }
  return c.compute(shape, [&](Index i) {
    for (std::size_t k = 0; k < axes.size(); ++k) {
      i[axes[k]] = c.sizes.simplify(begins[k] + i[axes[k]] * strides[k]);
    }
    return x(i);
  });
}

Tensor tile(const Call& c) {
  const Shape old = c[0].shape();
  const Shape repeats = c.formulas(1);
  expect(repeats.size() == old.size(), "it needs one number of repeats for each axis");
  Shape shape;
  for (std::size_t axis = 0; axis < old.size(); ++axis) {
    c.sizes.require(repeats[axis] >= 0, "a number of repeats is negative");
    modest(repeats[axis].constant().value_or(0));
    shape.push_back(old[axis] * repeats[axis]);
  }
  return c.compute(shape, [&](Index i) {
    for (std::size_t axis = 0; axis < old.size(); ++axis) {
      if (repeats[axis].constant() != 1) i[axis] = i[axis] % old[axis];
    }
    return c[0](i);
  });
}

/// The element of an axis of `size` that stands in for position `at`, which may lie outside it.
Expr stand_in(const std::string& mode, const Expr& at, const Expr& size) {
  if (mode == "edge") return clamp(at, 0, size - 1);
  if (mode == "wrap") return at % size;
  const Expr period = 2 * (size - 1);
  return min(at % period, period - at % period);
}

Tensor pad(const Call& c) {
  Tensor x = c[0];
  const std::string mode = c.text("mode", "constant");
  expect(mode != "wrap" || c.opset >= 19, "the mode \"wrap\" needs opset 19");
  const std::optional<Shape> pads = c.list("pads", 11, 1);
  const std::optional<Integers> named = c.has(3) ? std::optional(c.integers(3)) : std::nullopt;
  const std::vector<int> axes = axes_for(named, named ? named->size() : x.rank(), x.rank());
  expect(pads && pads->size() == 2 * axes.size(), "it needs two pads for each axis");
  if (c.has(2)) c.like(2, x);
  const Expr filler = c.has(2) ? c.scalar(2) : number(x.type(), c.real("value", 0));

  Shape shape = x.shape();
  std::map<int, Expr> shifts;
  for (std::size_t k = 0; k < axes.size(); ++k) {
    const Expr& before = (*pads)[k];
    const Expr& after = (*pads)[axes.size() + k];
    if (modest(before.constant().value_or(1)) == 0 && after.constant() == 0) continue;
    modest(after.constant().value_or(0));
    const int axis = axes[k];
    const Expr old = shape[axis];
    shape[axis] = old + before + after;
    c.sizes.require(shape[axis] >= 0, "it crops more than all of axis {}", axis);
    shifts[axis] = before;
    if (mode == "constant") continue;
    // What is cropped is not mirrored or repeated.
    const Expr cropped = c.sizes.larger(-before, 0);
    const Expr left = c.sizes.simplify(old - cropped - c.sizes.larger(-after, 0));
    c.sizes.require(left > 0, "axis {} has nothing to pad it with", axis);
    x = c.narrow(x, axis, cropped, left);
    shifts[axis] = c.sizes.simplify(before + cropped);
  }
  if (shifts.empty()) return x;
  return c.compute(shape, [&](Index i) {
    Expr inside = true;
    for (const auto& [axis, shift] : shifts) {
      const Expr at = i[axis] - shift;
      inside = inside && at >= 0 && at < x.shape()[axis];
      i[axis] = mode == "constant" ? at : stand_in(mode, at, x.shape()[axis]);
    }
    return mode == "constant" ? select(inside, x(i), filler) : x(i);
  });
}

Tensor center_crop_pad(const Call& c) {
  const Tensor x = c[0];
  const std::vector<int> axes = c.axes(x.rank());
  const Shape wanted = c.formulas(1);
  expect(wanted.size() == axes.size(), "it needs one size for each axis");
  Shape shape = x.shape();
  for (std::size_t k = 0; k < axes.size(); ++k) {
    c.sizes.require(wanted[k] >= 0, "a size is negative");
    shape[axes[k]] = wanted[k];
  }
  return c.compute(shape, [&](Index i) {
    Expr inside = true;
    for (const int axis : axes) {
      const Expr& size = x.shape()[axis];
      i[axis] = i[axis] + max(size - shape[axis], 0) / 2 - max(shape[axis] - size, 0) / 2;
      inside = inside && i[axis] >= 0 && i[axis] < size;
    }
    return select(inside, x(i), number(x.type(), 0));
  });
}

Tensor trilu(const Call& c) {
  const Tensor x = c[0];
  expect(x.rank() >= 2, "its input must have two axes or more");
  if (c.has(1)) c.indices(1);
  return c.compute(x.shape(), [&](const Index& i) {
    const Expr diagonal = i[x.rank() - 1] - i[x.rank() - 2];
    const Expr k = c.has(1) ? c.scalar(1) : 0;
    return select(c.flag("upper", true) ? diagonal >= k : diagonal <= k, x(i), number(x.type(), 0));
  });
}

std::int64_t block_size(const Call& c) {
  expect(c[0].rank() == 4, "its input must have four axes");
  return c.positive("blocksize");
}

Tensor depth_to_space(const Call& c) {
  const std::int64_t b = block_size(c);
  const Shape old = c[0].shape();
  c.sizes.require(old[1] % (b * b) == 0, "its channels do not divide into blocks");
  const Expr channels = c.sizes.simplify(old[1] / (b * b));
  return c.compute({old[0], channels, old[2] * b, old[3] * b}, [&](const Index& i) {
    const Expr cell = i[2] % b * b + i[3] % b;
    const bool cell_first = c.text("mode", "DCR") == "DCR";
    return c[0](i[0], cell_first ? cell * channels + i[1] : i[1] * (b * b) + cell, i[2] / b,
                i[3] / b);
  });
}

Tensor space_to_depth(const Call& c) {
  const std::int64_t b = block_size(c);
  const Shape old = c[0].shape();
  c.sizes.require(old[2] % b == 0 && old[3] % b == 0, "its image does not divide into blocks");
  return c.compute({old[0], old[1] * (b * b), old[2] / b, old[3] / b}, [&](const Index& i) {
    const bool cell_first = c.text("mode", "DCR") == "DCR";
    const Expr cell = cell_first ? i[1] / old[1] : i[1] % (b * b);
    return c[0](i[0], cell_first ? i[1] % old[1] : i[1] / (b * b), i[2] * b + cell / b,
                i[3] * b + cell % b);
  });
}

const Family family({
    {"CenterCropPad", {18}, 2, "axes", center_crop_pad},
    {"Concat", {4}, many, "axis", concat},
    {"DepthToSpace", {1}, 1, "blocksize mode@11=DCR|CRD", depth_to_space},
    {"Pad", {2, 10}, 1, "mode=constant|reflect|edge pads value", pad},
    {"Pad", {11, 17}, 3, "mode=constant|reflect|edge", pad},
    {"Pad", {18}, 4, "mode=constant|reflect|edge|wrap", pad},
    {"Slice", {1, 9}, 1, "axes ends starts", slice},
    {"Slice", {10}, 5, "", slice},
    {"SpaceToDepth", {1}, 1, "blocksize mode@28=DCR|CRD", space_to_depth},
    {"Split", {2, 12}, 1, "axis split", split},
    {"Split", {13}, 2, "axis num_outputs@18", split},
    {"Tile", {6}, 2, "", tile},
    {"Transpose", {1}, 1, "perm", transpose},
    {"Trilu", {14}, 2, "upper", trilu},
});

}  // namespace
}  // namespace warpfold::graph::onnx
