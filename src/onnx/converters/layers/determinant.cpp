// Det, by Gaussian elimination with partial pivoting.
#include "onnx/converters.h"
#include "onnx/converters/indexing/ordering.h"

namespace warpfold::graph::onnx {
namespace {

/// From [matrices, n, n], the diagonals of triangular matrices with the same determinants.
Operator eliminate(const Shape& shape, DType type, const Target& target) {
  const Tensor x = placeholder("x", shape, type);
  const Expr& n = shape[1];
  const Tensor diagonal = compute("diagonal", {shape[0], n}, [&](const Var& matrix, const Var& d) {
    const Tensor a =
        compute("a", {n, n}, [&](const Var& i, const Var& j) { return x(matrix, i, j); });
    const auto clear_column = [&](const Var& k) {
      const Tensor best = compute("pivot", {1}, [&](const Var&) {
        const Var i = reduce_axis("i", n);
        return reduce(Reducer::argmax(type), {select(i >= k, abs(a(i, k)), -1), i}, i)[1];
      });
      return Tensors{compute("cleared", {n, n}, [&](const Var& i, const Var& j) {
        const Expr p = clamp(cast(index_type, best(0)), 0, n - 1);
        // Swapping two rows and negating one of them keeps the determinant.
        const auto swapped = [&](const Expr& column) {
          return select(i == k, a(p, column), select(i == p, -a(k, column), a(i, column)));
        };
        const Expr factor = select(a(p, k) == 0, 0, swapped(k) / a(p, k));
        return select(i > k, swapped(j) - factor * a(p, j), swapped(j));
      })};
    };
    return fold({a}, n, clear_column, {a(d, d)})[0];
  });
  return auto_schedule({x, diagonal}, target);
}

Tensor determinant(const Call& c) {
  const Tensor given = c.floats(0, 2);
  const Shape batch = part(given.shape(), 0, given.rank() - 2);
  const std::int64_t n = c.sizes.constant(given.shape().back());
  const Tensor x = c.as(wide_type(given.type()), c.reshape(c.conform(given, joined(batch, {n, n})),
                                                           {element_count(batch), n, n}));
  const Tensor diagonal = placeholder("diagonal", {x.shape()[0], n}, x.type());
  const auto make = [shape = operator_shape(x.shape()), type = x.type()](const Target& target) {
    return eliminate(shape, type, target);
  };
  if (n > 0) c.builder.call("eliminate", make, {x}, {diagonal});
  return c.compute(batch, [&](const Index& i) {
    const Var k = reduce_axis("k", n);
    return cast(given.type(), n > 0 ? reduce_prod(diagonal(flatten(i, batch), k), k) : 1);
  });
}

const Family family({{"Det", {11}, 1, "", determinant}});

}  // namespace
}  // namespace warpfold::graph::onnx
