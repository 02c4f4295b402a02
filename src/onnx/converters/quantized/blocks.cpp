// The operators of com.microsoft on weights that are quantised in blocks.
#include <fmt/core.h>

#include "onnx/converters.h"
#include "onnx/converters/layers/layers.h"
#include "onnx/converters/quantized/quantization.h"

namespace warpfold::graph::onnx {
namespace {

/// An input with this shape, which older files store with fewer axes.
Tensor table(const Call& c, std::size_t input, const char* name, const Shape& shape) {
  const Tensor x = c[input];
  const std::string message = fmt::format("its {} must have the shape {}, not {}", name,
                                          c.sizes.text(shape), c.sizes.text(x.shape()));
  c.sizes.require(element_count(x.shape()) == element_count(shape), message);
  if (x.rank() > 1) c.sizes.require(x.shape()[0] == shape[0], message);
  return c.reshape(x, shape);
}

/// `a` after it has been rounded to i8, with one scale for each block of each row.
Tensor through_bytes(const Call& c, const Tensor& a, std::int64_t block) {
  const int last = a.rank() - 1;
  const Expr& depth = a.shape().back();
  const Tensor scales =
      c.compute(replaced(a.shape(), last, ceil_div(depth, block)), [&](const Index& i) {
        const Var j = reduce_axis("j", block);
        const Expr k = i[last] * block + j;
        const Expr size = abs(a(replaced(i, last, k)));
        return reduce_max(c.sizes.proves(depth % block == 0) ? size : select(k < depth, size, 0),
                          j) /
               127;
      });
  const Body scale = [&](const Index& i) { return scales(replaced(i, last, i[last] / block)); };
  // A quotient that is NaN gives the code 0. The scale then keeps a block of zeros at zero, and
  // brings back a NaN or an infinity as NaN.
  const Tensor codes =
      c.compute(a.shape(), [&](const Index& i) { return cast(i8, round(a(i) / scale(i))); });
  return c.compute(a.shape(),
                   [&](const Index& i) { return cast(f32, cast(i32, codes(i))) * scale(i); });
}

bool has_real_zeros(const Call& c) { return c.has(3) && c[3].type() != u8; }

/// The weights of MatMulNBits, as [K, N].
Tensor block_weights(const Call& c, const Shape& shape, std::int64_t block, DType type) {
  const int bits = static_cast<int>(c.whole("bits", 4));
  const Expr& columns = shape[1];
  const Expr blocks = ceil_div(shape[0], block);
  expect(c[1].type() == u8, "its weights must be packed in u8, not " + c[1].type().name());
  const Tensor packed = table(c, 1, "weights", {columns, blocks, ceil_div(block * bits, 8)});
  c.like(2, c[0]);
  const Tensor scales = table(c, 2, "scales", {columns, blocks});
  if (c.has(4)) {
    c.sizes.require(c.indices(4).rank() == 1 && element_count(c[4].shape()) >= shape[0],
                    "its g_idx must list a block for each of the K rows");
  }
  const auto block_of = [&](const Index& i) { return c.has(4) ? c[4](i[0]) : i[0] / block; };
  const Body scale = [&](const Index& i) { return scales(i[1], block_of(i)); };
  const Tensor codes = c.compute(shape, [&](const Index& i) {
    return packed_item(packed, {i[1], i[0] / block}, i[0] % block, bits);
  });
  if (has_real_zeros(c)) {
    c.like(3, c[0]);
    const Tensor zeros = table(c, 3, "zero points", {columns, blocks});
    const Tensor moved = c.compute(shape, [&](const Index& i) {
      return cast(f32, codes(i)) - cast(f32, zeros(i[1], block_of(i)));
    });
    return scaled(c, moved, scale, type);
  }
  Body zero = [&](const Index&) { return 1 << (bits - 1); };
  if (c.has(3)) {
    const Tensor given = table(c, 3, "zero points", {columns, ceil_div(blocks * bits, 8)});
    const Tensor zeros = c.compute(
        scales.shape(), [&](const Index& i) { return packed_item(given, {i[0]}, i[1], bits); });
    zero = [&, zeros](const Index& i) { return zeros(i[1], block_of(i)); };
  }
  return scaled(c, centred(c, codes, zero), scale, type);
}

Tensor matmul_n_bits(const Call& c) {
  const Shape shape{c.positive("K"), c.positive("N")};
  const std::int64_t block = c.positive("block_size");
  const DType type = c.floats(0, 1).type();
  expect(type.bits == 16 || type == f32, "it does not take " + type.name());
  Tensor a = c.conform(c[0], replaced(c[0].shape(), c[0].rank() - 1, shape[0]));
  const DType sum_type = c.has(5) ? f32 : type;
  Tensor y;
  if (c.sizes.proves(element_count(c[1].shape()) == 0)) {
    // Empty weights stand for a projection that is left out.
    y = c.filled(replaced(a.shape(), a.rank() - 1, shape[1]), number(sum_type, 0));
  } else {
    const bool in_bytes = c.whole("accuracy_level", 0) == 4 && !c.has(4) && !has_real_zeros(c);
    const Tensor weights = block_weights(c, shape, block, in_bytes ? f32 : type);
    if (in_bytes) a = through_bytes(c, c.as(f32, a), block);
    y = matmul(c, a, weights, in_bytes ? f32 : sum_type);
  }
  return c.as(type, c.add_bias(y, c.optional(5, c[0], {shape[1]}), y.rank() - 1));
}

/// Only the rows that are gathered are dequantised.
Tensor gather_blocks(const Call& c) {
  const Tensor data = c[0];
  const Tensor at = c.indices(1);
  const int axis = position(c.whole("gather_axis", 0), data.rank());
  const int along = position(c.whole("quantize_axis", 1), data.rank());
  const int last = data.rank() - 1;
  const bool is_real = data.type().is_float();
  const bool in_bytes = c.type_of(data) == ElementType{u8};
  expect(in_bytes || c.type_of(data).small != nullptr || data.type().is_fp8(),
         "it does not take " + data.type().name());
  const int bits = in_bytes ? static_cast<int>(c.whole("bits", 4)) : 8;
  expect(bits == 8 || along == last, "packed bytes must be quantised along their last axis");
  const Shape whole = replaced(data.shape(), last, data.shape().back() * (8 / bits));

  std::int64_t block = modest(c.whole("block_size", 128));
  if (block == 0 && is_real) block = std::max<std::int64_t>(c.sizes.constant(whole[along]), 1);
  expect(block > 0, "its block_size must be positive");
  const Shape blocks = replaced(whole, along, ceil_div(whole[along], block));
  expect(c[2].rank() == data.rank(), "its data and its scales differ in their numbers of axes");
  const Tensor scales = is_real ? c.floats(2) : c.conform(c.floats(2), blocks);
  c.stretch(scales, blocks);
  Tensor zeros;
  if (c.has(3)) {
    expect(!is_real && c.type_of(c[3]) == c.type_of(data),
           "its zero points must be integers of its data's type");
    zeros = c.conform(c[3], replaced(blocks, last, ceil_div(blocks[last] * bits, 8)));
  }

  const auto item = [&](const Tensor& x, const Index& i) {
    return packed_item(x, part(i, 0, last), i[last], bits);
  };
  const Shape shape = joined(joined(part(whole, 0, axis), at.shape()), part(whole, axis + 1));
  return c.compute(shape, [&](const Index& i) {
    const int end = axis + at.rank();
    const Expr row = from_end(at(part(i, axis, end)), whole[axis]);
    const Index from = joined(inserted(part(i, 0, axis), axis, row), part(i, end));
    const Index group = replaced(from, along, from[along] / block);
    const Expr zero = c.has(3) ? item(zeros, group) : Expr(in_bytes ? 1 << (bits - 1) : 0);
    const Expr value = is_real ? data(from) : cast(i32, item(data, from)) - cast(i32, zero);
    const Expr real = cast(f32, value) * cast(f32, c.spread(scales, group));
    return cast(scales.type(), select(row >= 0 && row < whole[axis], real, 0));
  });
}

const Family family({
    {"com.microsoft.GatherBlockQuantized",
     {1},
     4,
     "bits=2|4|8 block_size gather_axis quantize_axis",
     gather_blocks},
    {"com.microsoft.MatMulNBits",
     {1},
     6,
     "K N accuracy_level=0|1|2|3|4 bits=2|4|8 block_size weight_prepacked=0",
     matmul_n_bits},
});

}  // namespace
}  // namespace warpfold::graph::onnx
