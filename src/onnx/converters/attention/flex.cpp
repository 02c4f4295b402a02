// FlexAttention, whose scores and probabilities pass through graphs of its own.
#include "onnx/converters.h"
#include "onnx/converters/control/control.h"
#include "onnx/converters/layers/layers.h"

namespace warpfold::graph::onnx {
namespace {

Tensor modified(const Call& c, const std::string& name, const Tensor& x) {
  if (!c.node.attributes.contains(name)) return x;
  const Values results = convert_graph(c, name, {x});
  expect(results.size() == 1, "its {} must have one output", name);
  const Tensor* y = std::get_if<Tensor>(&results.at(0));
  expect(y != nullptr && y->definition() && y->type() == x.type(), "its {} must give {}", name,
         x.type().name());
  return c.conform(*y, x.shape());
}

Tensor flex_attention(const Call& c) {
  const Tensor q = c.floats_of_rank(0, 4);
  for (const int input : {1, 2}) expect_type(c.floats_of_rank(input, 4), q);
  const Expr& heads = q.shape()[1];
  const Expr& shared_heads = c[1].shape()[1];
  c.sizes.require(shared_heads > 0 && heads % shared_heads == 0,
                  "its heads of keys must divide its heads of queries");
  const std::optional<std::int64_t> precision = c.find<std::int64_t>("softmax_precision");
  const DType real = precision ? element_type(*precision) : wide_type(q.type());
  expect(real.is_float() && !real.is_fp8(), "its softmax_precision must be a float");
  const auto for_each_query = [&](const Tensor& given_heads, DType type) {
    const Tensor x =
        c.conform(given_heads, joined({q.shape()[0], shared_heads}, part(given_heads.shape(), 2)));
    return c.compute(replaced(x.shape(), 1, heads), [&](const Index& i) {
      return cast(type, x(replaced(i, 1, i[1] / (heads / shared_heads))));
    });
  };
  const Tensor keys = c.transpose(for_each_query(c[1], q.type()), {0, 1, 3, 2});
  const Tensor scores = c.map(matmul(c, q, keys, wide_type(q.type())), [&](const Expr& sum) {
    const std::optional<double> scale = c.find<double>("scale");
    return cast(real, scale ? sum * *scale : sum * rsqrt(cast(sum.type(), q.shape()[3])));
  });
  const Tensor weights =
      modified(c, "prob_mod", c.builder.softmax(modified(c, "score_mod", scores)));
  return c.as(q.type(), matmul(c, weights, for_each_query(c[2], real)));
}

const Family family({{"ai.onnx.preview.FlexAttention",
                      {1},
                      3,
                      "prob_mod scale score_mod softmax_precision",
                      flex_attention}});

}  // namespace
}  // namespace warpfold::graph::onnx
