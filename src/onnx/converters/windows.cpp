// Convolutions and pools.
#include <fmt/format.h>

#include <algorithm>

#include "onnx/converters.h"
#include "onnx/converters/products.h"
#include "onnx/converters/rows.h"

namespace warpfold::graph::onnx {
namespace {

/// An attribute with `count` numbers of at least `least`, which is also the default.
Integers numbers(const Call& c, const char* name, std::size_t count, std::int64_t least) {
  Integers values = c.find<Integers>(name).value_or(Integers(count, least));
  expect(values.size() == count, fmt::format("its {} must have {} numbers", name, count));
  for (const std::int64_t value : values) {
    expect(modest(value) >= least, fmt::format("its {} must be {} or more", name, least));
  }
  return values;
}

/// A window's size and movement.
struct Sliding : Window {
  /// `weights` is undefined for a pool.
  Sliding(const Call& c, const Tensor& x, const Tensor& weights = {})
      : count(std::max(x.rank() - 2, 0)), auto_pad(c.text("auto_pad", "NOTSET")) {
    expect(count > 0, "its input must have three axes or more");
    if (weights.definition()) {
      expect(weights.rank() == x.rank(),
             "its input and its weights differ in their numbers of axes");
      for (const Expr& extent : part(weights.shape(), 2)) size.push_back(c.sizes.constant(extent));
      expect(c.find<Integers>("kernel_shape").value_or(size) == size,
             "its kernel_shape is not that of its weights");
    } else {
      c.need<Integers>("kernel_shape");
      size = numbers(c, "kernel_shape", count, 1);
    }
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
      c.sizes.require(
          length + (pads_before[axis] + pads_after[axis] + overhang) >= reach(axis),
          fmt::format("its window is larger than its input, {}", c.sizes.text(x.shape())));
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

Tensor with_bias(const Call& c, const Tensor& y, const Tensor& given) {
  if (!given.definition()) return y;
  const Tensor bias = c.conform(given, {y.shape()[1]});
  return c.compute(y.shape(),
                   [&](const Index& i) { return cast(bias.type(), y(i) + widen(bias(i[1]))); });
}

std::int64_t groups_of(const Call& c) {
  const std::int64_t groups = modest(c.whole("group", 1));
  expect(groups > 0, "its number of groups must be positive");
  return groups;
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
  return with_bias(
      c, c.builder.conv_transpose(x, weights, window, groups_of(c), extra, sum_type(x, bias)),
      bias);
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
  const auto p = static_cast<double>(c.whole("p", 2));
  expect(p > 0, "its p must be positive");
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

Converters converters() {
  const std::string common = window_attributes;
  return {
      {"AveragePool", {7}, 1, common + "ceil_mode@10 count_include_pad dilations@19", average_pool},
      {"Conv", {1}, 3, common + "dilations group", conv},
      {"ConvTranspose",
       {1},
       3,
       common + "dilations group output_padding output_shape",
       conv_transpose},
      {"GlobalAveragePool", {1}, 1, "", global_pool},
      {"GlobalLpPool", {2}, 1, "p", global_pool},
      {"GlobalMaxPool", {1}, 1, "", global_pool},
      {"LpPool", {2}, 1, common + "p ceil_mode@18 dilations@18", lp_pool},
      {"MaxPool", {8}, 1, common + "storage_order=0|1 ceil_mode@10 dilations@10", max_pool},
  };
}

const Family family(converters);

}  // namespace

Tensor convolve(const Call& c, const Tensor& x, const Tensor& weights, const Tensor& bias) {
  Sliding window(c, x, weights);
  window.fit(c, x);
  const std::int64_t groups = groups_of(c);
  const Expr channels = c.sizes.simplify(weights.shape()[1] * groups);
  const Tensor image = c.conform(x, replaced(x.shape(), 1, channels));
  return with_bias(c, c.builder.conv(image, weights, window, groups, sum_type(x, bias)), bias);
}

}  // namespace warpfold::graph::onnx
