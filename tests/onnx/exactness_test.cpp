// Nodes round once, integers keep their values, and a NaN goes only where it is read.
#include <cmath>

#include "tests/onnx/net.h"

namespace warpfold::test {
namespace {

Array filled(const Ints& shape, DType type, double value) {
  return array(shape, type, [=](auto) { return value; });
}

Array halves(const Ints& shape, const Values& values) {
  return Array::from_values(shape, f16, values);
}

/// Integers that a double cannot hold.
Array longs(const Ints& shape, const Ints& values) {
  Array result(shape, i64);
  std::ranges::copy(values, result.data<std::int64_t>());
  return result;
}

class OnnxExactness : public OnTarget {
 protected:
  Array node(const std::string& op, const std::vector<Array>& inputs,
             const Net::Attributes& attributes = {}, int opset = 23) const {
    return run_node(target, opset, op, inputs, attributes);
  }

  Array resized(const Array& x, std::int64_t size, const Net::Attributes& attributes) const {
    return node("Resize", {x, {}, {}, longs({1}, {size})}, attributes);
  }
};

TEST_P(OnnxExactness, AProductOfHalvesIsScaledBeforeItIsRounded) {
  const Array a = filled({1, 4}, f16, 200);
  const Array b = filled({4, 1}, f16, 100);
  EXPECT_THAT(node("Gemm", {a, b}, {{"alpha", 0.125}}), holds({1, 1}, {10000}));
  EXPECT_THAT(node("Einsum", {a, b, halves({1}, {0.125})}, {{"equation", "ij,jk,k->i"}}),
              holds({1}, {10000}));
}

TEST_P(OnnxExactness, AConvolutionOfHalvesAddsItsBiasBeforeItIsRounded) {
  const Array x = filled({1, 4, 1, 1}, f16, 200);
  const Array bias = halves({1}, {-60000});
  EXPECT_THAT(node("Conv", {x, filled({1, 4, 1, 1}, f16, 100), bias}),
              holds({1, 1, 1, 1}, {20000}));
  EXPECT_THAT(node("ConvTranspose", {x, filled({4, 1, 1, 1}, f16, 100), bias}),
              holds({1, 1, 1, 1}, {20000}));
}

TEST_P(OnnxExactness, AProductOfHalvesAndItsBiasAreOneKernel) {
  Net net;
  net.output(net.add("Gemm", {net.input("x", "2,8", f16), net.constant(counting({8, 4}, f16)),
                              net.constant(counting({4}, f16))}));
  EXPECT_EQ(compile(net.file().import(), target, {.emulate = true}).kernels(), 1);
}

TEST_P(OnnxExactness, ALossOfHalvesIsWeightedBeforeItIsRounded) {
  EXPECT_THAT(node("SoftmaxCrossEntropyLoss",
                   {halves({1, 2}, {40000, -40000}), ints({1}, {1}), halves({2}, {1, 0.125})},
                   {{"reduction", "sum"}}),
              holds({}, {10000}));
}

TEST_P(OnnxExactness, AttentionKeepsTheScoresOfHalvesInF32) {
  const Array v = array({1, 1, 2, 4}, f16, [](auto i) { return i < 4 ? 1 : 3; });
  EXPECT_THAT(node("Attention", {filled({1, 1, 1, 4}, f16, 4), filled({1, 1, 2, 4}, f16, -4), v,
                                 filled({1, 2}, f16, -65504)}),
              holds({1, 1, 1, 4}, Values(4, 2)));
}

TEST_P(OnnxExactness, AKeyOrAValueThatNoQuerySeesReachesNoOutput) {
  const Array q = floats({1, 1, 2, 1}, {0, 0});
  const Array k = floats({1, 1, 3, 1}, {0, 0, nan});
  const Array v = floats({1, 1, 3, 1}, {1, 3, nan});
  const auto average = holds({1, 1, 2, 1}, {2, 2}, 1e-5);
  EXPECT_THAT(node("Attention", {q, k, v, floats({1, 3}, {0, 0, -inf})}), average);
  EXPECT_THAT(node("Attention", {q, k, v, filled({2, 2}, boolean, 1)}, {}, 24), average);
  EXPECT_THAT(node("Attention", {q, k, v}, {{"is_causal", 1}}), holds({1, 1, 2, 1}, {1, 2}, 1e-5));
}

TEST_P(OnnxExactness, ResizeFindsItsTiesExactly) {
  EXPECT_THAT(resized(counting({28}), 2, {{"nearest_mode", "round_prefer_ceil"}}),
              holds({2}, {7, 21}));
  EXPECT_THAT(resized(counting({28}), 2, {}), holds({2}, {6, 20}));
}

TEST_P(OnnxExactness, ResizeLeavesOutCellsOfNoWeight) {
  const auto stretched = [&](const std::string& mode, const Values& values) {
    return resized(floats({3}, values), 5,
                   {{"mode", mode}, {"coordinate_transformation_mode", "align_corners"}});
  };
  EXPECT_THAT(stretched("linear", {1, 3, inf}), holds({5}, {1, 2, 3, inf, inf}));
  EXPECT_THAT(stretched("cubic", {1, nan, 3}), holds({5}, {1, nan, nan, nan, 3}));
}

TEST_P(OnnxExactness, ResizeRoundsAndSaturatesIntegers) {
  const Array x = Array::from_values({2}, u8, {0, 255});
  EXPECT_THAT(resized(x, 4, {{"mode", "linear"}}), holds({4}, {0, 64, 191, 255}));
  EXPECT_THAT(resized(x, 4, {{"mode", "cubic"}}), holds({4}, {0, 58, 197, 255}));
}

TEST_P(OnnxExactness, NanIsTheLastOfTheSmallest) {
  EXPECT_THAT(node("TopK", {floats({4}, {3, nan, 1, 2}), ints({1}, {2})}, {{"largest", 0}}),
              holds({2}, {1, 2}));
}

TEST_P(OnnxExactness, AnIntegerExponentKeepsItsParity) {
  constexpr std::int64_t odd = (1 << 24) + 1;
  EXPECT_THAT(node("Pow", {floats({4}, {-1, -1, -1, -0.0}),
                           longs({4}, {odd, odd + 1, (odd << 32) + 1, -odd})}),
              holds({4}, {-1, 1, -1, -inf}));
}

TEST_P(OnnxExactness, WholeAttributesKeepIntegersExact) {
  constexpr std::int64_t large = (std::int64_t{1} << 60) + 1;
  const Array x = longs({1, 1}, {large});
  const Array one = longs({1, 1}, {1});
  EXPECT_EQ(*node("Gemm", {x, one, one}, {{"alpha", 2.0}, {"beta", -1.0}}).data<std::int64_t>(),
            2 * large - 1);
  EXPECT_EQ(*node("Shrink", {x}, {{"bias", 3.0}}).data<std::int64_t>(), large - 3);
}

TEST_P(OnnxExactness, ZeroPointsOfAProductMayHaveAxes) {
  const Array a = filled({2, 2, 3}, u8, 10);
  const Array b = filled({3, 2}, u8, 5);
  EXPECT_THAT(node("MatMulInteger", {a, b, counting({2, 2, 1}, u8), counting({1, 2}, u8)}),
              holds({2, 2, 2}, {150, 120, 135, 108, 120, 96, 105, 84}));
}

TEST_P(OnnxExactness, AQuantisedConvolutionSumsInIntegers) {
  // The sum is odd, and too large for f32.
  const Array x = filled({1, 301, 1, 1}, u8, 255);
  EXPECT_THAT(node("ConvInteger", {x, x}), holds({1, 1, 1, 1}, {301 * 255 * 255}));
  const Array one = floats({}, {1});
  const Array zero = filled({}, u8, 0);
  EXPECT_THAT(node("QLinearConv",
                   {x, one, zero, x, one, zero, one, zero, filled({1}, i32, 7 - 301 * 255 * 255)}),
              holds({1, 1, 1, 1}, {7}));
}

WARPFOLD_ON_TARGETS(OnnxExactness, true);

}  // namespace
}  // namespace warpfold::test
