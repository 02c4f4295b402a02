// A graph's nodes round as they are written, and its norms stay accurate far from zero.
#include <cmath>

#include "tests/onnx/net.h"

namespace warpfold::test {
namespace {

class OnnxRounding : public OnTarget {
 protected:
  std::vector<Array> outputs(const Net& net, const std::vector<Array>& inputs) const {
    return OnnxModel(net.file(), target, {.emulate = true})(inputs);
  }
};

TEST_P(OnnxRounding, EqualProductsCancel) {
  Net net;
  const std::string a = net.input("a", "2");
  const std::string b = net.input("b", "2");
  const std::string p = net.add("Mul", {a, b});
  net.output(net.add("Sub", {p, p}));
  net.output(net.add("Sqrt", {net.add("Sub", {net.add("Mul", {a, a}), net.add("Mul", {b, b})})}));
  const auto y = outputs(net, {floats({2}, {3000.3, 1.7}), floats({2}, {7000.7, 1.7})});
  EXPECT_THAT(y[0], holds({2}, {0, 0}));
  EXPECT_THAT(y[1], holds({2}, {nan, 0}));
}

TEST_P(OnnxRounding, AFeatureThatEqualsItsMeanStandardisesToZero) {
  const Array means = floats({3}, {0.3, 2026, 0.1});
  Net net;
  const std::string x = net.input("x", "1,3");
  const std::string mean = net.constant(means);
  const std::string tiny = net.constant(floats({3}, Values(3, 1e-8)));
  net.output(net.add("Div", {net.add("Sub", {x, mean}), tiny}));
  net.output(
      net.add("BatchNormalization", {x, net.constant(floats({3}, {0.7, 0.7, 0.7})),
                                     net.constant(floats({3}, {0.5, 0.25, 0.125})), mean, tiny}));
  const auto y = outputs(net, {floats({1, 3}, means.values())});
  EXPECT_THAT(y[0], holds({1, 3}, {0, 0, 0}));
  EXPECT_THAT(y[1], holds({1, 3}, {0.5, 0.25, 0.125}));
}

// The mean lies halfway between two floats.
TEST_P(OnnxRounding, NormsIgnoreALargeMean) {
  for (const std::int64_t length : {600, 20'000}) {
    const auto sign = [](std::int64_t i) { return i % 2 == 0 ? -1 : 1; };
    const Array x =
        array({1, 2, length}, f32, [&](auto i) { return 1000003.03125 + 1.03125 * sign(i); });
    Net net(21);
    const std::string in = net.input("x", "1,2," + std::to_string(length));
    const std::string ones = net.constant(floats({2}, {1, 1}));
    const std::string zeros = net.constant(floats({2}, {0, 0}));
    net.output(net.add("LayerNormalization", {in, net.constant(floats({1}, {1}))}));
    net.output(net.add("InstanceNormalization", {in, ones, zeros}));
    net.output(net.add("GroupNormalization", {in, ones, zeros}, {{"num_groups", 1}}));
    net.output(net.add("MeanVarianceNormalization", {in}, {{"axes", Ints{0, 2}}}));
    net.output(net.add(3, "BatchNormalization", {in, ones, zeros, zeros, ones},
                       {{"training_mode", 1}})[0]);
    for (const Array& y : outputs(net, {x})) {
      EXPECT_THAT(y, holds(x.shape(), tabulate(x.size(), sign), 5e-4));
    }
    if (target.is_gpu() && !is_full_run()) break;
  }
}

WARPFOLD_ON_TARGETS(OnnxRounding, true);

}  // namespace
}  // namespace warpfold::test
