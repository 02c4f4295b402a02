// Ownership and stream order of DLPack tensors on GPUs.
#include "tests/runtime/standin/gpus.h"
#include "tests/schedules/operators/views/producer.h"
#include "warpfold/views.h"

namespace warpfold {
namespace {

using runtime::fails_with;

constexpr const char* fill_text = R"(warpfold ir 1
program fill
output x: f32[1024]
kernel fill grid(8) threads(128) {
  x[block_x * 128 + thread_x] = 3.0
})";

class Handovers : public testing::TestWithParam<Gpu> {
 protected:
  Handovers() {
    standin::on_launch([this](const standin::Launch&) { ++launches; });
  }
  ~Handovers() override {
    synchronize(device);
    standin::on_launch(nullptr);
    EXPECT_EQ(standin::counts().stale_uses, stale_before);
  }

  Array zeros() const {
    return Array::from_values({1024}, f32, std::vector<double>(1024)).to(device);
  }

  DLManagedTensor* produced(const Array& memory, std::function<void()> on_release) const {
    return test::produce<DLManagedTensor>(
        memory.data(), 1024, {cuda ? kDLCUDA : kDLROCM, device.index}, std::move(on_release));
  }

  /// What a kernel on `stream` finds in the array, if that stream runs ahead of all others.
  double sum_on(const Stream& stream, const Array& array) {
    sum.run({{array, result}}, {.stream = stream});
    stream.synchronize();
    return result.values()[0];
  }

  /// Each stream of another library's, with its code.
  std::vector<std::pair<Stream, std::int64_t>> their_streams() const {
    const Stream real(device);
    std::vector<std::pair<Stream, std::int64_t>> streams{
        {real, reinterpret_cast<std::int64_t>(real.handle())},
        {Stream(device, nullptr), cuda ? 1 : 0}};
    if (cuda) streams.emplace_back(Stream(device, reinterpret_cast<void*>(2)), 2);
    return streams;
  }

  const Device device = GetParam().device;
  const bool cuda = device.kind == Device::Kind::cuda;
  const Target target{GetParam().target()};
  const int stale_before = standin::counts().stale_uses;
  const Kernel fill = compile(Operator::from_ir(fill_text), target);
  const Kernel sum = [&] {
    const Var k = reduce_axis("k", 1024);
    const Tensor x = placeholder("x", {1024}, f32);
    const Tensor y = compute("sum", {}, [&] { return reduce_sum(x(k), k); });
    return compile(Schedule({y}), {x, y}, target);
  }();
  const Array result{{}, f32, device};
  int launches = 0;
};
INSTANTIATE_TEST_SUITE_P(StandIn, Handovers, testing::ValuesIn(standin_gpus()),
                         testing::PrintToStringParamName());

TEST_P(Handovers, TheDeleterWaitsForQueuedKernels) {
  const Array memory = zeros();
  const Stream stream(device);
  std::vector<int> launches_at_release;
  Array imported = from_dlpack(produced(memory, [&] { launches_at_release.push_back(launches); }));
  EXPECT_EQ(imported.device(), device);
  fill.run({{imported}}, {.stream = stream});
  EXPECT_EQ(launches, 0);
  imported = {};
  EXPECT_THAT(launches_at_release, testing::ElementsAre(1));
}

TEST_P(Handovers, AnExportLivesUntilTheConsumerLetsGo) {
  const int before = standin::counts().allocations;
  DLManagedTensorVersioned* const tensor = to_dlpack_versioned(zeros());
  EXPECT_EQ(tensor->dl_tensor.device.device_type, cuda ? kDLCUDA : kDLROCM);
  EXPECT_EQ(tensor->dl_tensor.device.device_id, device.index);
  fill(tensor->dl_tensor);
  EXPECT_EQ(standin::counts().allocations, before + 1);
  tensor->deleter(tensor);
  EXPECT_EQ(launches, 1);
  EXPECT_EQ(standin::counts().allocations, before);
}

TEST_P(Handovers, TheConsumersStreamWaitsForOurs) {
  for (const auto& [theirs, code] : their_streams()) {
    const Stream ours(device);
    const Array x = zeros();
    fill.run({{x}}, {.stream = ours});
    const int before = launches;
    const Array taken = from_dlpack(to_dlpack(x, {ours, code}));
    EXPECT_EQ(launches, before) << "the host does not wait";
    EXPECT_EQ(sum_on(theirs, taken), 3072) << code;
  }
}

TEST_P(Handovers, OurStreamWaitsForTheProducers) {
  for (const auto& [theirs, their_code] : their_streams()) {
    for (const auto& [ours, code] : their_streams()) {
      EXPECT_EQ(dlpack_stream_code(device, ours), code);
      const Array x = zeros();
      fill.run({{x}}, {.stream = theirs});
      const Array taken =
          from_dlpack(to_dlpack_versioned(x, {theirs, dlpack_stream_code(device, ours)}));
      EXPECT_EQ(sum_on(ours, taken), 3072) << their_code << " to " << code;
    }
  }
}

TEST_P(Handovers, NoCodeMeansTheDefaultStreamAndMinusOneNoWait) {
  const Stream ours(device);
  const Stream standard(device, nullptr);
  const Array x = zeros();
  fill.run({{x}}, {.stream = ours});
  EXPECT_EQ(sum_on(standard, from_dlpack(to_dlpack(x, {ours, -1}))), 0);
  const Array y = zeros();
  fill.run({{y}}, {.stream = ours});
  EXPECT_EQ(sum_on(standard, from_dlpack(to_dlpack(y, {ours}))), 3072);
}

TEST_P(Handovers, RefusesCodesThatTheVendorLacks) {
  for (const int code : cuda ? std::vector{0, -2} : std::vector{1, 2, -2}) {
    EXPECT_THAT([&] { to_dlpack(result, {.consumer = code}); }, fails_with("is no stream code"));
  }
}

TEST_P(Handovers, AMapIsCompiledForTheDeviceOfItsViews) {
  const Array x = zeros();
  const Array y = zeros();
  const Stream stream(device);
  map_into(y, {x.reverse(0)}, [](Expr a) { return a + 1; }, {.stream = stream});
  EXPECT_EQ(launches, 0);
  stream.synchronize();
  EXPECT_EQ(launches, 1);
  EXPECT_THAT(y.values(), testing::Each(1));
}

}  // namespace
}  // namespace warpfold
