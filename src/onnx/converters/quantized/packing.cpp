// Pack and Unpack.
#include <bit>
#include <limits>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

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

const std::string packing = "axis bits=1|2|3|4|5|6|7|8 group_size radix";

const Family family({
    {"Pack", {29}, 1, packing + " output_type=2|12", pack},
    {"Unpack", {29}, 2, packing, unpack},
});

}  // namespace
}  // namespace warpfold::graph::onnx
