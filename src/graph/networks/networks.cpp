// Turns a built-in network's layers into a model, as any user of the builder would.
#include "graph/networks/networks.h"

#include <fmt/core.h>

#include <map>

#include "graph/indexing.h"
#include "tensor/index.h"

namespace warpfold::graph {
namespace {

using Kind = Layer::Kind;
using Tensors = std::vector<Tensor>;

Tensor add_bias(const std::string& name, const Tensor& x, const Tensor& bias) {
  return compute(name, x.shape(),
                 [&](const Index& i) { return cast(x.type(), x(i) + bias(i[1])); });
}

Tensor flatten(const std::string& name, const Tensor& x) {
  if (x.rank() == 2) return x;
  const std::int64_t side = *x.shape()[2].constant();
  return compute(name, {x.shape()[0], *x.shape()[1].constant() * side * side}, [&](const Index& i) {
    return x(i[0], i[1] / (side * side), i[1] / side % side, i[1] % side);
  });
}

Tensor add_layer(ModelBuilder& model, const std::string& name, const Layer& layer,
                 const Tensors& in) {
  Tensors w;
  for (const Array& weights : layer.weights) w.push_back(model.constant(weights, name));
  const Tensor& x = in[0];
  if ((layer.kind == Kind::conv || layer.kind == Kind::dense) && x.type() != w[0].type())
    w[0] = compute(name, w[0].shape(), [&](const Index& i) { return cast(x.type(), w[0](i)); });
  const std::vector<std::int64_t> size(layer.window.begin(), layer.window.end());
  const std::vector<std::int64_t> pads(layer.padding.begin(), layer.padding.end());
  const Window window{{layer.stride, layer.stride}, {}, pads, pads};
  const auto each = [&](const std::function<Expr(const Index&)>& element) {
    return compute(name, x.shape(), element);
  };
  switch (layer.kind) {
    case Kind::conv: {
      const Tensor y = model.conv(x, w[0], window, layer.groups);
      return w.size() > 1 ? add_bias(name, y, w[1]) : y;
    }
    case Kind::norm: {
      const Tensor gain = compute(name, w[1].shape(), [&](const Index& c) {
        return w[2](c) / sqrt(w[1](c) + norm_epsilon);
      });
      return each([&](const Index& i) {
        return cast(x.type(), (x(i) - w[0](i[1])) * gain(i[1]) + w[3](i[1]));
      });
    }
    case Kind::relu: return each([&](const Index& i) { return max(x(i), 0); });
    case Kind::add: return each([&](const Index& i) { return x(i) + in[1](i); });
    case Kind::max_pool: return model.max_pool(x, size, window, {.ceil_mode = layer.ceil_mode});
    case Kind::avg_pool: return model.avg_pool(x, size, window, {.count_padding = true});
    case Kind::mean: return flatten(name, model.avg_pool(x, {}));
    case Kind::concat:
      return compute(name, {x.shape()[0], layer.channels, layer.side, layer.side},
                     [&](const Index& i) { return concat_element(in, 1, i); });
    case Kind::dense: {
      const Tensor turned = compute(name, {w[0].shape()[1], w[0].shape()[0]},
                                    [&](const Index& i) { return w[0](i[1], i[0]); });
      return add_bias(name, model.matmul(flatten(name, x), turned), w[1]);
    }
    default: return model.softmax(x);
  }
}

}  // namespace

const char* Layer::kind_name() const {
  constexpr std::array names{"image", "conv",   "norm", "relu",  "max_pool", "avg_pool",
                             "add",   "concat", "mean", "dense", "softmax"};
  return names.at(static_cast<std::size_t>(kind));
}

ModelBuilder build_network(const std::vector<Layer>& layers, const Expr& batch, DType type) {
  std::map<Layer::Kind, int> counts;
  ModelBuilder model;
  const Layer& image = layers.at(0);
  Tensors values{model.input("image", {batch, image.channels, image.side, image.side}, type)};
  for (const Layer& layer : std::span(layers).subspan(1)) {
    const std::string name = fmt::format("{}{}", layer.kind_name(), ++counts[layer.kind]);
    Tensors inputs;
    for (const std::size_t input : layer.inputs) inputs.push_back(values.at(input));
    model.label(name);
    values.push_back(add_layer(model, name, layer, inputs));
  }
  model.output("probabilities", values.back());
  return model;
}

}  // namespace warpfold::graph
