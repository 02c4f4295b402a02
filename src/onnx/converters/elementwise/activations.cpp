// Functions of one float, and the gates that are made of them.
#include <cmath>
#include <limits>
#include <numbers>

#include "onnx/converters.h"
#include "onnx/converters/elementwise/math.h"

namespace warpfold::graph::onnx {
namespace {

using X = const Expr&;
using C = const Call&;

/// `f` takes the element, or the call and the element.
template <auto f>
Tensor on_floats(const Call& c) {
  return c.map(c.floats(0), [&](const Expr& x) {
    if constexpr (std::is_invocable_v<decltype(f), Expr>) {
      return cast(x.type(), f(widen(x)));
    } else {
      return cast(x.type(), f(c, widen(x)));
    }
  });
}

Expr elu(C c, X x) { return select(x < 0, c.real("alpha", 1) * expm1(x), x); }
Expr leaky_relu(C c, X x) { return select(x < 0, c.real("alpha", 0.01) * x, x); }
Expr thresholded_relu(C c, X x) { return select(x > c.real("alpha", 1), x, 0); }
Expr hard_swish(X x) { return x * clamp(x * (1.0 / 6) + 0.5, 0, 1); }
Expr mish(X x) { return x * tanh(softplus(x)); }
Expr swish(C c, X x) { return x * sigmoid(x * c.real("alpha", 1)); }

Expr celu(C c, X x) {
  const double alpha = c.real("alpha", 1);
  return max(x, 0) + min(alpha * expm1(x / alpha), 0);
}

Expr selu(C c, X x) {
  const Expr below = c.real("alpha", 1.6732632423543772) * expm1(x);
  return c.real("gamma", 1.0507009873554805) * select(x > 0, x, below);
}

Expr hard_sigmoid(C c, X x) { return clamp(x * c.real("alpha", 0.2) + c.real("beta", 0.5), 0, 1); }

Expr gelu(C c, X x) {
  if (c.text("approximate", "none") == "none") {
    return x * 0.5 * (1 + erf(x * (1 / std::numbers::sqrt2)));
  }
  return x * 0.5 * (1 + tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Expr clip_to_attributes(C c, X x) {
  constexpr double most = std::numeric_limits<float>::max();
  return clamp(x, c.real("min", -most), c.real("max", most));
}

Tensor clip(const Call& c) {
  for (const int limit : {1, 2}) {
    if (c.has(limit)) c.like(limit, c[0]);
  }
  return c.map(c[0], [&](Expr x) {
    if (c.has(1)) x = max(x, c.scalar(1));
    return c.has(2) ? min(x, c.scalar(2)) : x;
  });
}

Tensor relu(const Call& c) {
  return c.map(c[0], [](X x) { return max(x, number(x.type(), 0)); });
}

Tensor prelu(const Call& c) {
  c.stretch(c[1], c[0].shape());
  return c.zip(c.all(), [](const Tuple& v) { return select(v[0] < 0, v[0] * v[1], v[0]); });
}

Tensor shrink(const Call& c) {
  const double bias = c.real("bias", 0);
  const double limit = c.real("lambd", 0.5);
  return c.map(c[0], [&](X given) {
    const DType type = given.type();
    const Expr real = cast(real_type(type), given);
    const bool exact = type.is_integer() && is_whole(bias);
    const Expr x = exact ? given : real;
    const Expr by = exact ? ir::constant(type, static_cast<std::int64_t>(bias)) : bias;
    return cast(type, select(real < -limit, x + by, select(real > limit, x - by, 0)));
  });
}

Tensor is_infinite(const Call& c) {
  return c.map(c.floats(0), [&](X x) {
    return (c.flag("detect_negative", true) && x == lowest(x.type())) ||
           (c.flag("detect_positive", true) && x == highest(x.type()));
  });
}

Tensor gated(const Call& c, const std::string& activation) {
  const Tensor a = c.floats(0);
  const Tensor b = c.like(1, a, a.shape());
  const Tensor gate = c.apply(activation, {c.as(wide_type(a.type()), a)}, c.node.attributes);
  return c.compute(a.shape(),
                   [&](const Index& i) { return cast(a.type(), gate(i) * widen(b(i))); });
}

const Family family({
    {"Acos", {7}, 1, "", on_floats<acos>},
    {"Acosh", {9}, 1, "", on_floats<acosh>},
    {"Asin", {7}, 1, "", on_floats<asin>},
    {"Asinh", {9}, 1, "", on_floats<asinh>},
    {"Atan", {7}, 1, "", on_floats<atan>},
    {"Atanh", {9}, 1, "", on_floats<atanh>},
    {"Ceil", {6}, 1, "", on_floats<ceil>},
    {"Celu", {12}, 1, "alpha", on_floats<celu>},
    {"Clip", {6, 10}, 1, "max min", on_floats<clip_to_attributes>},
    {"Clip", {11}, 3, "", clip},
    {"Cos", {7}, 1, "", on_floats<cos>},
    {"Cosh", {9}, 1, "", on_floats<cosh>},
    {"Elu", {6}, 1, "alpha", on_floats<elu>},
    {"Erf", {9}, 1, "", on_floats<erf>},
    {"Exp", {6}, 1, "", on_floats<exp>},
    {"Expm1", {29}, 1, "", on_floats<expm1>},
    {"Floor", {6}, 1, "", on_floats<floor>},
    {"GeGLU", {29}, 2, "approximate=none|tanh", +[](C c) { return gated(c, "Gelu"); }},
    {"Gelu", {20}, 1, "approximate=none|tanh", on_floats<gelu>},
    {"HardSigmoid", {6}, 1, "alpha beta", on_floats<hard_sigmoid>},
    {"HardSwish", {14}, 1, "", on_floats<hard_swish>},
    {"IsInf", {10}, 1, "detect_negative detect_positive", is_infinite},
    {"IsNaN", {9}, 1, "", +[](C c) { return c.map(c.floats(0), is_nan); }},
    {"LeakyRelu", {6}, 1, "alpha", on_floats<leaky_relu>},
    {"Log", {6}, 1, "", on_floats<log>},
    {"Log1p", {29}, 1, "", on_floats<log1p>},
    {"Mish", {18}, 1, "", on_floats<mish>},
    {"PRelu", {9}, 2, "", prelu},
    {"Reciprocal", {6}, 1, "", on_floats<[](X x) { return 1 / x; }>},
    {"Relu", {6}, 1, "", relu},
    {"Round", {11}, 1, "", on_floats<round>},
    {"Selu", {6}, 1, "alpha gamma", on_floats<selu>},
    {"Shrink", {9}, 1, "bias lambd", shrink},
    {"Sigmoid", {6}, 1, "", on_floats<sigmoid>},
    {"Sin", {7}, 1, "", on_floats<sin>},
    {"Sinh", {9}, 1, "", on_floats<sinh>},
    {"Softplus", {1}, 1, "", on_floats<softplus>},
    {"Softsign", {1}, 1, "", on_floats<[](X x) { return x / (1 + abs(x)); }>},
    {"Sqrt", {6}, 1, "", on_floats<sqrt>},
    {"SwiGLU", {28}, 2, "alpha", +[](C c) { return gated(c, "Swish"); }},
    {"Swish", {24}, 1, "alpha", on_floats<swish>},
    {"Tan", {7}, 1, "", on_floats<[](X x) { return sin(x) / cos(x); }>},
    {"Tanh", {6}, 1, "", on_floats<tanh>},
    {"ThresholdedRelu", {10}, 1, "alpha", on_floats<thresholded_relu>},
});

}  // namespace
}  // namespace warpfold::graph::onnx
