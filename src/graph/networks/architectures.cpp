// The layers of each built-in network, as its paper gives them.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>

#include "graph/networks/networks.h"

namespace warpfold::graph {
namespace {

using Kind = Layer::Kind;
using Pair = Layer::Pair;
using Id = std::size_t;
using Count = std::int64_t;

constexpr Count classes = 1000;
constexpr bool same = true;  // Padded so that the image keeps its size.
constexpr bool valid = false;

class Stack {
 public:
  explicit Stack(Shrink shrink) : shrink_(shrink) {}

  std::vector<Layer> layers;

  Id image(Count side) { return add({.channels = 3, .side = shrink_.side ? shrink_.side : side}); }

  Id conv(Id x, Count filters, Pair window, Count stride = 1, bool padded = same) {
    Layer layer = sliding(Kind::conv, x, window, stride, padded);
    layer.channels = narrowed(filters);
    layer.weights = {kernel({layer.channels, layers[x].channels, window[0], window[1]})};
    return add(layer);
  }
  Id depthwise(Id x, Count stride) {
    Layer layer = sliding(Kind::conv, x, {3, 3}, stride, same);
    layer.groups = layer.channels;
    layer.weights = {kernel({layer.channels, 1, 3, 3})};
    return add(layer);
  }
  Id biased(Id conv) {
    layers[conv].weights.push_back(random({layers[conv].channels}, 0, 0.1F));
    return conv;
  }
  /// A scale below 1 keeps a deep sum of branches from growing.
  Id norm(Id x, float scale = 1) {
    Layer layer = like(Kind::norm, {x});
    for (const auto& [centre, spread] :
         {std::pair(0.F, 0.1F), {1, 0.2F}, {scale, 0.1F}, {0, 0.1F}}) {
      layer.weights.push_back(random({layer.channels}, centre, spread));
    }
    return add(layer);
  }
  Id relu(Id x) { return add(like(Kind::relu, {x})); }
  Id unit(Id x, Count filters, Pair window, Count stride = 1, bool padded = same) {
    return relu(norm(conv(x, filters, window, stride, padded)));
  }
  Id pool(Kind kind, Id x, Count size, Count stride, bool padded, bool ceil_mode = false) {
    return add(sliding(kind, x, {size, size}, stride, padded, ceil_mode));
  }
  Id sum(Id a, Id b) { return add(like(Kind::add, {a, b})); }
  Id concat(const std::vector<Id>& parts) {
    Layer layer = like(Kind::concat, parts);
    layer.channels = 0;
    for (const Id part : parts) layer.channels += layers[part].channels;
    return add(layer);
  }
  Id mean(Id x) { return add({Kind::mean, {x}, layers[x].channels, 1}); }
  Id dense(Id x, Count outputs) {
    Layer layer{Kind::dense, {x}, narrowed(outputs), 1};
    layer.weights = {
        kernel({layer.channels, layers[x].channels * layers[x].side * layers[x].side})};
    return biased(add(layer));
  }
  void softmax(Id x) { add(like(Kind::softmax, {x})); }
  void classify(Id x) { softmax(dense(mean(x), classes)); }

 private:
  Id add(Layer layer) {
    if (layer.side < 1) throw InputError("the image is too small for this network");
    layers.push_back(std::move(layer));
    return layers.size() - 1;
  }

  Count narrowed(Count channels) const { return std::max<Count>(channels / shrink_.divisor, 1); }

  Layer like(Kind kind, const std::vector<Id>& inputs) const {
    return {kind, inputs, layers[inputs[0]].channels, layers[inputs[0]].side};
  }

  Layer sliding(Kind kind, Id x, Pair window, Count stride, bool padded, bool ceil = false) const {
    Layer layer = like(kind, {x});
    layer.window = window;
    layer.padding = padded ? Pair{window[0] / 2, window[1] / 2} : Pair{0, 0};
    layer.stride = stride;
    layer.ceil_mode = ceil;
    const Count room = layer.side + 2 * layer.padding[0] - window[0];
    layer.side = room < 0 ? 0 : (room + (ceil ? stride - 1 : 0)) / stride + 1;
    return layer;
  }

