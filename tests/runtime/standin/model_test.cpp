// Whole models on the stand-in drivers, compiled here or exported.
#include "warpfold/model.h"

#include <dlfcn.h>

#include <cmath>

#include "codegen/external_tool.h"
#include "runtime/arrays/dlpack_codes.h"
#include "tests/runtime/standin/gpus.h"
#include "warpfold/c_types.h"
#include "warpfold/export.h"

namespace warpfold {
namespace {

using runtime::fails_with;
using testing::ElementsAre;

constexpr std::int64_t rows = 4;
constexpr std::int64_t columns = 8;
constexpr std::int64_t classes = 100;

double feature(std::int64_t i) { return std::sin(static_cast<double>(i)); }
double weight(std::int64_t i) { return std::cos(static_cast<double>(3 * i)); }

Array table(std::int64_t height, std::int64_t width, double (*value)(std::int64_t)) {
  std::vector<double> values;
  for (std::int64_t i = 0; i < height * width; ++i) values.push_back(value(i));
  return Array::from_values({height, width}, f32, values);
}

ModelBuilder classifier() {
  ModelBuilder builder;
  const Tensor x = builder.input("x", {rows, columns}, f32);
  const Tensor weights = builder.constant(table(columns, classes, weight));
  builder.output("y", builder.softmax(builder.matmul(x, weights)));
  return builder;
}

auto are_the_probabilities() {
  std::vector<double> expected;
  for (std::int64_t i = 0; i < rows; ++i) {
    double total = 0;
    for (std::int64_t j = 0; j < classes; ++j) {
      double logit = 0;
      for (std::int64_t k = 0; k < columns; ++k)
        logit += feature(i * columns + k) * weight(k * classes + j);
      total += expected.emplace_back(std::exp(logit));
    }
    for (double& value : std::span(expected).last(classes)) value /= total;
  }
  return testing::Pointwise(testing::DoubleNear(1e-6), expected);
}

class ModelOnGpu : public testing::TestWithParam<Gpu> {
 protected:
  std::span<std::byte> workspace_for(const Model& model, const Array& input) {
    arena = Array({static_cast<std::int64_t>(model.memory({{input}}).arena_bytes)}, u8, device);
    return {arena.data<std::byte>(), static_cast<std::size_t>(arena.size())};
  }

  const Target target{GetParam().target()};
  const Device device = GetParam().device;
  const Stream stream{device};
  const Array x = table(rows, columns, feature).to(device);
  const Array column_major = x.permute({1, 0}).to(device).permute({1, 0});
  Array arena;
  std::vector<Array> outputs;
};

TEST_P(ModelOnGpu, ARepeatedRunOnlyQueuesKernelsWhateverItsInputsStrides) {
  const Model model = compile(classifier(), target);
  for (const Array& input : {x, column_major}) {
    model.run({{input}}, outputs, {.stream = stream});
    outputs[0] = Array({rows, classes}, f32, device);
    const standin::Totals before = standin::totals();
    model.run({{input}}, outputs, {.stream = stream});
    EXPECT_EQ(standin::totals(), before);
    EXPECT_THAT(outputs[0].values(), are_the_probabilities());
  }
}

TEST_P(ModelOnGpu, AGraphCapturesARunWithTheCallersWorkspace) {
  const Model model = compile(classifier(), target);
  for (const Array& input : {x, column_major}) {
    const RunOptions options{.stream = stream, .workspace = workspace_for(model, input)};
    outputs = {Array({rows, classes}, f32, device)};
    standin::begin_capture(stream.handle());
    EXPECT_THAT([&] { model.run({{input}}, outputs, {.stream = stream}); },
                fails_with("needs a workspace"));
    model.run({{input}}, outputs, options);
    const std::function<void()> replay = standin::end_capture(stream.handle());
    ASSERT_TRUE(replay);
    replay();
    EXPECT_THAT(outputs[0].values(), are_the_probabilities());
  }
}

TEST_P(ModelOnGpu, AWorkspaceThatHasNoRoomForAnInputsCopyStillServes) {
  const Model model = compile(classifier(), target);
  model.run({{column_major}}, outputs, {.workspace = workspace_for(model, x)});
  EXPECT_THAT(outputs[0].values(), are_the_probabilities());
}

TEST_P(ModelOnGpu, AConjugatedInputGoesThroughTheHostWhichAGraphCannotDo) {
  ModelBuilder builder;
  const Tensor z = builder.input("z", {2}, c64);
  builder.output("y", compute("y", {2}, [&](const Var& i) { return imag(z(i)); }));
  const Model model = compile(builder, target);
  const Array input = Array::from_values({2}, c64, {1, 2, 3, 4}).to(device).conjugate();
  const RunOptions options{.stream = stream, .workspace = workspace_for(model, input)};
  model.run({{input}}, outputs, options);
  EXPECT_THAT(outputs[0].values(), ElementsAre(-2, -4));
  standin::begin_capture(stream.handle());
  EXPECT_THAT([&] { model.run({{input}}, outputs, options); }, fails_with("Pass a row-major"));
  EXPECT_TRUE(standin::end_capture(stream.handle()));
}

TEST_P(ModelOnGpu, InputsOfEveryWidthAndRankAreCopiedIntoOrder) {
  for (const DType type : {boolean, f16, c128}) {
    ModelBuilder builder;
    builder.output("y", builder.input("x", {2, Var("n"), 3}, type));
    std::vector<double> values(type.is_complex() ? 30 : 15);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i % 4);
    const Array base = Array::from_values({3, 5}, type, values).to(device);
    const Array input = base.permute({1, 0}).reverse(0).broadcast({2, 5, 3});
    EXPECT_EQ(compile(builder, target)({input})[0].values(), input.values()) << type.name();
  }
}

TEST_P(ModelOnGpu, ItRunsOnItsInputsDevice) {
  const Model model = compile(classifier(), target);
  EXPECT_TRUE(model.device() == device || GetParam().kind == "nvptx");
  EXPECT_EQ(model({x})[0].device(), device);
  EXPECT_THAT(model.profile({{x}}), testing::Each(testing::Field(&LayerProfile::milliseconds, 1)));
  EXPECT_THAT([&] { model({x.to({})}); }, fails_with("the input x is on cpu"));

  // The PTX for the second device also runs on the first, which is newer.
  if (GetParam().kind != "nvptx") return;
  const Device first{device.kind, 0};
  for (const Device each : {first, device}) {
    const Array y = model({x.to(each)})[0];
    EXPECT_EQ(y.device(), each);
    EXPECT_THAT(y.values(), are_the_probabilities());
  }
}

TEST_P(ModelOnGpu, ASizeIsReadFromTheDeviceWhichAGraphCannotDo) {
  ModelBuilder builder;
  const Tensor given = builder.input("given", {1}, f32);
  const Var count = builder.size_from(compute("count", {}, [&] { return cast(i64, given(0)); }), 8);
  builder.output("y", compute("y", {count}, [&](const Var& i) { return cast(f32, i); }));
  const Model model = compile(builder, target);
  const Array three = Array::from_values({1}, f32, {3}).to(device);
  EXPECT_THAT(model({three})[0].values(), ElementsAre(0, 1, 2));
  standin::begin_capture(stream.handle());
  EXPECT_THAT([&] { model({three}, {.stream = stream}); }, fails_with("must wait for the size"));
  EXPECT_TRUE(standin::end_capture(stream.handle()));
}

TEST_P(ModelOnGpu, AnExportedLibraryRunsItOnAnyStrides) {
  const codegen::ToolFolder folder;
  export_library(folder.path("libdemo.so"), {{"classify", classifier()}}, {target});
  void* const library = dlopen(folder.path("libdemo.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  ASSERT_NE(library, nullptr) << dlerror();
  using Classify = WarpfoldStatus(const DLTensor*, const DLTensor*, const WarpfoldRunOptions*);
  const auto call = [&](const Array& input, const Array& output) {
    const auto describe = [](const Array& array) {
      return DLTensor{array.data(),
                      runtime::dlpack_device(array.device()),
                      2,
                      runtime::dlpack_type(f32),
                      const_cast<std::int64_t*>(array.shape().data()),
                      const_cast<std::int64_t*>(array.strides().data())};
    };
    const std::array tensors{describe(input), describe(output)};
    return reinterpret_cast<Classify*>(dlsym(library, "demo_classify"))(&tensors[0], &tensors[1],
                                                                        nullptr);
  };
  for (const Array& input : {x, column_major}) {
    const Array first({rows, classes}, f32, device);
    const Array second({rows, classes}, f32, device);
    ASSERT_EQ(call(input, first), WARPFOLD_OK);
    const standin::Totals before = standin::totals();
    ASSERT_EQ(call(input, second), WARPFOLD_OK);
    EXPECT_EQ(standin::totals(), before);
    EXPECT_THAT(second.values(), are_the_probabilities());
  }
}

INSTANTIATE_TEST_SUITE_P(Standin, ModelOnGpu, testing::ValuesIn(standin_gpus_and_waves()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfold
