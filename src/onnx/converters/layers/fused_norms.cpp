// The layer norms of com.microsoft: after a residual sum, and after embeddings.
#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

/// An input with one element for each of a row's, in the type of `x`. Undefined if it is absent.
Tensor along_rows(const Call& c, std::size_t input, const Tensor& x) {
  return c.has(input) ? c.as(x.type(), c.conform(c.floats(input), {x.shape().back()})) : Tensor();
}

/// The input, the skip and the bias at `bias`, summed in the wide type.
Tensor skip_sum(const Call& c, std::size_t bias) {
  const Tensor x = c.as(wide_type(c.floats(0, 2).type()), c[0]);
  const Tensor skip = c.like(1, c[0]);
  c.stretch(skip, x.shape());
  const Tensor added = along_rows(c, bias, x);
  return c.compute(x.shape(), [&](const Index& i) {
    const Expr sum = x(i) + widen(c.spread(skip, i));
    return c.has(bias) ? sum + added(i.back()) : sum;
  });
}

Values skip_simplified_norm(const Call& c) {
  const Tensor sum = skip_sum(c, 3);
  const Tensors norm = c.apply_all("RMSNormalization", {sum, along_rows(c, 2, sum)}, 2,
                                   {{"epsilon", c.real("epsilon", 1e-12)}});
  const Tensor mean = c.filled(norm[1].shape(), number(f32, 0));
  return {c.as(c[0].type(), norm[0]), mean, norm[1], c.as(c[0].type(), sum)};
}

/// With its scale at the input `scale`, and its shift at the next.
Tensors layer_norm(const Call& c, const Tensor& x, std::size_t scale) {
  return c.apply_all("LayerNormalization",
                     {x, along_rows(c, scale, x), along_rows(c, scale + 1, x)}, 3,
                     {{"epsilon", c.real("epsilon", 1e-12)}});
}

Values skip_norm(const Call& c) {
  const Tensor sum = skip_sum(c, 4);
  const Tensors norm = layer_norm(c, sum, 2);
  return {c.as(c[0].type(), norm[0]), norm[1], norm[2], c.as(c[0].type(), sum)};
}

Values embedding_norm(const Call& c) {
  const Tensor ids = c.indices(0);
  const Tensor words = c.floats_of_rank(2, 2);
  expect(ids.rank() == 2, "its ids must have two axes");
  expect(c.has(1) == c.has(4), "it needs both segment ids and their table, or neither");
  const Expr& width = words.shape()[1];
  const auto table = [&](std::size_t input) {
    return c.like(input, words, {c.floats(input, 1).shape()[0], width});
  };
  const Tensor places = table(3);
  if (c.has(8)) c.stretch(c.indices(8), ids.shape());
  if (!c.has(8)) c.sizes.require(ids.shape()[1] <= places.shape()[0], "it has too few positions");
  const Tensor sum = c.compute(joined(ids.shape(), {width}), [&](const Index& i) {
    const Index token = part(i, 0, 2);
    Expr both = widen(words(ids(token), i[2])) +
                widen(places(c.has(8) ? c.spread(c[8], token) : i[1], i[2]));
    if (!c.has(1)) return both;
    return both + widen(table(4)(c.conform(c.indices(1), ids.shape())(token), i[2]));
  });
  const Tensor mask = c.has(7) ? c.conform(c.indices(7), ids.shape()) : Tensor();
  const Tensor counts = c.compute({ids.shape()[0]}, [&](const Index& i) {
    const Var k = reduce_axis("k", ids.shape()[1]);
    return c.has(7) ? reduce_sum(cast(i32, mask(i[0], k) == 1), k) : number(i32, 0);
  });
  return {c.as(words.type(), layer_norm(c, sum, 5)[0]), counts, c.as(words.type(), sum)};
}

const Family family({
    {"com.microsoft.EmbedLayerNormalization", {1}, 9, "epsilon mask_index_type", embedding_norm},
    {"com.microsoft.SkipLayerNormalization", {1}, 5, "epsilon", skip_norm},
    {"com.microsoft.SkipSimplifiedLayerNormalization", {1}, 4, "epsilon", skip_simplified_norm},
});

}  // namespace
}  // namespace warpfold::graph::onnx
