// Really compiled kernels, launched through the public API on the stand-in drivers.
#include <thread>

#include "tests/runtime/standin/gpus.h"
#include "tests/support/environment.h"
#include "warpfold/check.h"
#include "warpfold/ops/products.h"
#include "warpfold/ops/softmax.h"

namespace warpfold {
namespace {

using runtime::fails_with;
using testing::AllOf;
using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

/// y = factor * x + 1, by way of the workspace. A negative product sets the error word.
constexpr const char* affine_text = R"(warpfold ir 1
program affine
input x: f32[n]
scalar factor: f32
output y: f32[n]
temporary t: f32[n]
error_word error: i32[1]
kernel multiply grid((n + 127) / 128) threads(128) {
  let i = block_x * 128 + thread_x
  t[i if i < n] = x[i if i < n] * factor
}
kernel add grid((n + 127) / 128) threads(128) {
  let i = block_x * 128 + thread_x
  y[i if i < n] = t[i if i < n] + 1.0
  error[0 if t[i if i < n] < 0.0] = 1
})";

class OnGpu : public testing::TestWithParam<Gpu> {
 protected:
  OnGpu() {
    standin::on_launch([this](const standin::Launch& launch) { launches.push_back(launch); });
  }
  ~OnGpu() override {
    x = y = {};
    affine = {};
    standin::on_launch(nullptr);
    EXPECT_EQ(standin::counts(), before);
    EXPECT_EQ(standin::current_context(vendor), context_before);
  }

  Array filled(std::int64_t n, double value) const {
    return Array::from_values({n}, f32, std::vector(n, value)).to(device);
  }
  Kernel compiled() const { return compile(Operator::from_ir(affine_text), target); }

