// Convolutions and pools.
#include <algorithm>

#include "onnx/converters.h"
#include "onnx/converters/layers/layers.h"
#include "onnx/converters/signals/sampling.h"

namespace warpfold::graph::onnx {
namespace {

/// An attribute with `count` numbers of at least `least`, which is also the default.
Integers numbers(const Call& c, const char* name, std::size_t count, std::int64_t least) {
  Integers values = c.find<Integers>(name).value_or(Integers(count, least));
  expect(values.size() == count, "its {} must have {} numbers", name, count);
  for (const std::int64_t value : values) {
    expect(modest(value) >= least, "its {} must be {} or more", name, least);
  }
  return values;
}

/// The size of a window. `weights` is undefined for a pool.
Integers window_size(const Call& c, const Tensor& x, const Tensor& weights) {
  expect(x.rank() > 2, "its input must have three axes or more");
  if (!weights.definition()) {
    c.need<Integers>("kernel_shape");
    return numbers(c, "kernel_shape", x.rank() - 2, 1);
  }
  expect(weights.rank() == x.rank(), "its input and its weights differ in their numbers of axes");
  Integers size;
  for (const Expr& extent : part(weights.shape(), 2)) size.push_back(c.sizes.constant(extent));
  expect(c.find<Integers>("kernel_shape").value_or(size) == size,
         "its kernel_shape is not that of its weights");
  return size;
}

/// A window's size and movement.
struct Sliding : Window {
  Sliding(const Call& c, const Tensor& x, const Tensor& weights = {})
      : Sliding(c, window_size(c, x, weights)) {}

  Sliding(const Call& c, const Integers& sizes)
      : count(sizes.size()), auto_pad(c.text("auto_pad", "NOTSET")), size(sizes) {
    strides = numbers(c, "strides", count, 1);
    dilations = numbers(c, "dilations", count, 1);
    const Integers pads = numbers(c, "pads", 2 * count, 0);
    expect(auto_pad == "NOTSET" || pads == Integers(2 * count), "it has both pads and auto_pad");
    pads_before.assign(pads.begin(), pads.begin() + std::ssize(size));
    pads_after.assign(pads.begin() + std::ssize(size), pads.end());
  }

  std::int64_t reach(std::size_t axis) const { return (size[axis] - 1) * dilations[axis] + 1; }
  bool pads_to_same() const { return auto_pad.starts_with("SAME"); }

  void share_padding(std::size_t axis, std::int64_t total) {
    pads_before[axis] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    pads_after[axis] = total - pads_before[axis];
  }

  /// Works out automatic padding, and requires room for a window.
  void fit(const Call& c, const Tensor& x) {
    for (std::size_t axis = 0; axis < count; ++axis) {
      const Expr& length = x.shape()[axis + 2];
      if (pads_to_same()) {
        const std::int64_t last = c.sizes.constant((length - 1) % strides[axis]) + 1;
        share_padding(axis, std::max<std::int64_t>(reach(axis) - last, 0));
      }
      const std::int64_t overhang = c.flag("ceil_mode") ? strides[axis] - 1 : 0;
      c.sizes.require(length + (pads_before[axis] + pads_after[axis] + overhang) >= reach(axis),
                      "its window is larger than its input, {}", c.sizes.text(x.shape()));
    }
  }

