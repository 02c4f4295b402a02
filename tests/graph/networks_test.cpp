#include "graph/networks/networks.h"

#include "tests/graph/nets.h"

namespace warpfold::test {
namespace {

using graph::Layer;

// What training would change: a normalisation's mean and variance are only recorded.
std::int64_t count_parameters(const std::vector<Layer>& layers) {
  std::int64_t count = 0;
  for (const Layer& layer : layers) {
    for (std::size_t i = layer.kind == Layer::Kind::norm ? 2 : 0; i < layer.weights.size(); ++i) {
      count += layer.weights[i].size();
    }
  }
  return count;
}

// The counts are torchvision's, without Inception's side classifier, and Keras's for MobileNet.
TEST(Networks, HaveTheirPublishedNumbersOfParameters) {
  const std::map<std::string, std::int64_t> published{
      {"resnet-18", 11'689'512},     {"resnet-34", 21'797'672}, {"resnet-50", 25'557'032},
      {"vgg-16", 138'357'544},       {"vgg-19", 143'667'240},   {"densenet-121", 7'978'856},
      {"inception_v3", 23'834'568},  {"mobilenet", 4'231'976},  {"squeezenet_v1.0", 1'248'424},
      {"squeezenet_v1.1", 1'235'496}};
  ASSERT_EQ(graph::network_names().size(), published.size());
  for (const auto& [name, count] : published) {
    EXPECT_EQ(count_parameters(graph::network_layers(name)), count) << name;
  }
  EXPECT_THROW(graph::network_layers("resnet-19"), InputError);
}

class SmallResNet : public OnTarget {};
WARPFOLD_ON_TARGETS(SmallResNet, false);

TEST_P(SmallResNet, GivesTheCpusAnswer) {
  static const ModelBuilder builder =
      graph::build_network(graph::network_layers("resnet-18", {.side = 32, .divisor = 16}), 1);
  static const std::vector<Array> image{noise({1, 3, 32, 32})};
  static const Array expected = compile(builder, "cpu")(image)[0];
  const auto [least, most] = std::ranges::minmax(expected.values());
  ASSERT_GT(most, 2 * least);
  ASSERT_LT(most, 0.9);
  const Model model = compile_for(builder, target);
  expect_close(model(on_device(image, model))[0], expected);
}

}  // namespace
}  // namespace warpfold::test