  const Device device = GetParam().device;
  const Device other_device{device.kind, 1 - device.index};
  const standin::Vendor vendor = GetParam().vendor();
  const Target target{GetParam().target()};
  standin::Counts before = standin::counts();
  const int context_before = standin::current_context(vendor);
  std::vector<standin::Launch> launches;
  Kernel affine = compiled();
  Array x = filled(300, 2);
  Array y = filled(300, 0);
};

// On an H100 this takes tensor maps and more shared memory than a launch gets unasked.
TEST_P(OnGpu, AProductRunsOnTheMatrixUnitOfThePresentChip) {
  const Target present(GetParam().arch == "sm_90" ? "cuda" : GetParam().target());
  EXPECT_EQ(present.name() == "cuda:sm_90a", GetParam().arch == "sm_90");
  const Kernel product = compile(ops::matmul({{72, 264}, {264, 80}, f16}, present), present);
  const auto halves = [&](std::int64_t rows, std::int64_t columns, double value) {
    return Array::from_values({rows, columns}, f16, std::vector(rows * columns, value)).to(device);
  };
  const Array c = halves(72, 80, 0);
  product(halves(72, 264, 0.5), halves(264, 80, 3), c);
  EXPECT_THAT(c.to({}).values(), Each(396));
}

TEST_P(OnGpu, ALongRowIsReadByOneLaunchOnlyWhereThereAreClusters) {
  constexpr int columns = 1 << 16;
  const Array row = Array::from_values({1, columns}, f32, std::vector(columns, 2.0)).to(device);
  const Array result({1, columns}, f32, device);
  compile(ops::softmax({1, columns}, f32, 1, target), target)(row, result);
  EXPECT_THAT(result.to({}).values(), Each(testing::DoubleNear(1.0 / columns, 1e-9)));
  EXPECT_EQ(launches.size() == 1, GetParam().arch == "sm_90");
}

TEST_P(OnGpu, ResultsFlowThroughTwoLaunchesOnTheCallersStream) {
  const Stream stream(device);
  affine.run({{x, 3, y}}, {.stream = stream});
  EXPECT_TRUE(launches.empty()) << "a call does not wait";
  stream.synchronize();
  ASSERT_EQ(launches.size(), 2);
  EXPECT_EQ(launches[1].stream, stream.handle());
  EXPECT_EQ(launches[1].context, standin::primary_context(vendor, device.index));
  EXPECT_THAT(y.values(), Each(7));
}

TEST_P(OnGpu, SoftmaxLoadsWithTheArgumentsThatItsBinariesDeclare) {
  const Kernel softmax = compile(ops::softmax({Var("rows"), 1000}, f16, -1, target), target);
  const Array in({37, 1000}, f16, device);
  const Array out = softmax.allocate_outputs({{in}})[0];
  softmax(in, out);
  Stream().synchronize();
  ASSERT_EQ(launches.size(), 1);
  EXPECT_THAT(launches[0].arguments, ElementsAre(reinterpret_cast<std::int64_t>(in.data()),
                                                 reinterpret_cast<std::int64_t>(out.data()), 37));
}

TEST_P(OnGpu, ATargetWithoutAnArchIsTheFirstDevice) {
  const Target present(GetParam().kind);
  EXPECT_THAT(present.name(), HasSubstr(devices(device.kind)[0].arch));
  EXPECT_TRUE(present.has_device());
}

TEST_P(OnGpu, CopiesViewsAndBetweenDevices) {
  const Array base = Array::from_values({2, 3}, i16, {0, 1, 2, 3, 4, 5}).to(device);
  const Array mirror = Array::view(base.data<std::int16_t>() + 2, {2, 3}, i16, device, {3, -1});
  EXPECT_THAT(mirror.to(other_device).values(), ElementsAre(2, 1, 0, 5, 4, 3));
  EXPECT_THAT(base.to(other_device).to(device).values(), ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST_P(OnGpu, EventsTimeWhatLiesBetweenThem) {
  const Stream stream(device);
  Event start(device);
  Event end(device);
  EXPECT_THAT([&] { end.milliseconds_since(start); }, fails_with<Error>("must be recorded"));
  affine.run({{x, 3, y}}, {.stream = stream});
  start.record(stream);
  x.copy_from(y, stream);
  end.record(stream);
  EXPECT_TRUE(launches.empty());
  EXPECT_EQ(end.milliseconds_since(start), 1) << "the stand-in's clock counts operations";
  EXPECT_THAT(x.values(), Each(7));
}

TEST_P(OnGpu, RespectsTheCallersContext) {
  for (const int index : {device.index, other_device.index}) {
    const int callers = standin::enter_context(vendor, index);
    affine(x, 3, y);
    synchronize(device);
    EXPECT_EQ(launches.back().context,
              index == device.index ? callers : standin::primary_context(vendor, device.index));
    EXPECT_EQ(standin::current_context(vendor), callers);
    standin::leave_context(vendor);
  }
}

TEST_P(OnGpu, WhatIsDroppedOutlivesItsQueuedWork) {
  const Stream stream(device);
  compiled().run({{filled(300, 5), 2, y}}, {.stream = stream});
  affine.run({{filled(300, 5), 2, x}}, {.stream = stream});
  EXPECT_THAT(y.values(), Each(11));
  EXPECT_THAT(x.values(), Each(11));
}

TEST_P(OnGpu, AnIndexOutOfRangeIsRaisedOnceAtTheNextSynchronisation) {
  affine(x, -1, y);
  EXPECT_THAT([&] { synchronize(device); }, fails_with("index out of range"));
  affine(x, 1, y);
  EXPECT_THAT(y.values(), Each(3));
}

TEST_P(OnGpu, AnIndexOutOfRangeIsRaisedByTheNextCallWhichNamesTheKernel) {
  compiled()(x, -1, y);  // Dropping the kernel waits for it.
  launches.clear();
  EXPECT_THAT([&] { affine(x, 1, y); }, fails_with("affine met an index out of range in an earl"));
  synchronize(device);
  EXPECT_TRUE(launches.empty());
}

TEST_P(OnGpu, StreamsNeverMeetInAWorkspaceAndFewWorkspacesAreKept) {
  std::vector<Stream> streams;
  std::vector<Array> outputs;
  for (int i = 0; i < 20; ++i) {
    streams.emplace_back(device);
    outputs.push_back(filled(300, 0));
  }
  const int allocations = standin::counts().allocations;
  for (int i = 0; i < 20; ++i) affine.run({{x, i, outputs[i]}}, {.stream = streams[i]});
  EXPECT_LE(standin::counts().allocations - allocations, 8);
  for (int i = 0; i < 20; ++i) EXPECT_THAT(outputs[i].values(), Each(2 * i + 1));
}

TEST_P(OnGpu, ConcurrentCallersShareOneModule) {
  std::vector<std::vector<double>> results(8);
  std::vector<std::jthread> callers;
  for (int t = 0; t < 8; ++t) {
    callers.emplace_back([&, t] {
      const Array out({300}, f32, device);
      const Stream stream = t % 2 == 0 ? Stream() : Stream(device);
      for (int i = 0; i < 10; ++i) affine.run({{x, t, out}}, {.stream = stream});
      results[t] = out.values();
    });
  }
  callers.clear();
  for (int t = 0; t < 8; ++t) EXPECT_EQ(results[t], std::vector<double>(300, 2 * t + 1));
  EXPECT_EQ(standin::counts().modules, before.modules + 1);
}

TEST_P(OnGpu, AGraphCapturesALoadedKernelWithTheCallersWorkspace) {
  const Stream stream(device);
  const Array memory({static_cast<std::int64_t>(affine.workspace_bytes({{x, 3, y}}))}, u8, device);
  const RunOptions options{.stream = {device, stream.handle()},
                           .workspace = std::span(memory.data<std::byte>(), memory.size())};

  standin::begin_capture(stream.handle());
  EXPECT_THAT([&] { affine.run({{x, 3, y}}, options); }, fails_with("Call Kernel::load"));
  EXPECT_TRUE(standin::end_capture(stream.handle()));

  affine.load(device);
  standin::begin_capture(stream.handle());
  EXPECT_THAT([&] { affine.run({{x, 3, y}}, {.stream = stream}); },
              fails_with("needs a workspace"));
  affine.run({{x, 3, y}}, options);
  affine.run({{y, 1, x}}, options);
  const auto replay = standin::end_capture(stream.handle());
  ASSERT_TRUE(replay);
  EXPECT_THAT(x.values(), Each(2));
  affine = {};
  ++before.modules;  // Its code stays loaded for the graph.
  replay();
  replay();
  EXPECT_THAT(x.values(), Each(26));

  standin::begin_capture(stream.handle());
  EXPECT_THAT([&] { Array({1}, f32, device); }, fails_with<Error>("cannot allocate"));
  EXPECT_FALSE(standin::end_capture(stream.handle()));
}

TEST_P(OnGpu, MistakesAndLimitsGetOneClearError) {
  EXPECT_THAT([&] { affine(x.to({}), 1, y); }, fails_with("x of affine is on cpu"));
  EXPECT_THAT([&] { affine(x, 1, y.to(other_device)); }, fails_with("Move them to one device"));
  EXPECT_THAT([&] { affine.run({{x, 1, y}}, {.stream = Stream(other_device)}); },
              fails_with("the stream is on " + other_device.name()));
  EXPECT_THAT([&] { Array({1}, f32, {device.kind, 2}); }, fails_with("there is no device"));
  EXPECT_THAT([&] { Array({1LL << 40}, f32, device); }, fails_with<Error>("is out of memory"));
  const std::string other_arch = devices(device.kind)[other_device.index].arch;
  if (GetParam().kind != "nvptx") {  // Its PTX may run on the later chip.
    EXPECT_THAT([&] { affine.load(other_device); },
                fails_with<Error>("this device, " + other_arch));
  }

  const Kernel wide = compile(Operator::from_ir(R"(warpfold ir 1
scalar blocks: index
output y: f32[300]
kernel k grid(blocks) threads(128) { y[thread_x if block_x == 0] = 0.0 })"),
                              target);
  const std::int64_t most = INT32_MAX;
  standin::on_launch([&](const standin::Launch& launch) { launches.push_back(launch); },
                     standin::Kernels::skipped);
  wide(0, y);
  wide(most, y);
  EXPECT_THAT([&] { wide(most + 1, y); }, fails_with("can launch only " + std::to_string(most)));
  synchronize(device);
  ASSERT_EQ(launches.size(), 1);
  EXPECT_GE(launches[0].grid[0] * launches[0].grid[1], most);
}

TEST_P(OnGpu, AFaultInAKernelFailsAllLaterWorkAndIsExplained) {
  const auto overrun = [&] {
    const Kernel kernel = compile(Operator::from_ir(R"(warpfold ir 1
scalar n: index
output y: f32[300]
kernel overrun grid(1) threads(128) { y[thread_x + n] = 0.0 })"),
                                  target);
    kernel(173, y);
    EXPECT_THROW(y.values(), Error);
    synchronize(device);
    return std::string();
  };
  const bool nvidia = vendor == standin::Vendor::nvidia;
  expect_in_new_process(
      overrun, AllOf(ContainsRegex("stand-in " + GetParam().arch + ": .*overrun: .*arg0.1200."),
                     HasSubstr(nvidia ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "hipErrorIllegalAddress")));
}

TEST_P(OnGpu, AFailureOfAnyCallLeaksNothingAndTheNextTryWorks) {
  int errors = 0;
  for (int skipped = 0;; ++skipped) {
    const Kernel kernel = compiled();
    const auto use = [&] {
      const Stream stream(device);
      const Array out({300}, f32, device);
      for (const int factor : {1, 4}) kernel.run({{x, factor, out}}, {.stream = stream});
      EXPECT_THAT(out.values(), Each(9));
    };
    standin::fail_call(standin::Status::out_of_memory, skipped);
    try {
      use();
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("on " + device.name()));
      ++errors;
    }
    if (standin::cancel_failure()) break;
    use();
  }
  EXPECT_GE(errors, 15);
}

INSTANTIATE_TEST_SUITE_P(, OnGpu, testing::ValuesIn(standin_gpus()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfold
