// What ONNX's own node tests leave out: older and newer opsets, edges, and accuracy.
#include <cmath>

#include "tests/onnx/net.h"

namespace warpfold::test {
namespace {

Array on_cpu(int opset, const std::string& op, const std::vector<Array>& inputs,
             const Net::Attributes& attributes = {}) {
  return run_node("cpu", opset, op, inputs, attributes);
}

using OnnxOperators = OnTarget;

TEST_P(OnnxOperators, SoftmaxRowsDependOnTheOpset) {
  const Array zeros = floats({1, 2, 3}, Values(6));
  const auto all = [](double value) { return holds({1, 2, 3}, Values(6, value), 1e-6 * value); };
  EXPECT_THAT(run_node(target, 11, "Softmax", {zeros}), all(1.0 / 6));
  EXPECT_THAT(run_node(target, 13, "Softmax", {zeros}), all(1.0 / 3));
  EXPECT_THAT(run_node(target, 13, "Softmax", {zeros}, {{"axis", 1}}),
              holds({1, 2, 3}, Values(6, 0.5)));
}

TEST_P(OnnxOperators, AnAverageCountsThePaddingButNotTheOverhang) {
  const auto pool = [&](int count_padding) {
    return run_node(target, 19, "AveragePool", {floats({1, 1, 6}, {2, 4, 6, 8, 10, 12})},
                    {{"kernel_shape", Ints{3}},
                     {"strides", Ints{2}},
                     {"pads", Ints{1, 1}},
                     {"ceil_mode", 1},
                     {"count_include_pad", count_padding}});
  };
  EXPECT_THAT(pool(1), holds({1, 1, 4}, {2, 6, 10, 6}));
  EXPECT_THAT(pool(0), holds({1, 1, 4}, {3, 6, 10, 12}));
}

TEST_P(OnnxOperators, GatherCountsNegativeIndicesFromTheEndOnce) {
  const Array data = floats({4}, {10, 20, 30, 40});
  for (const bool constant : {false, true}) {
    const auto gather = [&](const Values& values) {
      const Array indices = ints({std::ssize(values)}, values);
      if (!constant) return run_node(target, 13, "Gather", {data, indices});
      Net net(13);
      net.output(net.add("Gather", {net.input("x", "4"), net.constant(indices)}));
      return first_output(net, target, {data});
    };
    EXPECT_THAT(gather({-1, -4, 2}), holds({3}, {40, 10, 30}));
    for (const Values& wrong : {Values{-5}, {4}, {0, -5, 1}, {0, 4, 1}}) {
      EXPECT_THAT([&] { gather(wrong); },
                  testing::ThrowsMessage<Error>(testing::HasSubstr("out of range")));
    }
  }
}

TEST_P(OnnxOperators, AnEmptyNameIsAnAbsentInput) {
  const Array x = floats({2, 2}, {1, 2, 3, 4});
  EXPECT_THAT(run_node(target, 13, "ReduceSum", {x, {}}), holds({1, 1}, {10}));
  EXPECT_THAT(run_node(target, 13, "ReduceSum", {x, {}}, {{"noop_with_empty_axes", 1}}),
              holds({2, 2}, {1, 2, 3, 4}));
  EXPECT_THAT(run_node(target, 13, "Clip", {x, {}, floats({}, {2.5})}),
              holds({2, 2}, {1, 2, 2.5, 2.5}));
}

WARPFOLD_ON_TARGETS(OnnxOperators, true);

TEST(OnnxMath, IsAccurateOverTheWholeRange) {
  using Function = double (*)(double);
  const std::map<std::string, Function> functions{
      {"Acos", std::acos},
      {"Acosh", std::acosh},
      {"Asin", std::asin},
      {"Asinh", std::asinh},
      {"Atan", std::atan},
      {"Atanh", std::atanh},
      {"Cosh", std::cosh},
      {"Sinh", std::sinh},
      {"Expm1", std::expm1},
      {"Log1p", std::log1p},
      {"Softplus", [](double x) { return x > 40 ? x : std::log1p(std::exp(x)); }}};
  Values points{0, nan};
  for (const double x :
       {1e-30, 1e-7, 0.01, 0.4, 0.9999, 1.0, 1.0001, 3.0, 25.0, 80.0, 1e12, 1e30, inf}) {
    points.insert(points.end(), {x, -x});
  }
  for (const auto& [op, function] : functions) {
    for (const DType type : {f32, f64}) {
      const Array x = Array::from_values({std::ssize(points)}, type, points);
      const Values actual = on_cpu(29, op, {x}).values();
      for (std::size_t i = 0; i < points.size(); ++i) {
        const double wanted = function(x.values()[i]);
        const double error = (type == f32 ? 1e-6 : 2e-15) * std::abs(wanted);
        EXPECT_THAT(actual[i],
                    testing::NanSensitiveDoubleNear(wanted, std::isfinite(error) ? error : 0))
            << op << " of " << type.name() << " " << points[i];
      }
    }
  }
}

TEST(OnnxMath, RemaindersAreExact) {
  for (const DType type : {f32, f64}) {
    const Array a = Array::from_values({7}, type, {1e30, -3e38, 5.5, 1, inf, 7, 0.3});
    const Array b = Array::from_values({7}, type, {3, 1e-30, -2, inf, 2, 0, 0.1});
    EXPECT_THAT(
        on_cpu(13, "Mod", {a, b}, {{"fmod", 1}}),
        holds({7}, tabulate(7, [&](auto i) { return std::fmod(a.values()[i], b.values()[i]); })));
  }
  EXPECT_THAT(on_cpu(28, "Mod", {floats({2}, {5.5, -5.5}), floats({2}, {-2, 2})}),
              holds({2}, {-0.5, 0.5}));
}

TEST(OnnxMath, IntegersDivideTowardZeroAndRaiseExactly) {
  EXPECT_THAT(on_cpu(14, "Div", {ints({2}, {-7, 7}), ints({2}, {2, -2})}), holds({2}, {-3, -3}));
  const Array powers = on_cpu(15, "Pow", {ints({4}, {3, -1, 2, -1}), ints({4}, {39, 101, -1, -2})});
  EXPECT_THAT(Ints(powers.data<std::int64_t>(), powers.data<std::int64_t>() + 4),
              testing::ElementsAre(4052555153018976267, -1, 0, 1));
  EXPECT_THAT(on_cpu(28, "BitShift", {ints({3}, {-8, -8, 8}), ints({3}, {1, 64, -1})},
                     {{"direction", "RIGHT"}}),
              holds({3}, {-4, -1, 0}));
}

TEST(OnnxOpsets, ListsThatWereAttributesStillWork) {
  const Array x = counting({2, 3});
  EXPECT_THAT(on_cpu(9, "Slice", {x}, {{"starts", Ints{1}}, {"ends", Ints{9}}, {"axes", Ints{1}}}),
              holds({2, 2}, {1, 2, 4, 5}));
  EXPECT_THAT(on_cpu(9, "Pad", {x}, {{"pads", Ints{0, 1, -1, 0}}, {"value", 7.0}}),
              holds({1, 4}, {7, 0, 1, 2}));
  EXPECT_THAT(on_cpu(9, "Clip", {x}, {{"min", 2.0}}), holds({2, 3}, {2, 2, 2, 3, 4, 5}));
  EXPECT_THAT(on_cpu(11, "Unsqueeze", {x}, {{"axes", Ints{-1, 0}}}),
              holds({1, 2, 3, 1}, x.values()));
  EXPECT_THAT(on_cpu(18, "ReduceMax", {x, ints({1}, {0})}, {{"keepdims", 0}}),
              holds({3}, {3, 4, 5}));
}

TEST(OnnxOpsets, NewerFormsWork) {
  EXPECT_THAT(on_cpu(19, "Pad", {counting({1, 3}), ints({2}, {4, 1}), {}, ints({1}, {-1})},
                     {{"mode", "wrap"}}),
              holds({1, 8}, {2, 0, 1, 2, 0, 1, 2, 0}));
  EXPECT_THAT(
      on_cpu(18, "ScatterND", {counting({3}), ints({3, 1}, {-1, 0, 0}), floats({3}, {1, 9, 4})},
             {{"reduction", "max"}}),
      holds({3}, {9, 1, 2}));
  EXPECT_THAT(on_cpu(20, "Gelu", {floats({2}, {1, -2})}),
              holds({2}, {0.8413447, -0.0455003}, 1e-6));
  EXPECT_THAT(on_cpu(21, "GroupNormalization",
                     {floats({1, 4, 1}, {1, 3, 10, 6}), floats({4}, {1, 2, 3, 4}), counting({4})},
                     {{"num_groups", 2}, {"epsilon", 0.0}}),
              holds({1, 4, 1}, {-1, 3, 5, -1}, 1e-6));
  EXPECT_THAT(on_cpu(23, "RMSNormalization", {floats({2}, {1, 7}), floats({2}, {5, 10})}),
              holds({2}, {1, 14}, 1e-4));
}

TEST(OnnxOpsets, AScatterAveragesTheOldValueWithItsUpdates) {
  EXPECT_THAT(on_cpu(29, "ScatterElements",
                     {ints({3}, {1, -2, 7}), ints({3}, {0, 1, 0}), ints({3}, {2, -5, 6})},
                     {{"reduction", "mean"}}),
              holds({3}, {3, -4, 7}));
}

TEST(OnnxAttention, SharesHeadsAndHonoursMasks) {
  // The keys are equal, so a query averages the values that it may see.
  const Array q = counting({1, 2, 2, 1});
  const Array k = floats({1, 1, 2, 1}, {1, 1});
  const Array v = floats({1, 1, 2, 1}, {2, 6});
  EXPECT_THAT(on_cpu(23, "Attention", {q, k, v}, {{"is_causal", 1}}),
              holds({1, 2, 2, 1}, {2, 4, 2, 4}, 1e-4));
  EXPECT_THAT(on_cpu(23, "Attention", {q, k, v, Array::from_values({2, 2}, boolean, {0, 1, 0, 0})}),
              holds({1, 2, 2, 1}, {6, 0, 6, 0}, 1e-4));
}

TEST(OnnxAttention, HalfScoresMayComeFromProductsThatAreTooLarge) {
  // The products are 102,400 and 102,528, so the scores are 12,800 and 12,816.
  const Array q = array({1, 1, 1, 64}, f16, [](auto) { return 32; });
  const Array k = array({1, 1, 2, 64}, f16, [](auto i) { return i == 64 ? 54 : 50; });
  const Array v = Array::from_values({1, 1, 2, 1}, f16, {2, 6});
  EXPECT_THAT(on_cpu(23, "Attention", {q, k, v}), holds({1, 1, 1, 1}, {6}));
  EXPECT_THAT(on_cpu(23, "Attention", {q, k, v}, {{"scale", -0.2}}), holds({1, 1, 1, 1}, {2}));
}

TEST(OnnxAttention, RotatesPairs) {
  const std::vector inputs{floats({1, 1, 1, 4}, {1, 2, 3, 4}), floats({2, 2}, {1, 1, 0, -1}),
                           floats({2, 2}, {0, 0, 1, 0}), ints({1, 1}, {1})};
  EXPECT_THAT(on_cpu(23, "RotaryEmbedding", inputs), holds({1, 1, 1, 4}, {-3, -2, 1, -4}));
  EXPECT_THAT(on_cpu(23, "RotaryEmbedding", inputs, {{"interleaved", 1}}),
              holds({1, 1, 1, 4}, {-2, 1, -3, -4}));
}

TEST(OnnxDivision, ByConstantsOfEachChannelIsExactWhereItIsRounded) {
  // In f32, each of these times its reciprocal is less than 1.
  const Values sizes{41, 47, 55, 61};
  Net net;
  const std::string x = net.input("x", "1,4");
  const std::string by = net.constant(floats({4}, sizes));
  const std::string quotient = net.add("Div", {x, by});
  net.output(quotient).output(net.add("Floor", {quotient}));
  net.output(net.add("Floor", {net.add("Div", {net.add("Add", {x, by}), by})}));
  net.output(net.add("QuantizeLinear", {net.input("halves", "1,4"), by}));
  const std::vector<Array> y = OnnxModel(
      net.file(), "cpu")({floats({1, 4}, sizes), floats({1, 4}, {61.5, 70.5, 82.5, 91.5})});
  EXPECT_THAT(y[1], holds({1, 4}, {1, 1, 1, 1}));
  EXPECT_THAT(y[2], holds({1, 4}, {2, 2, 2, 2}));
  EXPECT_THAT(y[3], holds({1, 4}, {2, 2, 2, 2}));
}

TEST(OnnxEinsum, ContractsSeveralOperands) {
  const Array a = counting({2, 3});
  const Array b = counting({3, 2});
  // a b is [[10, 13], [28, 40]].
  EXPECT_THAT(on_cpu(12, "Einsum", {a, b, floats({2}, {1, 2})}, {{"equation", "ij,jk,k->ki"}}),
              holds({2, 2}, {10, 28, 26, 80}));
  EXPECT_THAT(on_cpu(12, "Einsum", {a, b}, {{"equation", "ij,ji"}}), holds({}, {50}));
  EXPECT_THAT(on_cpu(12, "Einsum", {a, counting({3})}, {{"equation", "...i, ...i -> ..."}}),
              holds({2}, {5, 14}));
  EXPECT_THAT([&] { on_cpu(12, "Einsum", {a}, {{"equation", "ij->k"}}); }, refuses("(Einsum)"));
}

TEST(OnnxSequences, AreResolvedWhileImporting) {
  Net net;
  const std::string rows = net.add("SplitToSequence", {net.input("x", "3,n")}, {{"keepdims", 0}});
  const auto row = [&](double i) {
    return net.add("SequenceAt", {rows, net.constant(ints({}, {i}))});
  };
  net.output(net.add("ConcatFromSequence", {net.add("SequenceConstruct", {row(-1), row(0)})},
                     {{"axis", 1}, {"new_axis", 1}}));
  EXPECT_THAT(OnnxModel(net.file(), "cpu")({counting({3, 2})}).at(0), holds({2, 2}, {4, 0, 5, 1}));
}

}  // namespace
}  // namespace warpfold::test
