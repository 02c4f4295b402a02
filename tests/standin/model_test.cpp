// Whole models on the stand-in drivers.
#include "warpfold/model.h"

#include "tests/standin/gpus.h"

namespace warpfold {
namespace {

using testing::ElementsAre;

class ModelOnGpu : public testing::TestWithParam<Gpu> {
 protected:
  ModelOnGpu() {
    standin::on_launch([this](const standin::Launch& launch) { launches.push_back(launch); });
  }
  ~ModelOnGpu() override { standin::on_launch(nullptr); }

  ModelBuilder builder;
  const Target target{GetParam().kind + ":" + GetParam().arch};
  const Device device = GetParam().device;
  const Tensor x = builder.input("x", {4, 8}, f32);
  const std::vector<Array> inputs{Array({4, 8}, f32, device)};
  std::vector<Array> outputs;
  std::vector<standin::Launch> launches;
};

TEST_P(ModelOnGpu, ARunOnlyQueuesKernelsAndCanBeCaptured) {
  const Tensor weights = builder.constant(Array::from_values({8, 8}, f32, std::vector(64, 1.0)));
  builder.output("y", builder.softmax(builder.matmul(x, weights)));
  const Model model = compile(builder, target);
  const Stream stream(device);
  model.run(inputs, outputs, {.stream = stream});
  const standin::Counts after_one = standin::counts();
  model.run(inputs, outputs, {.stream = stream});
  EXPECT_EQ(standin::counts(), after_one);
  EXPECT_TRUE(launches.empty()) << "a run does not wait";
  stream.synchronize();
  ASSERT_EQ(launches.size(), 4);
  EXPECT_EQ(launches[0].arguments.at(2), launches[1].arguments.at(0));
  EXPECT_EQ(launches[1].arguments.at(1), reinterpret_cast<std::int64_t>(outputs[0].data()));

  const Array arena({static_cast<std::int64_t>(model.memory(inputs).arena_bytes)}, u8, device);
  const RunOptions options{
      stream, 0, {arena.data<std::byte>(), arena.data<std::byte>() + arena.size()}};
  synchronize(device);
  launches.clear();
  standin::begin_capture(stream.handle());
  EXPECT_THROW(model.run(inputs, outputs, {.stream = stream}), InputError);
  model.run(inputs, outputs, options);
  const std::function<void()> replay = standin::end_capture(stream.handle());
  ASSERT_TRUE(replay);
  replay();
  stream.synchronize();
  ASSERT_EQ(launches.size(), 2);
  EXPECT_EQ(launches[1].arguments.at(0), reinterpret_cast<std::int64_t>(arena.data()));
}

TEST_P(ModelOnGpu, ASizeIsReadFromTheDevice) {
  const Var count = builder.size_from(compute("count", {}, [&] { return cast(i64, x(0, 0)); }), 8);
  builder.output("y", compute("y", {count}, [&](const Var& i) { return cast(f32, i); }));
  const Model model = compile(builder, target);
  standin::on_launch([&](const standin::Launch& launch) {
    if (launches.empty()) *reinterpret_cast<std::int64_t*>(launch.arguments.at(1)) = 5;
    launches.push_back(launch);
  });
  model.run(inputs, outputs);
  EXPECT_EQ(launches.size(), 1);
  EXPECT_THAT(outputs[0].shape(), ElementsAre(5));
  synchronize(device);
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(ModelOnGpu);
INSTANTIATE_TEST_SUITE_P(Standin, ModelOnGpu, testing::ValuesIn(standin_gpus()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfold
