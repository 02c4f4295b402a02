// Convolutions, against plain loops.
#include <cmath>
#include <string>

#include "tests/schedules/operators/convolution/images.h"

namespace warpfold::test {
namespace {

using ops::ConvAlgorithm;
using ops::ConvOptions;
using testing::HasSubstr;

ops::Window window(std::int64_t stride, std::int64_t pad) {
  return {{stride, stride}, {1, 1}, {pad, pad}, {pad, pad}};
}

double pixel(const Position& p) { return scrambled(p); }
double weight(const Position& p) { return scrambled(p, 100); }

struct Layer {
  Sizes output() const {
    Sizes y{x[0], weights[0]};
    const ops::Window& w = options.window;
    for (int d = 0; d < 2; ++d) {
      std::int64_t count = 0;
      while (count * w.strides[d] + (weights[d + 2] - 1) * w.dilations[d] <
             w.pads_before[d] + x[d + 2] + w.pads_after[d]) {
        ++count;
      }
      y.push_back(count);
    }
    return y;
  }

  double sum(const Position& y, double (*input)(const Position&) = pixel) const {
    const ops::Window& w = options.window;
    const std::int64_t first = y[1] / (weights[0] / options.groups) * weights[1];
    double total = 0;
    for (std::int64_t r = 0; r < weights[2]; ++r) {
      for (std::int64_t s = 0; s < weights[3]; ++s) {
        const std::int64_t row = y[2] * w.strides[0] + r * w.dilations[0] - w.pads_before[0];
        const std::int64_t column = y[3] * w.strides[1] + s * w.dilations[1] - w.pads_before[1];
        if (row < 0 || row >= x[2] || column < 0 || column >= x[3]) continue;
        for (std::int64_t c = 0; c < weights[1]; ++c) {
          total += input({y[0], first + c, row, column}) * weight({y[1], c, r, s});
        }
      }
    }
    return total;
  }

  std::vector<Array> inputs() const {
    return {image(x, type, options.input, pixel), image(weights, type, nchw, weight)};
  }
  Values expected() const {
    return image(output(), type, options.output, [&](const Position& p) { return sum(p); })
        .values();
  }
  ConvOptions exact_options() const {
    ConvOptions exact = options;
    if (exact.algorithm == ConvAlgorithm::fastest) exact.algorithm = ConvAlgorithm::direct;
    return exact;
  }
  Operator on(const Target& target) const {
    return ops::conv(shape_of(x), shape_of(weights), type, exact_options(), target);
  }

  Sizes x;
  Sizes weights;
  ConvOptions options;
  DType type = f32;
};

auto close_to(const Values& expected, double share) {
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  return testing::Pointwise(testing::DoubleNear(share * largest), expected);
}

class Convolution : public OnTarget {
 protected:
  // The emulator's checker is on. The plain loops stand in for the reference evaluator.
  Values result(const Operator& op, const std::vector<Array>& inputs) const {
    return checked(op, inputs, {.assemble = false, .compare = is_full_run()})
        .outputs.at(0)
        .values();
  }
  void expect_exact(const Layer& layer) const {
    EXPECT_THAT(result(layer.on(target), layer.inputs()), same_values(layer.expected()))
        << testing::PrintToString(layer.x) << " by " << testing::PrintToString(layer.weights);
  }
  // Most of these tests cost a GPU kernel or two, so by default each GPU takes a share of them.
  bool takes(std::size_t test) const {
    const std::vector<std::string> gpus = target_names(false);
    const std::size_t share = std::min<std::size_t>(gpus.size(), is_full_run() ? 2 : 5);
    return !target.is_gpu() ||
           (std::ranges::find(gpus, GetParam()) - gpus.begin() + test) % share == 0;
  }
  void expect_exact(const std::vector<Layer>& layers) const {
    for (std::size_t i = 0; i < layers.size(); ++i) {
      if (takes(i)) expect_exact(layers[i]);
    }
  }
};
WARPFOLD_ON_TARGETS(Convolution, true);

// Rows of one tile, of two and of many; with strides, dilations, and rows that are all padding.
TEST_P(Convolution, TilesWithinARowSkipThePadding) {
  const auto last = [](const ops::Window& moves) {
    return ops::ConvOptions{.window = moves, .input = nhwc, .output = nhwc};
  };
  expect_exact({
      {{2, 5, 4, 6}, {64, 5, 3, 3}, last(window(1, 1))},
      {{1, 3, 3, 12}, {64, 3, 3, 3}, last(window(1, 1))},
      {{1, 4, 5, 70}, {60, 4, 3, 3}, last(window(2, 1))},
      {{1, 2, 3, 28}, {32, 2, 1, 7}, last({{1, 1}, {1, 1}, {0, 3}, {0, 3}})},
      {{1, 2, 4, 42}, {32, 2, 3, 2}, last({{2, 1}, {2, 3}, {6, 1}, {5, 2}})},
      {{1, 512, 2, 12}, {40, 512, 3, 3}, {.window = window(1, 1), .input = nhwc}},
  });
}

TEST_P(Convolution, MatchesPlainLoopsAtRaggedSizes) {
  const ops::Window uneven{{2, 1}, {2, 3}, {3, 0}, {1, 2}};
  expect_exact({
      {{2, 5, 9, 11}, {7, 5, 3, 2}, {.window = uneven}},
      {{1, 12, 7, 5}, {20, 12, 3, 3}, {.window = window(1, 1), .input = nhwc, .output = nhwc}},
      {{1, 3, 17, 19}, {18, 3, 7, 7}, {.window = window(2, 3), .output = nhwc}},
      {{2, 19, 5, 7}, {33, 19, 1, 1}, {.window = window(2, 0), .input = nhwc}},
      {{1, 17, 13, 11}, {9, 17, 1, 1}, {.window = window(1, 0)}},
      {{1, 9, 4, 9}, {5, 9, 1, 7}, {.window = {{1, 1}, {1, 1}, {0, 3}, {0, 3}}, .output = nhwc}},
      {{1, 10, 15, 15}, {8, 10, 1, 1}, {.window = window(1, 0), .output = nhwc}},
      {{1, 2, 1, 1}, {1, 2, 3, 3}, {.window = window(1, 4)}},
  });
}

// With many filters, each block of pixels copies its own padded windows.
TEST(CpuConvolution, GathersWindowsInPlaceOfAPaddedImage) {
  const Layer layer{{2, 12, 27, 29},
                    {136, 12, 3, 2},
                    {.window = {{2, 2}, {1, 2}, {1, 0}, {2, 1}}, .input = nhwc, .output = nhwc}};
  const Operator op = layer.on("cpu");
  EXPECT_THAT(emit(op, "cpu", Format::ir), testing::Not(HasSubstr("kernel image")));
  const std::vector<Array> inputs = layer.inputs();
  const Array y({2, 14, 14, 136}, f32);
  compile(op, "cpu")(inputs[0], inputs[1], y);
  EXPECT_THAT(y.values(), same_values(layer.expected()));
}

TEST_P(Convolution, TakesGroups) {
  const auto grouped = [](std::int64_t groups, std::int64_t stride, ops::Layout layout) {
    return ConvOptions{
        .window = window(stride, 1), .groups = groups, .input = layout, .output = layout};
  };
  expect_exact({
      {{2, 20, 9, 17}, {20, 1, 3, 3}, grouped(20, 1, nhwc)},
      {{1, 5, 12, 23}, {5, 1, 5, 5}, grouped(5, 2, nchw)},
      {{1, 3, 6, 7}, {9, 1, 3, 3}, grouped(3, 1, nhwc)},
      {{2, 6, 5, 6}, {36, 2, 3, 3}, grouped(3, 1, nchw)},
      {{1, 10, 7, 7}, {34, 5, 2, 3}, grouped(2, 2, nhwc)},
  });
}

TEST_P(Convolution, RoundsNarrowTypesOnce) {
  std::vector<Layer> layers;
  for (const DType type : {f16, bf16, f64}) {
    layers.push_back({{1, 72, 4, 5},
                      {8, 72, 3, 3},
                      {.window = window(1, 1), .input = nhwc, .output = nhwc},
                      type});
    layers.push_back({{1, 8, 5, 5}, {8, 1, 3, 3}, {.window = window(2, 1), .groups = 8}, type});
  }
  expect_exact(layers);
}

TEST_P(Convolution, TakesEmptySizes) {
  const ConvOptions padded{.window = window(1, 1)};
  for (const Layer& layer : std::vector<Layer>{{{0, 3, 5, 5}, {4, 3, 3, 3}, padded},
                                               {{1, 0, 5, 5}, {4, 0, 3, 3}, padded},
                                               {{1, 3, 5, 5}, {0, 3, 3, 3}, padded},
                                               {{1, 3, 0, 5}, {4, 3, 1, 1}, padded},
                                               {{1, 3, 2, 5}, {4, 3, 5, 5}, padded}}) {
    expect_exact(layer);
  }
}

TEST_P(Convolution, TakesRunTimeSizes) {
  const Layer layer{
      {3, 8, 6, 9}, {12, 8, 3, 3}, {.window = window(2, 1), .input = nhwc, .output = nhwc}};
  const Var n("n");
  const Var c("c");
  const Var h("h");
  const Var w("w");
  const std::vector<std::pair<Shape, Shape>> shapes{
      {{n, 8, 6, 9}, shape_of(layer.weights)},
      {{n, 8, h, w}, shape_of(layer.weights)},
      {{n, c, h, w}, {Var("k"), c, Var("r"), Var("s")}}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    if (!takes(i)) continue;
    const Operator op = ops::conv(shapes[i].first, shapes[i].second, f32, layer.options, target);
    EXPECT_THAT(result(op, layer.inputs()), same_values(layer.expected())) << i;
  }
}

TEST_P(Convolution, TakesRunTimeSizesWithoutPadding) {
  const Layer layer{{1, 3, 6, 9}, {16, 3, 3, 3}, {.window = window(1, 0)}};
  const Operator op =
      ops::conv({1, 3, Var("h"), Var("w")}, shape_of(layer.weights), f32, layer.options, target);
  EXPECT_THAT(result(op, layer.inputs()), same_values(layer.expected()));
}

TEST_P(Convolution, TakesAnImageThatIsEmptyAtRunTime) {
  for (const std::int64_t pad : {0, 1}) {
    if (pad > 0 && !takes(3)) continue;
    const Layer layer{{1, 8, 0, 5}, {8, 8, 1, 1}, {.window = {{3, 2}, {1, 1}, {pad, 1}, {0, 0}}}};
    const Operator op =
        ops::conv({1, 8, Var("h"), Var("w")}, shape_of(layer.weights), f32, layer.options, target);
    EXPECT_THAT(result(op, layer.inputs()), same_values(layer.expected()));
  }
}

TEST_P(Convolution, TakesOneOrThreeSpatialAxes) {
  const auto counting = [](const Sizes& shape) {
    return array(shape, f32, [](auto i) { return i + 1; });
  };
  const Operator line =
      ops::conv({1, 1, 4}, {1, 1, 2}, f32, {.window = {.pads_after = {1}}}, target);
  EXPECT_THAT(result(line, {counting({1, 1, 4}), counting({1, 1, 2})}), same_values({5, 8, 11, 4}));
  const Operator cube = ops::conv({1, 1, 2, 2, 2}, {1, 1, 2, 1, 2}, f32, {}, target);
  EXPECT_THAT(result(cube, {counting({1, 1, 2, 2, 2}), counting({1, 1, 2, 1, 2})}),
              same_values({44, 64}));
}

TEST_P(Convolution, FusesAPrologueAndAnEpilogueOverPackedWeights) {
  // The padding stays 0, though the prologue would turn a 0 into something else.
  const auto lifted = [](const Position& p) { return std::max(pixel(p) + scrambled({p[1]}), 0.0); };
  std::size_t test = 0;
  for (const std::int64_t taps : {1, 3}) {
    for (const ConvAlgorithm algorithm : {ConvAlgorithm::direct, ConvAlgorithm::winograd}) {
      const bool winograd = algorithm == ConvAlgorithm::winograd;
      if ((winograd && (target.is_gpu() || taps == 1)) || !takes(test++)) continue;
      Layer layer{
          {2, 12, 7, 9},
          {20, 12, taps, taps},
          {.window = window(1, taps / 2), .input = nhwc, .output = nhwc, .algorithm = algorithm}};
      const Tensor shift = placeholder("shift", {12}, f32);
      const Tensor residual = placeholder("residual", {2, 7, 9, 20}, f32);
      layer.options.prologue = {
          {shift}, [&](const Expr& x, const auto& i) { return max(x + shift(i[1]), 0); }};
      layer.options.epilogue = {{residual}, [&](const Expr& y, const auto& i) {
                                  return max(y + residual(ops::in_layout(i, nhwc)), -5);
                                }};
      const ops::Prepacked both = ops::prepacked_conv(shape_of(layer.x), shape_of(layer.weights),
                                                      f32, layer.options, target);
      std::vector<Array> inputs = layer.inputs();
      inputs[1] = checked(both.pack, {inputs[1]}).outputs.at(0);
      inputs.push_back(array({12}, f32, [](std::int64_t c) { return scrambled({c}); }));
      inputs.push_back(image(layer.output(), f32, nhwc, weight));
      const Array expected = image(layer.output(), f32, nhwc, [&](const Position& p) {
        return std::max(layer.sum(p, lifted) + weight(p), -5.0);
      });
      EXPECT_THAT(result(both.run, inputs), close_to(expected.values(), winograd ? 2e-5 : 0));
    }
  }
}

TEST_P(Convolution, WritesIntoASliceOfWiderChannels) {
  const Layer layer{
      {1, 4, 3, 5}, {8, 4, 1, 1}, {.window = window(1, 0), .input = nhwc, .output = nhwc}};
  const Operator op = layer.on(target);
  const Sizes strides{3 * 5 * 12, 5 * 12, 12, 1};
  for (Variant variant : op.variants()) {
    variant.schedule.assume_strides(variant.parameters.back().tensor, shape_of(strides));
  }
  const Array wide({1, 3, 5, 12}, f32);
  std::vector<Array> arguments = layer.inputs();
  arguments.push_back(Array::view(wide.data<float>() + 4, {1, 3, 5, 8}, f32, {}, strides));
  EXPECT_THAT(result(op, arguments), same_values(layer.expected()));
  arguments.back() = Array({1, 3, 5, 8}, f32);
  EXPECT_THROW(result(op, arguments), InputError);
}

Values on_cpu(const Operator& op, std::vector<Array> arguments) {
  const Kernel kernel = compile(op, "cpu", {.verify = true});
  const std::vector<Argument> inputs(arguments.begin(), arguments.end());
  arguments.push_back(kernel.allocate_outputs(inputs).at(0));
  kernel.run(std::vector<Argument>(arguments.begin(), arguments.end()));
  return arguments.back().values();
}

TEST(Winograd, StaysWithinItsTolerance) {
  const auto options = [](std::int64_t pad, ops::Layout layout, std::int64_t stride = 1) {
    return ConvOptions{.window = window(stride, pad),
                       .input = layout,
                       .output = layout,
                       .algorithm = ConvAlgorithm::winograd};
  };
  // Between them: one block and many, and tails on every axis.
  for (const Layer& layer :
       std::vector<Layer>{{{1, 32, 47, 95}, {16, 32, 3, 3}, options(1, nhwc)},
                          {{2, 19, 11, 7}, {21, 19, 3, 3}, options(1, nchw)},
                          {{1, 16, 4, 5}, {40, 16, 3, 3}, options(0, nhwc)},
                          {{1, 24, 13, 14}, {16, 24, 5, 2}, options(2, nhwc)},
                          {{1, 16, 9, 17}, {8, 16, 1, 7}, options(3, nhwc)},
                          {{1, 3, 1, 1}, {2, 3, 3, 3}, options(1, nchw)},
                          {{2, 3, 23, 30}, {18, 3, 7, 7}, options(3, nchw, 2)},
                          {{1, 2, 20, 17}, {8, 2, 8, 5}, options(1, nhwc, 3)},
                          {{1, 9, 8, 8}, {9, 9, 3, 3}, options(1, nhwc), f64}}) {
    EXPECT_THAT(on_cpu(layer.on("cpu"), layer.inputs()),
                close_to(layer.expected(), layer.type == f64 ? 1e-13 : 2e-5))
        << testing::PrintToString(layer.x) << " by " << testing::PrintToString(layer.weights);
  }
}

// A row of two outputs leaves one patch to choose, with a point more than there are taps.
TEST(Winograd, IsRightForEachNumberOfPoints) {
  for (std::int64_t taps = 2; taps <= 7; ++taps) {
    const Layer layer{{1, 8, 1, taps + 1},
                      {8, 8, 1, taps},
                      {.window = window(1, 0), .input = nhwc, .algorithm = ConvAlgorithm::winograd},
                      f64};
    EXPECT_THAT(on_cpu(layer.on("cpu"), layer.inputs()), close_to(layer.expected(), 1e-13)) << taps;
  }
}

TEST(Winograd, TakesRunTimeSizesAndNarrowTypes) {
  Layer layer{{},
              {16, 16, 3, 3},
              {.window = window(1, 1), .input = nhwc, .algorithm = ConvAlgorithm::winograd},
              f16};
  const Operator op = ops::conv({Var("n"), 16, Var("h"), Var("w")}, shape_of(layer.weights), f16,
                                layer.options, "cpu");
  for (const Sizes& x : {Sizes{3, 16, 8, 7}, {1, 16, 1, 45}, {1, 16, 0, 3}}) {
    layer.x = x;
    EXPECT_THAT(on_cpu(op, layer.inputs()), close_to(layer.expected(), 2e-5));
  }
}

TEST(ConvolutionInput, IsRefusedWithItsReason) {
  const auto problem = [](const Shape& x, const Shape& weights, const ConvOptions& options = {},
                          DType type = f32) -> std::string {
    try {
      ops::conv(x, weights, type, options, "cpu");
    } catch (const InputError& error) {
      return error.what();
    }
    return "";
  };
  const Shape x{1, 4, 8, 8};
  const Shape weights{6, 4, 3, 3};
  EXPECT_THAT(problem({4, 8, 8}, weights), HasSubstr("3 and 4 axes"));
  EXPECT_THAT(problem(x, {6, 3, 3, 3}), HasSubstr("x has 4 channels"));
  EXPECT_THAT(problem(x, {6, 1, 3, 3}, {.groups = 4}), HasSubstr("6 filters among 4 groups"));
  EXPECT_THAT(problem(x, weights, {.groups = 0}), HasSubstr("0 groups"));
  EXPECT_THAT(problem(x, {6, 4, 0, 3}), HasSubstr("window sizes of conv must be from 1"));
  EXPECT_THAT(problem(x, weights, {.window = window(0, 0)}), HasSubstr("strides of conv"));
  EXPECT_THAT(problem(x, weights, {.window = window(1, -1)}), HasSubstr("pads of conv"));
  EXPECT_THAT(problem(x, weights, {.window = {.strides = {1}}}), HasSubstr("2 spatial axes"));
  EXPECT_THAT(problem(x, weights, {}, i64), HasSubstr("not i64"));
  EXPECT_THAT(
      problem(x, weights, {.window = {.dilations = {2, 2}}, .algorithm = ConvAlgorithm::winograd}),
      HasSubstr("Winograd needs"));
}

}  // namespace
}  // namespace warpfold::test
