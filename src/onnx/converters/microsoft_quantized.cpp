// The operators of com.microsoft on 8-bit tensors, which ONNX Runtime's quantiser writes.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "onnx/converters.h"
#include "onnx/converters/products.h"
#include "onnx/converters/quantization.h"

namespace warpfold::graph::onnx {
namespace {

Tensor bytes(const Call& c, std::size_t input) {
  const DType type = c[input].type();
  expect(type == u8 || type == i8,
         fmt::format("input {} must hold i8 or u8, not {}", input, type.name()));
  return c[input];
}

Expr only_scale(const Call& c, std::size_t input) {
  c.floats(input);
  return cast(f32, c.scalar(input));
}

Expr only_zero(const Call& c, std::size_t input, const Tensor& codes) {
  if (!c.has(input)) return 0;
  c.like(input, codes);
  return c.scalar(input);
}

/// The values of an input, whose one scale and one zero point are the two inputs after it.
Tensor values_of(const Call& c, std::size_t input) {
  const Tensor codes = bytes(c, input);
  return scaled(c, centred(c, codes, [&](const Index&) { return only_zero(c, input + 2, codes); }),
                [&](const Index&) { return only_scale(c, input + 1); });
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
  std::vector<int> first(x.rank());
  std::iota(first.begin(), first.end(), 0);
  std::vector<int> last = first;
  std::rotate(first.begin() + 1, first.end() - 1, first.end());
  std::rotate(last.begin() + 1, last.begin() + 2, last.end());
  x = c.transpose(c.apply(op, {c.transpose(x, first)}, attributes, opset), last);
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
  expect(bytes(c, 0).rank() == 2 && bytes(c, 3).rank() == 2, "its operands must be matrices");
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
    bias = c.conform(c.like(bias_input, of_b), {sums.shape().back()});
  }
  return c.compute(sums.shape(), [&](const Index& i) {
    const Expr y = cast(f32, sums(i)) * (widen(c.spread(of_a, i)) * widen(c.spread(of_b, i)));
    return cast(of_b.type(), bias.definition() ? y + widen(bias(i.back())) : y);
  });
}

Tensor matmul_to_float(const Call& c) {
  bytes(c, 0);
  bytes(c, 1);
  const Tensor a = centred(c, 0, 4, -2);
  return real_product(c, matmul(c, a, centred(c, 1, 5, -1)), c.floats(2), c.floats(3), 6);
}

Tensor dynamic_matmul(const Call& c) {
  bytes(c, 1);
  const Tensors parts = c.apply_all("DynamicQuantizeLinear", {c[0]}, 3);
  const Tensor a = centred(c, parts[0], [&](const Index&) { return parts[2](); });
  return real_product(c, matmul(c, a, centred(c, 1, 3, -1)), parts[1], c.floats(2), 4);
}

Converters converters() {
  return {
      {"com.microsoft.DynamicQuantizeMatMul", {1}, 5, "", dynamic_matmul},
      {"com.microsoft.MatMulIntegerToFloat", {1}, 7, "", matmul_to_float},
      {"com.microsoft.QGemm", {1}, 9, "alpha transA transB", gemm},
      {"com.microsoft.QLinearAdd", {1}, 8, "", add},
      {"com.microsoft.QLinearAveragePool",
       {1},
       5,
       window_attributes + std::string("ceil_mode channels_last count_include_pad"),
       average_pool},
      {"com.microsoft.QLinearConcat", {1}, many, "axis", concat},
      {"com.microsoft.QLinearGlobalAveragePool", {1}, 5, "channels_last", global_pool},
      {"com.microsoft.QLinearLeakyRelu", {1}, 5, "alpha", leaky_relu},
      {"com.microsoft.QLinearMul", {1}, 8, "", multiply},
      {"com.microsoft.QLinearSigmoid", {1}, 5, "", logistic},
      {"com.microsoft.QLinearSoftmax", {1}, 5, "axis opset", softmax},
      {"com.microsoft.QLinearWhere", {1}, 9, "", where},
  };
}

const Family family(converters);

}  // namespace
}  // namespace warpfold::graph::onnx
