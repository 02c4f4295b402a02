// Linear quantisation to integers of 8 or 16 bits, and the products of such integers.
#include <fmt/format.h>

#include "onnx/converters.h"
#include "onnx/converters/products.h"
#include "onnx/converters/rows.h"

namespace warpfold::graph::onnx {
namespace {

/// Reads a scale or a zero point, which is 0 if absent, for an element of a tensor of `shape`. It
/// has one value, one for each position along `axis`, or one for each block along it. In a
/// matrix product it may also have any shape that broadcasts.
Body parameter(const Call& c, std::size_t input, const Shape& shape, std::int64_t axis) {
  if (!c.has(input)) return [](const Index&) { return 0; };
  if (c.sizes.proves(element_count(c[input].shape()) == 1)) {
    return [value = c.scalar(input)](const Index&) { return value; };
  }
  if (c[input].rank() > 1 && c.node.op.find("MatMul") != std::string::npos) {
    c.stretch(c[input], shape);
    return [&c, input](const Index& i) { return c.spread(c[input], i); };
  }
  const int along = position(axis, static_cast<int>(shape.size()));
  const std::int64_t block = modest(c.whole("block_size", 0));
  expect(block >= 0, "its block size is negative");
  const Tensor values =
      c.conform(c[input], block == 0 ? Shape{shape[along]}
                                     : replaced(shape, along, ceil_div(shape[along], block)));
  return [=](const Index& i) {
    return block == 0 ? values(i[along]) : values(replaced(i, along, i[along] / block));
  };
}

Expr quantized(DType type, const Expr& scaled, const Expr& zero) {
  expect(type.is_integer() && type.bits <= 16, fmt::format("it cannot give {}", type.name()));
  return cast(type, round(scaled) + cast(f32, zero));
}

Tensor quantize(const Call& c) {
  const Tensor x = c[0];
  const std::int64_t code = c.whole("output_dtype", 0);
  const DType type = c.has(2) ? c[2].type() : code != 0 ? element_type(code) : u8;
  const DType real = c.floats(1).type();
  const Body scale = parameter(c, 1, x.shape(), c.whole("axis", 1));
  const Body zero = parameter(c, 2, x.shape(), c.whole("axis", 1));
  return c.compute(x.shape(), [&](const Index& i) {
    return quantized(type, widen(cast(real, x(i)) / scale(i)), zero(i));
  });
}

/// Input `input` less its zero point, as i32.
Tensor centred(const Call& c, std::size_t input, std::size_t zero_input, std::int64_t axis) {
  const Tensor x = c.indices(input);
  if (c.has(zero_input)) c.like(zero_input, x);
  const Body zero = parameter(c, zero_input, x.shape(), axis);
  return c.compute(x.shape(), [&](const Index& i) { return cast(i32, x(i)) - cast(i32, zero(i)); });
}

Tensor dequantize(const Call& c) {
  const Tensor x = centred(c, 0, 2, c.whole("axis", 1));
  const std::int64_t code = c.whole("output_dtype", 0);
  const DType type = code != 0 ? element_type(code) : c.floats(1).type();
  const Body scale = parameter(c, 1, x.shape(), c.whole("axis", 1));
  return c.compute(x.shape(),
                   [&](const Index& i) { return cast(type, cast(f32, x(i)) * widen(scale(i))); });
}

Values quantize_dynamically(const Call& c) {
  const Tensor x = c.floats(0);
  const Rows all = Rows::from_axis(x.shape(), 0);
  const Tensor low =
      reduce_rows(c, all, [&](const Index& i) { return min(reduce_min(x(i), all.along()), 0); });
  const Tensor scale = reduce_rows(c, all, [&](const Index& i) {
    const Expr width = max(reduce_max(x(i), all.along()), 0) - low();
    return select(width == 0, 1, width / 255);
  });
  const Tensor zero =
      c.map(low, [&](const Expr& least) { return cast(u8, round(-least / scale())); });
  return {c.map(x, [&](const Expr& v) { return quantized(u8, v / scale(), zero()); }), scale, zero};
}

/// Scales a sum of products by inputs 1, 4 and 6, and moves it to the zero point in input 7.
Tensor requantize(const Call& c, const Tensor& sums, std::int64_t first_axis,
                  std::int64_t second_axis) {
  const Body first = parameter(c, 1, sums.shape(), first_axis);
  const Body second = parameter(c, 4, sums.shape(), second_axis);
  return c.compute(sums.shape(), [&](const Index& i) {
    const Expr scale = widen(first(i)) * widen(second(i)) / widen(c.scalar(6));
    return quantized(c[7].type(), cast(f32, sums(i)) * scale, c.scalar(7));
  });
}

Tensor integer_matmul(const Call& c) {
  const Tensor a = centred(c, 0, 2, -2);
  return matmul(c, a, centred(c, 1, 3, -1));
}

Tensor linear_matmul(const Call& c) {
  const Tensor a = centred(c, 0, 2, -2);
  return requantize(c, matmul(c, a, centred(c, 3, 5, -1)), -2, -1);
}

Tensor integer_conv(const Call& c) {
  const Tensor x = centred(c, 0, 2, 1);
  return convolve(c, x, centred(c, 1, 3, 0), {});
}

Tensor linear_conv(const Call& c) {
  c.scalar(1);
  const Tensor x = centred(c, 0, 2, 1);
  const Tensor bias = c.has(8) ? c.like(8, x) : Tensor();
  return requantize(c, convolve(c, x, centred(c, 3, 5, 0), bias), 1, 1);
}

}  // namespace

Converters quantization_converters() {
  const std::string of_conv = window_attributes + std::string("dilations group");
  return {
      {"ConvInteger", {10}, 4, of_conv, integer_conv},
      {"DequantizeLinear", {10}, 3, "axis@13 block_size@21 output_dtype@23", dequantize},
      {"DynamicQuantizeLinear", {11}, 1, "", quantize_dynamically},
      {"MatMulInteger", {10}, 4, "", integer_matmul},
      {"QLinearConv", {10}, 9, of_conv, linear_conv},
      {"QLinearMatMul", {10}, 8, "", linear_matmul},
      {"QuantizeLinear",
       {10},
       3,
       "axis@13 saturate@19 block_size@21 output_dtype@21 precision@23=0",
       quantize},
  };
}

}  // namespace warpfold::graph::onnx
