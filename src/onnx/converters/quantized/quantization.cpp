// Linear quantisation, and the products of quantised integers.
#include "onnx/converters/quantized/quantization.h"

#include "onnx/converters.h"
#include "onnx/converters/layers/layers.h"

namespace warpfold::graph::onnx {

Tensor bytes(const Call& c, std::size_t input) {
  const DType type = c[input].type();
  expect(type == u8 || type == i8, "input {} must hold i8 or u8, not {}", input, type.name());
  return c[input];
}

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
  expect(type.is_integer() && type.bits <= 16, "it cannot give {}", type.name());
  return cast(type, round(scaled) + cast(f32, zero));
}

Tensor centred(const Call& c, const Tensor& codes, const Body& zero) {
  return c.compute(codes.shape(),
                   [&](const Index& i) { return cast(i32, codes(i)) - cast(i32, zero(i)); });
}

Tensor centred(const Call& c, std::size_t input, std::size_t zero_input, std::int64_t axis) {
  const Tensor x = bytes(c, input);
  if (c.has(zero_input)) c.like(zero_input, x);
  return centred(c, x, parameter(c, zero_input, x.shape(), axis));
}

Tensor scaled(const Call& c, const Tensor& centred, const Body& scale, DType type) {
  return c.compute(centred.shape(), [&](const Index& i) {
    return cast(type, cast(f32, centred(i)) * widen(scale(i)));
  });
}

namespace {

/// The type that an attribute names, unless it is absent or 0.
std::optional<ElementType> named_type(const Call& c, const char* name) {
  const std::int64_t code = c.whole(name, 0);
  return code == 0 ? std::nullopt : std::optional(ElementType::of(code));
}

Tensor quantize(const Call& c) {
  const Tensor x = c[0];
  const std::optional<ElementType> named = named_type(c, "output_dtype");
  const ElementType to = c.has(2) ? c.type_of(c[2]) : named.value_or(ElementType{u8});
  expect(named.value_or(to) == to, "its output_dtype is not the type of its zero point");
  const DType type = to.held_as;
  const bool is_real = type.is_float() && to.bits() <= 8;
  expect(x.type().is_float() || x.type() == i32, "it does not take {}", x.type().name());
  const DType of_scale = c[1].type() == i32 ? f32 : c.floats(1).type();
  const DType real = named_type(c, "precision").value_or(ElementType{of_scale}).held_as;
  expect(real.is_float(), "its precision must be a float");
  const Body scale = parameter(c, 1, x.shape(), c.whole("axis", 1));
  const Body zero = parameter(c, 2, x.shape(), c.whole("axis", 1));
  const Tensor y = c.compute(x.shape(), [&](const Index& i) {
    const Expr quotient = widen(cast(real, x(i)) / cast(real, scale(i)));
    if (is_real) {
      // Adding a zero would lose the sign of -0.
      const Expr by = cast(f32, zero(i));
      return c.converted(to, select(by == 0, quotient, quotient + by));
    }
    Expr code = quantized(type, quotient, zero(i));
    if (to.small == nullptr) return code;
    return min(max(code, static_cast<int>(to.small->least())),
               static_cast<int>(to.small->greatest()));
  });
  return c.mark(y, to);
}

Tensor dequantize(const Call& c) {
  const Tensor x = c[0];
  const std::int64_t axis = c.whole("axis", 1);
  const ElementType from = c.type_of(x);
  const bool is_code =
      x.type().is_float() ? from.bits() <= 8 : from.bits() <= 16 || x.type() == i32;
  expect(is_code && !x.type().is_bool(), "it does not take {}", from.name());
  if (c.has(2)) {
    expect(c.type_of(c[2]) == from, "its zero point must be {}, not {}", from.name(),
           c.type_of(c[2]).name());
  }
  const DType type = named_type(c, "output_dtype").value_or(ElementType{c[1].type()}).held_as;
  expect(c.floats(1).type().bits > 8 && type.is_float(), "its scale and result must be floats");
  const Body scale = parameter(c, 1, x.shape(), axis);
  const Body zero = parameter(c, 2, x.shape(), axis);
  if (!x.type().is_float()) return scaled(c, centred(c, x, zero), scale, type);
  if (!c.has(2)) return scaled(c, x, scale, type);
  const Tensor moved =
      c.compute(x.shape(), [&](const Index& i) { return cast(f32, x(i)) - cast(f32, zero(i)); });
  return scaled(c, moved, scale, type);
}

Values quantize_dynamically(const Call& c) {
  const Tensor x = c.floats(0);
  const Rows all = Rows::from_axis(x.shape(), 0);
  // The range always includes zero.
  const Reducer bounds(
      {number(x.type(), 0), number(x.type(), 0)},
      [](const Tuple& a, const Tuple& b) { return Tuple{min(a[0], b[0]), max(a[1], b[1])}; },
      Symmetry::commutative);
  const Tensors range = all.per_row("range", [&](const Index& i, const Index&) {
    return reduce(bounds, {min(x(i), 0), max(x(i), 0)}, all.along());
  });
  const Tensor scale = c.map(range[1], [&](const Expr& high) {
    const Expr width = high - range[0]();
    return select(width == 0, 1, width / 255);
  });
  const Tensor zero =
      c.map(range[0], [&](const Expr& low) { return cast(u8, round(-low / scale())); });
  return {c.map(x, [&](const Expr& v) { return quantized(u8, v / scale(), zero()); }), scale, zero};
}

/// Scales a sum of products by inputs 1, 4 and 6, and moves it to the zero point in input 7.
Tensor requantize(const Call& c, const Tensor& sums, std::int64_t first_axis,
                  std::int64_t second_axis) {
  for (const int scale : {1, 4, 6}) c.floats(scale);
  const Body first = parameter(c, 1, sums.shape(), first_axis);
  const Body second = parameter(c, 4, sums.shape(), second_axis);
  return c.compute(sums.shape(), [&](const Index& i) {
    const Expr scale = widen(first(i)) * widen(second(i)) / widen(c.scalar(6));
    return quantized(bytes(c, 7).type(), cast(f32, sums(i)) * scale, c.scalar(7));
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

const std::string of_conv = window_attributes + "dilations group";

const Family family({
    {"ConvInteger", {10}, 4, of_conv, integer_conv},
    {"DequantizeLinear", {10}, 3, "axis@13 block_size@21 output_dtype@23", dequantize},
    {"DynamicQuantizeLinear", {11}, 1, "", quantize_dynamically},
    {"MatMulInteger", {10}, 4, "", integer_matmul},
    {"QLinearConv", {10}, 9, of_conv, linear_conv},
    {"QLinearMatMul", {10}, 8, "", linear_matmul},
    {"QuantizeLinear",
     {10},
     3,
     "axis@13 saturate@19 block_size@21 output_dtype@21 precision@23",
     quantize},
    {"com.microsoft.DequantizeLinear", {1}, 3, "axis", dequantize},
    {"com.microsoft.QuantizeLinear", {1}, 3, "axis", quantize},
});

}  // namespace
}  // namespace warpfold::graph::onnx
