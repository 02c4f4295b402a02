// The operators of com.microsoft on 8-bit tensors, which ONNX Runtime's quantiser writes.
#include "onnx/converters.h"
#include "onnx/converters/layers/layers.h"
#include "onnx/converters/quantized/quantization.h"

namespace warpfold::graph::onnx {
namespace {

Expr only_scale(const Call& c, std::size_t input) {
  c.floats(input);
  return cast(f32, c.scalar(input));
}

Expr only_zero(const Call& c, std::size_t input, const Tensor& codes) {
  if (!c.has(input)) return 0;
  c.like(input, codes);
  return c.scalar(input);
}

/// The values of an input, by the one scale and the one zero point in two others.
Tensor values_of(const Call& c, std::size_t input, std::size_t scale, std::size_t zero) {
  const Tensor codes = bytes(c, input);
  return scaled(c, centred(c, codes, [&](const Index&) { return only_zero(c, zero, codes); }),
                [&](const Index&) { return only_scale(c, scale); });
}

Tensor values_of(const Call& c, std::size_t input) {
  return values_of(c, input, input + 1, input + 2);
}

/// Quantises to the type of `model`, by the scale in an input and the zero point after it.
Tensor codes_of(const Call& c, const Tensor& y, std::size_t input, const Tensor& model) {
  const Expr scale = only_scale(c, input);
  const Expr zero = only_zero(c, input + 1, model);
  return c.map(y, [&](const Expr& v) { return quantized(model.type(), v / scale, zero); });
}

Tensor binary(const Call& c, const std::string& op) {
  c.like(3, c[0]);
  return codes_of(c, c.apply(op, {values_of(c, 0), values_of(c, 3)}), 6, c[0]);
}

Tensor add(const Call& c) { return binary(c, "Add"); }
Tensor multiply(const Call& c) { return binary(c, "Mul"); }

Tensor unary(const Call& c, const std::string& op, const Attributes& attributes = {},
             std::int64_t opset = latest_opset) {
  Tensor x = values_of(c, 0);
  if (!c.flag("channels_last")) return codes_of(c, c.apply(op, {x}, attributes, opset), 3, c[0]);
  expect(x.rank() > 2, "its input must have three axes or more");
  const int last = x.rank() - 1;
  x = c.move_axis(c.apply(op, {c.move_axis(x, last, 1)}, attributes, opset), 1, last);
  return codes_of(c, x, 3, c[0]);
}

Tensor logistic(const Call& c) { return unary(c, "Sigmoid"); }
Tensor leaky_relu(const Call& c) { return unary(c, "LeakyRelu", c.node.attributes); }
Tensor global_pool(const Call& c) { return unary(c, "GlobalAveragePool"); }

Tensor average_pool(const Call& c) {
  Attributes attributes = c.node.attributes;
  attributes.erase("channels_last");
  return unary(c, "AveragePool", attributes);
}

Tensor softmax(const Call& c) {
  return unary(c, "Softmax", {{"axis", c.whole("axis", -1)}},
               c.need<std::int64_t>("opset") < 13 ? 11 : 13);
}

Tensor concat(const Call& c) {
  const std::size_t count = c.node.inputs.size();
  expect(count >= 5 && count % 3 == 2, "each of its tensors needs a scale and a zero point");
  Tensors parts;
  for (std::size_t input = 2; input < count; input += 3) {
    parts.push_back(codes_of(c, values_of(c, input), 0, c[input]));
  }
  return c.concat(parts, position(c.need<std::int64_t>("axis"), parts[0].rank()));
}

Tensor where(const Call& c) {
  return codes_of(c, c.apply("Where", {c[0], values_of(c, 1), values_of(c, 4)}), 7,
                  c.like(4, c[1]));
}

Tensor gemm(const Call& c) {
  expect(c[0].rank() == 2 && c[3].rank() == 2, "its operands must be matrices");
  only_zero(c, 2, c[0]);
  Tensor a = centred(c, 0, 2, 0);
  Tensor b = centred(c, 3, 5, c.flag("transB") ? 0 : 1);
  if (c.flag("transA")) a = c.transpose(a, {1, 0});
  if (c.flag("transB")) b = c.transpose(b, {1, 0});
  const Tensor sums = matmul(c, a, b);
  if (c.has(6)) c.stretch(c.like(6, sums), sums.shape());
  expect(c.has(7) == c.has(8), "its output needs both a scale and a zero point, or neither");
  c.floats(4);
  const Body of_b = parameter(c, 4, sums.shape(), 1);
  return c.compute(sums.shape(), [&](const Index& i) {
    const Expr sum = cast(f32, c.has(6) ? sums(i) + c.spread(c[6], i) : sums(i));
    const Expr scale = c.real("alpha", 1) * only_scale(c, 1) * cast(f32, of_b(i));
    if (!c.has(7)) return sum * scale;
    return quantized(bytes(c, 8).type(), sum * (scale / only_scale(c, 7)), c.scalar(8));
  });
}

/// Scales the sums of an integer product by both operands' scales, and adds a bias.
Tensor real_product(const Call& c, const Tensor& sums, const Tensor& of_a, const Tensor& of_b,
                    std::size_t bias_input) {
  expect_type(of_a, of_b);
  c.stretch(of_a, sums.shape());
  c.stretch(of_b, sums.shape());
  Tensor bias;
  if (c.has(bias_input)) {
    expect(sums.rank() > 0, "a product of two vectors takes no bias");
    bias = c.like(bias_input, of_b, {sums.shape().back()});
  }
  return c.compute(sums.shape(), [&](const Index& i) {
    const Expr y = cast(f32, sums(i)) * (widen(c.spread(of_a, i)) * widen(c.spread(of_b, i)));
    return cast(of_b.type(), bias.definition() ? y + widen(bias(i.back())) : y);
  });
}

Tensor matmul_to_float(const Call& c) {
  const Tensor a = centred(c, 0, 4, -2);
  return real_product(c, matmul(c, a, centred(c, 1, 5, -1)), c.floats(2), c.floats(3), 6);
}

Tensor dynamic_matmul(const Call& c) {
  const Tensors parts = c.apply_all("DynamicQuantizeLinear", {c[0]}, 3);
  const Tensor a = centred(c, parts[0], [&](const Index&) { return parts[2](); });
  return real_product(c, matmul(c, a, centred(c, 1, 3, -1)), parts[1], c.floats(2), 4);
}

/// Inputs 2 to 6 are the tables, the scale and the shift. Their own scales start at 8, and their
/// zero points at 13.
Values embedding_norm(const Call& c) {
  Tensors inputs(8);
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    if (c.has(k)) inputs[k] = k >= 2 && k <= 6 ? values_of(c, k, k + 6, k + 11) : c[k];
  }
  const Tensors results =
      c.apply_all("com.microsoft.EmbedLayerNormalization", inputs, 2, c.node.attributes);
  return {results[0], results[1]};
}

const Family family({
    {"com.microsoft.DynamicQuantizeMatMul", {1}, 5, "", dynamic_matmul},
    {"com.microsoft.MatMulIntegerToFloat", {1}, 7, "", matmul_to_float},
    {"com.microsoft.QEmbedLayerNormalization", {1}, 18, "epsilon", embedding_norm},
    {"com.microsoft.QGemm", {1}, 9, "alpha transA transB", gemm},
    {"com.microsoft.QLinearAdd", {1}, 8, "", add},
    {"com.microsoft.QLinearAveragePool",
     {1},
     5,
     window_attributes + "ceil_mode channels_last count_include_pad",
     average_pool},
    {"com.microsoft.QLinearConcat", {1}, many, "axis", concat},
    {"com.microsoft.QLinearGlobalAveragePool", {1}, 5, "channels_last", global_pool},
    {"com.microsoft.QLinearLeakyRelu", {1}, 5, "alpha", leaky_relu},
    {"com.microsoft.QLinearMul", {1}, 8, "", multiply},
    {"com.microsoft.QLinearSigmoid", {1}, 5, "", logistic},
    {"com.microsoft.QLinearSoftmax", {1}, 5, "axis opset", softmax},
    {"com.microsoft.QLinearWhere", {1}, 9, "", where},
});

}  // namespace
}  // namespace warpfold::graph::onnx
