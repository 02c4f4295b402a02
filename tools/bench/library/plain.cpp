// Plain definitions of what the library also has, written as a user would and scheduled
// automatically. plain.py sets each beside the library's operator.

#include <array>
#include <numbers>

#include "schedules/named/table.h"
#include "warpfold/ops/products.h"

namespace warpfold::bench {
namespace {

using by_name::Request;

Tensor input(const Request& request, const std::string& name, std::size_t position) {
  return placeholder(name, request.shapes.at(position), request.type);
}

Tensor product(const Tensor& a, const Tensor& b, bool transpose_a, bool transpose_b) {
  const Var k = reduce_axis("k", a.shape().at(transpose_a ? 0 : 1));
  const Shape shape{a.shape().at(transpose_a ? 1 : 0), b.shape().at(transpose_b ? 0 : 1)};
  return compute("c", shape, [&](Var i, Var j) {
    return reduce_sum((transpose_a ? a(k, i) : a(i, k)) * (transpose_b ? b(j, k) : b(k, j)), k);
  });
}

Operator plain_matmul(const Request& request) {
  const Tensor a = input(request, "a", 0);
  const Tensor b = input(request, "b", 1);
  const bool transpose_a = request.settings.small("transpose_a", 0) != 0;
  const bool transpose_b = request.settings.small("transpose_b", 0) != 0;
  return auto_schedule({a, b, product(a, b, transpose_a, transpose_b)}, request.target);
}

// ikl,jkl->ij
Operator plain_einsum(const Request& request) {
  const Tensor a = input(request, "a", 0);
  const Tensor b = input(request, "b", 1);
  const Var k = reduce_axis("k", a.shape().at(1));
  const Var l = reduce_axis("l", a.shape().at(2));
  const Tensor c = compute("c", {a.shape()[0], b.shape().at(0)}, [&](Var i, Var j) {
    return reduce_sum(a(i, k, l) * b(j, k, l), {k, l});
  });
  return auto_schedule({a, b, c}, request.target);
}

// Whether to use the library's cheaper operations, which differ in their last bits or on NaN.
bool is_as_library(const Request& request) { return request.settings.small("as_library", 0) != 0; }

Operator plain_min_plus(const Request& request) {
  const Tensor a = input(request, "a", 0);
  const Tensor b = input(request, "b", 1);
  const Var k = reduce_axis("k", a.shape().at(1));
  const Reducer least = is_as_library(request) ? Reducer::min_number(f32) : Reducer::min(f32);
  const Tensor c = compute("c", {a.shape()[0], b.shape().at(1)},
                           [&](Var i, Var j) { return reduce(least, {a(i, k) + b(k, j)}, k)[0]; });
  return auto_schedule({a, b, c}, request.target);
}

Expr gelu(const Expr& x) { return 0.5 * x * (1 + erf(x * (1 / std::numbers::sqrt2))); }

Operator plain_matmul_bias_gelu(const Request& request) {
  const Tensor a = input(request, "a", 0);
  const Tensor b = input(request, "b", 1);
  const Tensor bias = input(request, "bias", 2);
  const Tensor c = product(a, b, false, false);
  const Tensor z = compute("z", c.shape(), [&](Var i, Var j) { return c(i, j) + bias(j); });
  const Tensor y = compute("y", c.shape(), [&](Var i, Var j) { return gelu(z(i, j)); });
  return auto_schedule({a, b, bias, y}, request.target);
}

// The library's side of that pair, which the operators' own names cannot spell.
Operator matmul_bias_gelu(const Request& request) {
  const Tensor bias = input(request, "bias", 2);
  const auto apply = [bias](const Expr& sum, const std::vector<Expr>& index) {
    return gelu(sum + bias(index.back()));
  };
  return ops::matmul({request.shapes[0], request.shapes[1], request.type}, request.target,
                     {.inputs = {bias}, .apply = apply});
}

// Dense, or depthwise if `groups` is not 1. The padding is a stage of its own.
Operator plain_conv2d(const Request& request) {
  const Tensor x = input(request, "x", 0);
  const Tensor w = input(request, "w", 1);
  const int stride = request.settings.small("stride", 1);
  const int pad = request.settings.small("pad", 0);
  const bool depthwise = request.settings.small("groups", 1) != 1;
  const bool nhwc = request.settings.text("layout") == "nhwc";
  const auto stored = [&](const Expr& n, const Expr& c, const Expr& i, const Expr& j) {
    return nhwc ? std::vector{n, i, j, c} : std::vector{n, c, i, j};
  };
  const auto logical = [&](const std::vector<Expr>& at) {
    return nhwc ? std::array{at.at(0), at.at(3), at[1], at[2]}
                : std::array{at.at(0), at.at(1), at.at(2), at.at(3)};
  };

  const auto [batch, channels, height, width] = logical(x.shape());
  const Shape padded_shape = stored(batch, channels, height + 2 * pad, width + 2 * pad);
  const Tensor padded = compute("padded", padded_shape, [&](const std::vector<Expr>& at) {
    const auto [n, c, i, j] = logical(at);
    const Expr inside = i >= pad && i < height + pad && j >= pad && j < width + pad;
    return select(inside, x(stored(n, c, i - pad, j - pad)), 0);
  });
  const Var k = reduce_axis("k", channels);
  const Var r = reduce_axis("r", w.shape().at(2));
  const Var s = reduce_axis("s", w.shape().at(3));
  const Shape shape = stored(batch, w.shape()[0], (height + 2 * pad - w.shape()[2]) / stride + 1,
                             (width + 2 * pad - w.shape()[3]) / stride + 1);
  const Tensor y = compute("y", shape, [&](const std::vector<Expr>& at) {
    const auto [n, f, i, j] = logical(at);
    const auto pixel = [&](const Expr& c) {
      return padded(stored(n, c, i * stride + r, j * stride + s));
    };
    return depthwise ? reduce_sum(pixel(f) * w(f, 0, r, s), {r, s})
                     : reduce_sum(pixel(k) * w(f, k, r, s), {k, r, s});
  });
  return auto_schedule({x, w, y}, request.target);
}

Operator plain_softmax(const Request& request) {
  const Tensor x = input(request, "x", 0);
  const Shape& shape = x.shape();
  const Var k = reduce_axis("k", shape.at(1));
  const bool fast = is_as_library(request);
  const Reducer greatest = fast ? Reducer::max_number(f32) : Reducer::max(f32);
  const Tensor peak =
      compute("peak", {shape[0]}, [&](Var i) { return reduce(greatest, {x(i, k)}, k)[0]; });
  const Tensor e =
      compute("e", shape, [&](Var i, Var j) { return (fast ? fast_exp : exp)(x(i, j) - peak(i)); });
  const Tensor total = compute("total", {shape[0]}, [&](Var i) {
    return fast ? fast_reciprocal(reduce_sum(e(i, k), k)) : reduce_sum(e(i, k), k);
  });
  const Tensor y = compute(
      "y", shape, [&](Var i, Var j) { return fast ? e(i, j) * total(i) : e(i, j) / total(i); });
  return auto_schedule({x, y}, request.target);
}

Operator plain_layer_norm(const Request& request) {
  const Tensor x = input(request, "x", 0);
  const Tensor scale = input(request, "scale", 1);
  const Tensor bias = input(request, "bias", 2);
  const Shape& shape = x.shape();
  const Var k = reduce_axis("k", shape.at(1));
  const Expr count = cast(request.type, shape[1]);
  const Tensor mean =
      compute("mean", {shape[0]}, [&](Var i) { return reduce_sum(x(i, k), k) / count; });
  const Tensor variance = compute("variance", {shape[0]}, [&](Var i) {
    const Expr deviation = x(i, k) - mean(i);
    return reduce_sum(deviation * deviation, k) / count;
  });
  const Tensor y = compute("y", shape, [&](Var i, Var j) {
    return (x(i, j) - mean(i)) / sqrt(variance(i) + 1e-5) * scale(j) + bias(j);
  });
  return auto_schedule({x, scale, bias, y}, request.target);
}

const by_name::Family family{
    {"plain_matmul", plain_matmul},         {"plain_einsum", plain_einsum},
    {"plain_min_plus", plain_min_plus},     {"plain_matmul_bias_gelu", plain_matmul_bias_gelu},
    {"matmul_bias_gelu", matmul_bias_gelu}, {"plain_conv2d", plain_conv2d},
    {"plain_softmax", plain_softmax},       {"plain_layer_norm", plain_layer_norm},
};

}  // namespace
}  // namespace warpfold::bench
