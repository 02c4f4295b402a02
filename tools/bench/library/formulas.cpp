// Formulas that are not in the library, written as a user would and scheduled automatically.
#include "schedules/named/table.h"

namespace warpfold::bench {
namespace {

// Three reductions and a last step for each row.
Operator cosine_similarity(const by_name::Request& request) {
  const Shape& shape = request.shapes[0];
  const Tensor a = placeholder("a", shape, f32);
  const Tensor b = placeholder("b", shape, f32);
  const Var k = reduce_axis("k", shape.at(1));
  const auto dot = [&](const Tensor& x, const Tensor& y) {
    return compute("dot", {shape[0]}, [&](Var i) { return reduce_sum(x(i, k) * y(i, k), k); });
  };
  const Tensor ab = dot(a, b);
  const Tensor aa = dot(a, a);
  const Tensor bb = dot(b, b);
  const Tensor y = compute("y", {shape[0]}, [&](Var i) { return ab(i) / sqrt(aa(i) * bb(i)); });
  return auto_schedule({a, b, y}, request.target);
}

// The entropy of each row's softmax.
Operator softmax_entropy(const by_name::Request& request) {
  const Shape& shape = request.shapes[0];
  const Tensor x = placeholder("x", shape, f32);
  const Var k = reduce_axis("k", shape.at(1));
  const Tensor peak = compute("peak", {shape[0]}, [&](Var i) { return reduce_max(x(i, k), k); });
  const Tensor z = compute("z", shape, [&](Var i, Var j) { return x(i, j) - peak(i); });
  const Tensor e = compute("e", shape, [&](Var i, Var j) { return exp(z(i, j)); });
  const Tensor total = compute("total", {shape[0]}, [&](Var i) { return reduce_sum(e(i, k), k); });
  const Tensor y = compute("y", {shape[0]}, [&](Var i) {
    return log(total(i)) - reduce_sum(e(i, k) * z(i, k), k) / total(i);
  });
  return auto_schedule({x, y}, request.target);
}

// A gated activation, scaled so that the greatest magnitude in each row is 127.
Operator scaled_swiglu(const by_name::Request& request) {
  const Shape& shape = request.shapes[0];
  const Tensor gate = placeholder("gate", shape, f32);
  const Tensor up = placeholder("up", shape, f32);
  const Var k = reduce_axis("k", shape.at(1));
  const Tensor h = compute(
      "h", shape, [&](Var i, Var j) { return gate(i, j) / (1 + exp(-gate(i, j))) * up(i, j); });
  const Tensor scale =
      compute("scale", {shape[0]}, [&](Var i) { return 127 / reduce_max(abs(h(i, k)), k); });
  const Tensor y = compute("y", shape, [&](Var i, Var j) { return h(i, j) * scale(i); });
  return auto_schedule({gate, up, y}, request.target);
}

const by_name::Family family{
    {"cosine_similarity", cosine_similarity},
    {"softmax_entropy", softmax_entropy},
    {"scaled_swiglu", scaled_swiglu},
};

}  // namespace
}  // namespace warpfold::bench