  std::size_t count;
  std::string auto_pad;
  Integers size;
};

/// The type in which a convolution of `x` leaves its sums, so that a bias is added before they are
/// rounded.
DType sum_type(const Tensor& x, const Tensor& bias) {
  return bias.definition() ? wide_type(x.type()) : x.type();
}

Tensor conv(const Call& c) {
  const Tensor x = c.floats(0);
  return convolve(c, x, c.like(1, x), c.has(2) ? c.like(2, x) : Tensor());
}

Tensor conv_transpose(const Call& c) {
  const Tensor weights = c.like(1, c.floats(0));
  Sliding window(c, c[0], weights);
  const Tensor x = c.conform(c[0], replaced(c[0].shape(), 1, weights.shape()[0]));
  Integers extra = numbers(c, "output_padding", window.count, 0);
  std::optional<Integers> wanted = c.find<Integers>("output_shape");
  if (wanted && std::ssize(*wanted) == x.rank())
    wanted->erase(wanted->begin(), wanted->begin() + 2);
  expect(!wanted || wanted->size() == window.count, "its output_shape has the wrong length");
  for (std::size_t axis = 0; axis < window.count && (wanted || window.pads_to_same()); ++axis) {
    const Expr& length = x.shape()[axis + 2];
    const std::int64_t stride = window.strides[axis];
    const Expr whole = (length - 1) * stride + (extra[axis] + window.reach(axis));
    const std::int64_t excess =
        c.sizes.constant(whole - (wanted ? modest((*wanted)[axis]) : length * stride));
    // Before opset 11 the specification's text and its formula put the odd cell at opposite ends.
    expect(c.opset >= 11 || excess <= 0 || excess % 2 == 0,
           "odd automatic padding is ambiguous before opset 11. Give its pads");
    window.share_padding(axis, std::max<std::int64_t>(excess, 0));
    extra[axis] -= std::min<std::int64_t>(excess, 0);
  }
  const Tensor bias = c.has(2) ? c.like(2, x) : Tensor();
  const std::int64_t groups = c.positive("group", 1);
  return c.add_bias(c.builder.conv_transpose(x, weights, window, groups, extra, sum_type(x, bias)),
                    bias, 1);
}

/// A pool whose `reduce` is given, for each cell of a window, its index and whether it is inside
/// the input.
Tensor pool(const Call& c, const Sliding& window, const Shape& shape,
            const std::function<Expr(const Index&, const Expr&, const ReduceAxes&)>& reduce) {
  return c.compute(shape, [&](Index i) {
    const std::vector<Var> cell = reduce_axes({window.size.begin(), window.size.end()});
    Expr inside = true;
    for (std::size_t axis = 0; axis < window.count; ++axis) {
      Expr& at = i[axis + 2];
      at = at * window.strides[axis] + cell[axis] * window.dilations[axis] -
           window.pads_before[axis];
      inside = inside && at >= 0 && at < c[0].shape()[axis + 2];
    }
    return reduce(i, inside, cell);
  });
}

Sliding pool_window(const Call& c) {
  Sliding window(c, c[0]);
  window.fit(c, c[0]);
  return window;
}

Values max_pool(const Call& c) {
  const Tensor x = c[0];
  const Sliding window = pool_window(c);
  const Tensor y = c.builder.max_pool(x, window.size, window, {.ceil_mode = c.flag("ceil_mode")});
  if (!c.wants(1)) return {y};
  // The first cell of the window that holds the maximum, as a position in the whole input.
  const Tensor first =
      pool(c, window, y.shape(), [&](const Index& i, const Expr& inside, const ReduceAxes& k) {
        const Tuple candidate{select(inside, x(i), lowest(x.type())),
                              select(inside, cast(i64, flatten(i, x.shape())), highest(i64))};
        return reduce(Reducer::argmax(x.type()), candidate, k)[1];
      });
  if (!c.flag("storage_order")) return {y, first};
  return {y, c.map(first, [&](const Expr& position) {
            Shape shape = x.shape();
            Index index = unflatten(cast(index_type, position), shape);
            std::reverse(shape.begin() + 2, shape.end());
            std::reverse(index.begin() + 2, index.end());
            return flatten(index, shape);
          })};
}

Tensor average_pool(const Call& c) {
  const Sliding window = pool_window(c);
  return c.builder.avg_pool(
      c.floats(0), window.size, window,
      {.ceil_mode = c.flag("ceil_mode"), .count_padding = c.flag("count_include_pad")});
}

Expr lp_norm(const Call& c, const Expr& x, const ReduceAxes& k) {
  const auto p = static_cast<double>(c.positive("p", 2));
  const Expr size = abs(widen(x));
  return cast(x.type(),
              p == 2 ? sqrt(reduce_sum(size * size, k)) : pow(reduce_sum(pow(size, p), k), 1 / p));
}

Tensor lp_pool(const Call& c) {
  const Tensor x = c.floats(0);
  const Sliding window = pool_window(c);
  return pool(c, window, ops::pool_shape(x.shape(), {window.size, window, c.flag("ceil_mode")}),
              [&](const Index& i, const Expr& inside, const ReduceAxes& k) {
                return lp_norm(c, select(inside, x(i), 0), k);
              });
}

Tensor global_pool(const Call& c) {
  const Tensor x = c.floats(0, 2);
  const Rows image = Rows::from_axis(x.shape(), 2, /*keeps_axes=*/true);
  return reduce_rows(c, image, [&](const Index& i) {
    if (c.node.op == "GlobalMaxPool") return reduce_max(x(i), image.along());
    if (c.node.op == "GlobalLpPool") return lp_norm(c, x(i), image.along());
    return cast(x.type(), image.average(image.sum(widen(x(i)))));
  });
}

Tensor max_unpool(const Call& c) {
  const Tensor x = c[0];
  const Tensor at = c.conform(c.indices(1), x.shape());
  const Sliding window(c, x);
  Shape shape = c.has(2) ? c.formulas(2) : x.shape();
  expect(shape.size() == x.shape().size(), "its output_shape needs a size for each axis");
  for (std::size_t axis = 0; axis < window.count && !c.has(2); ++axis) {
    shape[axis + 2] = (shape[axis + 2] - 1) * window.strides[axis] +
                      (window.size[axis] - window.pads_before[axis] - window.pads_after[axis]);
  }
  for (const Expr& size : shape) c.sizes.require(size >= 0, "its result has a negative size");
  const Tensor flat = c.compute({element_count(shape)}, [&](const Index& i) {
    const std::vector<Var> axes = reduce_axes(x.shape());
    const Index from(axes.begin(), axes.end());
    return scatter(Reducer::last(x.type()), {x(from), true}, axes, {{i[0], at(from)}},
                   {.initial = {number(x.type(), 0), true}})[0];
  });
  return c.reshape(flat, shape);
}

/// How many places a window has along each axis of an image.
Shape places_of(const Call& c, const Sliding& window, const Shape& image) {
  Shape places;
  for (std::size_t axis = 0; axis < window.count; ++axis) {
    const Expr room =
        image[axis] + (window.pads_before[axis] + window.pads_after[axis] - window.reach(axis));
    c.sizes.require(room >= 0, "its window is larger than its image, " + c.sizes.text(image));
    places.push_back(c.sizes.simplify(room / window.strides[axis] + 1));
  }
  return places;
}

Tensor columns_to_image(const Call& c) {
  const Shape image = c.formulas(1);
  const Sliding window(c, c.integers(2));
  expect(c[0].rank() == 3 && image.size() == window.count,
         "its input must have three axes, and its image and block one length");
  for (const Expr& size : image) c.sizes.require(size >= 0, "its image has a negative size");
  for (const std::int64_t size : window.size) expect(modest(size) > 0, "its block is empty");
  checked_bytes(window.size, u8);
  const Shape block(window.size.begin(), window.size.end());
  const Shape places = places_of(c, window, image);
  const Expr cells = element_count(block);
  const Shape planes{c[0].shape()[0], c.sizes.simplify(c[0].shape()[1] / cells)};
  const Tensor x = c.conform(c[0], {planes[0], planes[1] * cells, element_count(places)});
  return c.compute(joined(planes, image), [&](const Index& i) {
    const std::vector<Var> cell = reduce_axes(block);
    Index place;
    Expr inside = true;
    for (std::size_t axis = 0; axis < window.count; ++axis) {
      const Expr start =
          i[axis + 2] + window.pads_before[axis] - cell[axis] * window.dilations[axis];
      place.push_back(start / window.strides[axis]);
      inside =
          inside && start >= 0 && start % window.strides[axis] == 0 && place.back() < places[axis];
    }
    const Expr row = i[1] * cells + flatten({cell.begin(), cell.end()}, block);
    return cast(x.type(),
                reduce_sum(select(inside, x(i[0], row, flatten(place, places)), 0), cell));
  });
}

/// Samples each window's cells into a column, and multiplies the columns by the weights.
Tensor deformable_conv(const Call& c) {
  const Tensor weights = c.like(1, c.floats(0));
  const Sliding window(c, c[0], weights);
  const std::int64_t groups = c.positive("group", 1);
  const std::int64_t shifts = c.positive("offset_group", 1);
  const Expr& filters = weights.shape()[0];
  const Expr& each = weights.shape()[1];
  const Tensor x = c.conform(c[0], replaced(c[0].shape(), 1, each * groups));
  c.sizes.require(x.shape()[1] % shifts == 0 && filters % groups == 0,
                  "its groups must divide its channels and its filters");
  const Shape block = part(weights.shape(), 2);
  const Shape places = places_of(c, window, part(x.shape(), 2));
  const Expr& batch = x.shape()[0];
  const Expr cells = element_count(block);
  const Tensor offsets = c.like(2, x, joined({batch, shifts * cells * window.count}, places));
  const Tensor mask = c.optional(4, x, joined({batch, shifts * cells}, places));
  const Tensor columns =
      c.compute(joined({batch, x.shape()[1], cells}, places), [&](const Index& i) {
        const Expr row = i[1] / (x.shape()[1] / shifts) * cells + i[2];
        const Index place = part(i, 3);
        const Index cell = unflatten(i[2], block);
        Tuple at;
        for (std::size_t axis = 0; axis < window.count; ++axis) {
          const Expr shift = widen(offsets(joined({i[0], row * window.count + axis}, place)));
          at.push_back(shift + cast(shift.type(), place[axis] * window.strides[axis] +
                                                      cell[axis] * window.dilations[axis] -
                                                      window.pads_before[axis]));
        }
        const Expr value = sample(x, part(i, 0, 2), at, {});
        return c.has(4) ? value * widen(mask(joined({i[0], row}, place))) : value;
      });
  const Tensor y =
      matmul(c, c.reshape(c.as(columns.type(), weights), {groups, filters / groups, each * cells}),
             c.reshape(columns, {batch, groups, each * cells, element_count(places)}));
  const Tensor image = c.reshape(y, joined({batch, filters}, places));
  return c.as(x.type(), c.add_bias(image, c.optional(3, x, {filters}), 1));
}

const std::string& common = window_attributes;

const Family family({
    {"AveragePool", {7}, 1, common + "ceil_mode@10 count_include_pad dilations@19", average_pool},
    {"Col2Im", {18}, 3, "dilations pads strides", columns_to_image},
    {"Conv", {1}, 3, common + "dilations group", conv},
    {"ConvTranspose",
     {1},
     3,
     common + "dilations group output_padding output_shape",
     conv_transpose},
    {"DeformConv",
     {19},
     5,
     "dilations group kernel_shape offset_group pads strides",
     deformable_conv},
    {"GlobalAveragePool", {1}, 1, "", global_pool},
    {"GlobalLpPool", {2}, 1, "p", global_pool},
    {"GlobalMaxPool", {1}, 1, "", global_pool},
    {"LpPool", {2}, 1, common + "p ceil_mode@18 dilations@18", lp_pool},
    {"MaxPool", {8}, 1, common + "storage_order=0|1 ceil_mode@10 dilations@10", max_pool},
    {"MaxUnpool", {9}, 3, "kernel_shape pads strides", max_unpool},
});

}  // namespace

Tensor convolve(const Call& c, const Tensor& x, const Tensor& weights, const Tensor& bias) {
  Sliding window(c, x, weights);
  window.fit(c, x);
  const std::int64_t groups = c.positive("group", 1);
  const Expr channels = c.sizes.simplify(weights.shape()[1] * groups);
  const Tensor image = c.conform(x, replaced(x.shape(), 1, channels));
  return c.add_bias(c.builder.conv(image, weights, window, groups, sum_type(x, bias)), bias, 1);
}

}  // namespace warpfold::graph::onnx
