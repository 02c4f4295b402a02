// Operators that ONNX defines as small functions of others. A file does not hold those definitions.
#include <fmt/format.h>

#include <bit>
#include <limits>
#include <numeric>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

Tensor gated(const Call& c, const std::string& activation) {
  const Tensor a = c.floats(0);
  const Tensor b = c.conform(c.like(1, a), a.shape());
  const Tensor gate = c.apply(activation, {c.as(wide_type(a.type()), a)}, c.node.attributes);
  return c.compute(a.shape(),
                   [&](const Index& i) { return cast(a.type(), gate(i) * widen(b(i))); });
}

Tensor grouped_matmul(const Call& c) {
  const Tensor x = c[0];
  expect(x.rank() == 2 && c[1].rank() == 3 && c.indices(2).rank() == 2,
         "its input and its indices must have two axes, and its weights three");
  const bool transposed = c.flag("transB");
  const Tensor weights =
      c.conform(c.like(1, x), replaced(c[1].shape(), transposed ? 2 : 1, x.shape()[1]));
  const Expr& width = weights.shape()[transposed ? 1 : 2];
  const Tensor groups = c.conform(c[2], {x.shape()[0], c[2].shape()[1]});
  const Tensor bias = c.has(3) ? c.conform(c.like(3, x), {weights.shape()[0], width}) : Tensor();
  return c.compute(joined(groups.shape(), {width}), [&](const Index& i) {
    const Var k = reduce_axis("k", x.shape()[1]);
    const Expr group = groups(i[0], i[1]);
    const Expr weight = transposed ? weights(group, i[2], k) : weights(group, k, i[2]);
    const Expr sum = reduce_sum(widen(x(i[0], k)) * widen(weight), k);
    return cast(x.type(), c.has(3) ? sum + widen(bias(group, i[2])) : sum);
  });
}

Tensor log_cumulative_sum_exp(const Call& c) {
  const Tensor x = c.floats(0, 1);
  const int axis = c.axis(0, x.rank());
  const Reducer log_sum(
      {lowest(wide_type(x.type()))},
      [](const Tuple& a, const Tuple& b) {
        // Two equal infinities differ by NaN.
        const Expr gap = select(a[0] == b[0], 0, -abs(a[0] - b[0]));
        return Tuple{max(a[0], b[0]) + log1p(exp(gap))};
      },
      Symmetry::bitwise);
  return c.compute(x.shape(), [&](const Index& i) {
    return cast(x.type(), scan(log_sum, {widen(x(i))}, Var(i[axis]))[0]);
  });
}

Tensor center_crop_pad(const Call& c) {
  const Tensor x = c[0];
  Integers all(x.rank());
  std::iota(all.begin(), all.end(), 0);
  const std::vector<int> axes = positions(c.find<Integers>("axes").value_or(all), x.rank());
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

/// How Pack and Unpack join codes: as the digits of numbers, whose bits then follow each other.
struct Digits {
  explicit Digits(const Call& c) {
    const std::optional<std::int64_t> width = c.find<std::int64_t>("bits");
    expect(!width || c.attributes({"radix", "group_size"}).empty(), "it has both bits and a radix");
    radix = width ? std::int64_t{1} << *width : c.need<std::int64_t>("radix");
    count = width ? 1 : c.need<std::int64_t>("group_size");
    expect(radix >= 2 && radix <= 256 && count > 0,
           "its radix must be from 2 to 256, and its group_size positive");
    std::int64_t limit = 1;
    for (std::int64_t k = 0; k < count; ++k) {
      expect(!__builtin_mul_overflow(limit, radix, &limit), "its groups do not fit in 63 bits");
    }
    bits = std::bit_width(static_cast<std::uint64_t>(limit - 1));
  }

  /// What digit `k` counts.
  Expr weight(const Expr& k) const { return pow(cast(i64, radix), cast(i64, k)); }

  std::int64_t radix;
  std::int64_t count;
  int bits;
};

/// Reads numbers of `from` bits along an axis as one stream, and cuts that into `count` numbers of
/// `to` bits, as u64.
Tensor recut(const Call& c, const Tensor& x, int axis, int from, int to, const Expr& count) {
  return c.compute(replaced(x.shape(), axis, count), [&](const Index& i) {
    const Var k = reduce_axis("k", (to + from - 2) / from + 1);
    const Expr source = i[axis] * to / from + k;
    const Expr shift = source * from - i[axis] * to;
    const Expr value = cast(u64, x(replaced(i, axis, source)));
    const Expr moved = select(shift >= 0, value << cast(u64, shift), value >> cast(u64, -shift));
    return reduce_sum(select(source < x.shape()[axis] && shift < to, moved, 0), k) &
           cast(u64, std::numeric_limits<std::uint64_t>::max() >> (64 - to));
  });
}

Tensor pack(const Call& c) {
  const Tensor x = c[0];
  expect(x.type() == u8, "its input must hold u8");
  const Digits digits(c);
  const int axis = c.axis(-1, x.rank());
  const Expr& length = x.shape()[axis];
  const DType word = element_type(c.whole("output_type", 2));
  const Expr groups = ceil_div(length, digits.count);
  const Tensor numbers = c.compute(replaced(x.shape(), axis, groups), [&](const Index& i) {
    const Var k = reduce_axis("k", digits.count);
    const Expr at = i[axis] * digits.count + k;
    return reduce_sum(select(at < length, x(replaced(i, axis, at)) * digits.weight(k), 0), k);
  });
  return c.as(word, recut(c, numbers, axis, digits.bits, word.bits,
                          ceil_div(groups * digits.bits, int{word.bits})));
}

Tensor unpack(const Call& c) {
  const Tensor x = c[0];
  expect(x.type() == u8 || x.type() == u32, "its input must hold u8 or u32");
  const Digits digits(c);
  const int axis = c.axis(-1, x.rank());
  const Expr length = c.host.evaluate(cast(i64, c.scalar(1)));
  const Expr groups = ceil_div(length, digits.count);
  const int word = x.type().bits;
  c.sizes.require(length >= 0 && length <= x.shape()[axis] * word &&
                      x.shape()[axis] == ceil_div(groups * digits.bits, word),
                  "its count does not fit its number of words");
  const Tensor numbers = recut(c, x, axis, word, digits.bits, groups);
  return c.compute(replaced(x.shape(), axis, length), [&](const Index& i) {
    const Expr group = cast(i64, numbers(replaced(i, axis, i[axis] / digits.count)));
    return cast(u8, group / digits.weight(i[axis] % digits.count) % digits.radix);
  });
}

Converters converters() {
  const std::string packing = "axis bits=1|2|3|4|5|6|7|8 group_size radix";
  return {
      {"CenterCropPad", {18}, 2, "axes", center_crop_pad},
      {"GeGLU", {29}, 2, "approximate=none|tanh", +[](const Call& c) { return gated(c, "Gelu"); }},
      {"GroupedMatMul", {29}, 4, "transB", grouped_matmul},
      {"LogCumSumExp", {29}, 1, "axis", log_cumulative_sum_exp},
      {"Pack", {29}, 1, packing + " output_type=2|12", pack},
      {"SwiGLU", {28}, 2, "alpha", +[](const Call& c) { return gated(c, "Swish"); }},
      {"Unpack", {29}, 2, packing, unpack},
  };
}

const Family family(converters);

}  // namespace
}  // namespace warpfold::graph::onnx