  // Evenly spread. The standard library's distributions differ between its versions.
  Array random(const std::vector<Count>& shape, float centre, float spread) {
    Array array(shape, f32);
    for (float& value : std::span(array.data<float>(), array.size())) {
      state_ = state_ * 6364136223846793005U + 1442695040888963407U;
      value =
          centre + spread * 0x1p-31F * static_cast<float>(static_cast<std::int32_t>(state_ >> 32));
    }
    return array;
  }

  // With the variance that keeps a signal's size through a ReLU.
  Array kernel(const std::vector<Count>& shape) {
    float inputs = 1;
    for (const Count size : std::span(shape).subspan(1)) inputs *= static_cast<float>(size);
    return random(shape, 0, std::sqrt(6 / inputs));
  }

  Shrink shrink_;
  std::uint64_t state_ = 0;
};

Id resnet_stem(Stack& s) {
  return s.pool(Kind::max_pool, s.unit(s.image(224), 64, {7, 7}, 2), 3, 2, same);
}

void resnet(Stack& s, const std::vector<int>& depths, bool bottleneck) {
  Id x = resnet_stem(s);
  for (std::size_t stage = 0; stage < depths.size(); ++stage) {
    const Count width = Count{64} << stage;
    const Count out = bottleneck ? 4 * width : width;
    for (int block = 0; block < depths[stage]; ++block) {
      const Count stride = block == 0 && stage > 0 ? 2 : 1;
      Id y = s.unit(bottleneck ? s.unit(x, width, {1, 1}) : x, width, {3, 3}, stride);
      y = s.norm(s.conv(y, out, bottleneck ? Pair{1, 1} : Pair{3, 3}), 0.25F);
      if (block == 0 && (stage > 0 || bottleneck)) x = s.norm(s.conv(x, out, {1, 1}, stride), 0.7F);
      x = s.relu(s.sum(x, y));
    }
  }
  s.classify(x);
}

void vgg(Stack& s, const std::vector<int>& depths) {
  Id x = s.image(224);
  for (std::size_t stage = 0; stage < depths.size(); ++stage) {
    for (int i = 0; i < depths[stage]; ++i) {
      x = s.relu(s.biased(s.conv(x, std::min(64 << stage, 512), {3, 3})));
    }
    x = s.pool(Kind::max_pool, x, 2, 2, valid);
  }
  s.softmax(s.dense(s.relu(s.dense(s.relu(s.dense(x, 4096)), 4096)), classes));
}

void densenet121(Stack& s) {
  constexpr Count growth = 32;
  Id x = resnet_stem(s);
  Count channels = 64;
  for (const int depth : {6, 12, 24, 16}) {
    if (depth != 6) {
      channels /= 2;
      x = s.pool(Kind::avg_pool, s.conv(s.relu(s.norm(x)), channels, {1, 1}), 2, 2, valid);
    }
    for (int i = 0; i < depth; ++i, channels += growth) {
      x = s.concat({x, s.conv(s.unit(s.relu(s.norm(x)), 4 * growth, {1, 1}), growth, {3, 3})});
    }
  }
  s.classify(s.relu(s.norm(x)));
}

void inception_v3(Stack& s) {
  struct Unit {
    Count filters;
    Pair window{1, 1};
  };
  const auto chain = [&](Id x, const std::vector<Unit>& units) {
    for (const Unit& unit : units) x = s.unit(x, unit.filters, unit.window);
    return x;
  };
  const auto averaged = [&](Id x, Count filters) {
    return s.unit(s.pool(Kind::avg_pool, x, 3, 1, same), filters, {1, 1});
  };
  const auto halved = [&](Id x, Count filters) { return s.unit(x, filters, {3, 3}, 2, valid); };
  const auto pooled = [&](Id x) { return s.pool(Kind::max_pool, x, 3, 2, valid); };
  const auto forked = [&](Id x) {
    return s.concat({s.unit(x, 384, {1, 3}), s.unit(x, 384, {3, 1})});
  };
  constexpr Pair square{3, 3};
  constexpr Pair row{1, 7};
  constexpr Pair column{7, 1};

  Id x = pooled(s.unit(s.unit(halved(s.image(299), 32), 32, square, 1, valid), 64, square));
  x = pooled(s.unit(s.unit(x, 80, {1, 1}), 192, square, 1, valid));
  for (const Count from_pool : {32, 64, 64}) {
    x = s.concat({chain(x, {{64}}), chain(x, {{48}, {64, {5, 5}}}),
                  chain(x, {{64}, {96, square}, {96, square}}), averaged(x, from_pool)});
  }
  x = s.concat({halved(x, 384), halved(chain(x, {{64}, {96, square}}), 96), pooled(x)});
  for (const Count c : {128, 160, 160, 192}) {
    x = s.concat({chain(x, {{192}}), chain(x, {{c}, {c, row}, {192, column}}),
                  chain(x, {{c}, {c, column}, {c, row}, {c, column}, {192, row}}),
                  averaged(x, 192)});
  }
  x = s.concat({halved(chain(x, {{192}}), 320),
                halved(chain(x, {{192}, {192, row}, {192, column}}), 192), pooled(x)});
  for (int i = 0; i < 2; ++i) {
    x = s.concat({chain(x, {{320}}), forked(chain(x, {{384}})),
                  forked(chain(x, {{448}, {384, square}})), averaged(x, 192)});
  }
  s.classify(x);
}

void mobilenet(Stack& s) {
  Count width = 32;
  Id x = s.unit(s.image(224), width, {3, 3}, 2);
  for (const Count next : {64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024}) {
    x = s.unit(s.relu(s.norm(s.depthwise(x, next > width && width > 32 ? 2 : 1))), next, {1, 1});
    width = next;
  }
  s.classify(x);
}

// The versions differ in their first layer, and in which fire modules follow a pool.
void squeezenet(Stack& s, Count filters, Count window, const std::vector<int>& pooled) {
  const auto unit = [&](Id x, Count count, Count size, Count stride = 1) {
    return s.relu(s.biased(s.conv(x, count, {size, size}, stride, stride == 1)));
  };
  Id x = unit(s.image(224), filters, window, 2);
  for (int fire = 0; fire < 8; ++fire) {
    if (std::ranges::count(pooled, fire) != 0) x = s.pool(Kind::max_pool, x, 3, 2, valid, true);
    const Count squeezed = 16 + fire / 2 * 16;
    x = unit(x, squeezed, 1);
    x = s.concat({unit(x, 4 * squeezed, 1), unit(x, 4 * squeezed, 3)});
  }
  s.softmax(s.mean(unit(x, classes, 1)));
}

using Architecture = std::pair<std::string, std::function<void(Stack&)>>;

const std::vector<Architecture>& architectures() {
  static const std::vector<Architecture> all{
      {"resnet-18", [](Stack& s) { resnet(s, {2, 2, 2, 2}, false); }},
      {"resnet-34", [](Stack& s) { resnet(s, {3, 4, 6, 3}, false); }},
      {"resnet-50", [](Stack& s) { resnet(s, {3, 4, 6, 3}, true); }},
      {"vgg-16", [](Stack& s) { vgg(s, {2, 2, 3, 3, 3}); }},
      {"vgg-19", [](Stack& s) { vgg(s, {2, 2, 4, 4, 4}); }},
      {"densenet-121", densenet121},
      {"inception_v3", inception_v3},
      {"mobilenet", mobilenet},
      {"squeezenet_v1.0", [](Stack& s) { squeezenet(s, 96, 7, {0, 3, 7}); }},
      {"squeezenet_v1.1", [](Stack& s) { squeezenet(s, 64, 3, {0, 2, 4}); }}};
  return all;
}

}  // namespace

std::vector<std::string> network_names() {
  std::vector<std::string> names;
  for (const Architecture& architecture : architectures()) names.push_back(architecture.first);
  return names;
}

std::vector<Layer> network_layers(const std::string& name, Shrink shrink) {
  const auto found = std::ranges::find(architectures(), name, &Architecture::first);
  if (found == architectures().end()) {
    throw InputError(fmt::format("there is no network '{}'. Choose one of {}", name,
                                 fmt::join(network_names(), ", ")));
  }
  Stack stack(shrink);
  found->second(stack);
  return std::move(stack.layers);
}

}  // namespace warpfold::graph
