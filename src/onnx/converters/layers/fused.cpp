// The operators of com.microsoft that ONNX Runtime's optimiser makes by joining standard ones.
#include "onnx/converters.h"
#include "onnx/converters/layers/layers.h"

namespace warpfold::graph::onnx {
namespace {

/// Input 0, plus the bias in input 1 if there is one, goes through Gelu.
Tensor biased_gelu(const Call& c, const std::string& approximate) {
  const Tensor x = c.floats(0, c.has(1) ? 1 : 0);
  const Tensor bias = c.has(1) ? c.as(wide_type(x.type()), c.like(1, x)) : Tensor();
  const Tensor sum = c.add_bias(x, bias, x.rank() - 1);
  return c.as(x.type(), c.apply("Gelu", {sum}, {{"approximate", approximate}}));
}

Tensor exact_gelu(const Call& c) { return biased_gelu(c, "none"); }
Tensor fast_gelu(const Call& c) { return biased_gelu(c, "tanh"); }

Tensor quick_gelu(const Call& c) {
  return c.apply("Swish", {c[0]}, {{"alpha", c.real("alpha", 1.702)}});
}

Tensor fused_conv(const Call& c) {
  const Tensor x = c.floats(0);
  Tensor y = convolve(c, x, c.like(1, x), c.has(2) ? c.like(2, x) : Tensor());
  if (c.has(3)) y = c.apply("Add", {y, c.conform(c[3], y.shape())});
  const std::optional<std::string> op = c.find<std::string>("activation");
  if (!op) return y;
  const Reals given = c.find<Reals>("activation_params").value_or(Reals{});
  const std::size_t count = op == "Clip" || op == "HardSigmoid" ? 2 : op == "LeakyRelu" ? 1 : 0;
  expect(given.size() >= count, "{} needs {} activation_params", *op, count);
  if (op == "Clip") return c.apply("Clip", {y}, {{"min", given[0]}, {"max", given[1]}}, 10);
  Attributes attributes;
  if (count > 0) attributes["alpha"] = given[0];
  if (count > 1) attributes["beta"] = given[1];
  return c.apply(*op, {y}, attributes);
}

Tensor fused_gemm(const Call& c) {
  Tensor y = c.apply("Gemm", {c.floats(0), c[1], c.has(2) ? c[2] : Tensor()},
                     c.attributes({"alpha", "beta", "transA", "transB"}));
  const std::optional<std::string> op = c.find<std::string>("activation");
  if (!op) return y;
  Attributes attributes;
  for (const std::string name : {"alpha", "beta", "gamma"}) {
    if (const auto value = c.find<double>("activation_" + name)) attributes[name] = *value;
  }
  return c.apply(*op, {y}, attributes);
}

Tensor fused_matmul(const Call& c) {
  const auto operand = [&](Tensor x, const std::string& name) {
    const int last = x.rank() - 1;
    if (c.flag("transBatch" + name)) {
      expect(x.rank() > 2, "transBatch{} needs three axes or more", name);
      x = c.move_axis(x, 0, last - 1);
    }
    return c.flag("trans" + name) && last > 0 ? c.move_axis(x, last, last - 1) : x;
  };
  const Tensor a = operand(c.floats(0), "A");
  const Tensor b = operand(c.like(1, a), "B");
  const double alpha = c.real("alpha", 1);
  if (alpha == 1) return matmul(c, a, b);
  return c.map(matmul(c, a, b, wide_type(a.type())),
               [&](const Expr& sum) { return cast(a.type(), sum * alpha); });
}

const std::string activation = " activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|HardSwish|";

const Family family({
    {"com.microsoft.BiasGelu", {1}, 2, "", exact_gelu},
    {"com.microsoft.FastGelu", {1}, 2, "", fast_gelu},
    {"com.microsoft.FusedConv",
     {1},
     4,
     window_attributes + "dilations group activation_params" + activation + "Clip",
     fused_conv},
    {"com.microsoft.FusedGemm",
     {1},
     3,
     "alpha beta transA transB activation_alpha activation_beta activation_gamma" + activation +
         "Celu|Elu|Selu|Softplus|Softsign|ThresholdedRelu",
     fused_gemm},
    {"com.microsoft.FusedMatMul",
     {1},
     2,
     "alpha transA transB transBatchA transBatchB",
     fused_matmul},
    {"com.microsoft.Gelu", {1}, 1, "", exact_gelu},
    {"com.microsoft.QuickGelu", {1}, 1, "alpha", quick_gelu},
});

}  // namespace
}  // namespace warpfold::graph::onnx
