// Which NVIDIA chips and drivers load which code. Device 0 is an sm_90, and device 1 an sm_80.

#include <dlfcn.h>
#include <fmt/core.h>

#include "codegen/external_tool.h"
#include "driver/plan_builder.h"
#include "driver/stored.h"
#include "tests/runtime/standin/gpus.h"
#include "tests/support/environment.h"
#include "warpfold/c_types.h"
#include "warpfold/compile.h"
#include "warpfold/dlpack.h"
#include "warpfold/export.h"

namespace warpfold {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<Gpu> nvidia_gpus() {
  std::vector<Gpu> gpus = standin_gpus();
  std::erase_if(gpus, [](const Gpu& gpu) { return gpu.vendor() != standin::Vendor::nvidia; });
  return gpus;
}

class Compatibility : public testing::TestWithParam<Gpu> {
 protected:
  static Target target(const std::string& arch) { return GetParam().kind + ":" + arch; }

  const Operator op = Operator::from_ir("warpfold ir 1\noutput y: f32[1] kernel k { y[0] = 1.0 }");
  const Device hopper{Device::Kind::cuda, 0};
  const Device ampere{Device::Kind::cuda, 1};
};

TEST_P(Compatibility, CodeLoadsOnLaterChipsButNotOnEarlierOnes) {
  EXPECT_NO_THROW(compile(op, target("sm_75")).load(hopper));
  EXPECT_NO_THROW(compile(op, target("sm_90a")).load(hopper));
  EXPECT_THAT([&] { compile(op, target("sm_90")).load(ampere); },
              ThrowsMessage<Error>(HasSubstr("Compile for this device, sm_80")));
}

TEST_P(Compatibility, ALibraryTakesADevicesOwnCodeOrElseTheLatestThatItRuns) {
  const Setting chips("WARPFOLD_STANDIN_CHIPS", "sm_103 sm_140");
  // Each arch's kernel has as many threads as the arch's number.
  const auto marked = [](const Target& chosen) {
    return Operator::from_ir(fmt::format(
        "warpfold ir 1\noutput y: f32[128] kernel k threads({}) {{ y[thread_x] = 1.0 }}",
        std::stoi(chosen.info().arch.substr(3))));
  };
  const auto threads_on_each_device = [&] {
    const codegen::ToolFolder folder;
    export_library(folder.path("demo.so"), {{"k", marked}},
                   {target("sm_75"), target("sm_100f"), target("sm_103"), target("sm_120a")});
    void* const library = dlopen(folder.path("demo.so").c_str(), RTLD_NOW | RTLD_LOCAL);
    const auto run = reinterpret_cast<WarpfoldStatus (*)(const DLTensor*, const void*)>(
        dlsym(library, "demo_k"));
    std::string threads;
    standin::on_launch(
        [&](const standin::Launch& launch) { threads += fmt::format("{};", launch.block[0]); });
    for (const int index : {0, 1}) {
      const Device device{Device::Kind::cuda, index};
      DLManagedTensor* const y = to_dlpack(Array({128}, f32, device));
      if (run(&y->dl_tensor, nullptr) != WARPFOLD_OK) threads += "failed;";
      synchronize(device);
      y->deleter(y);
    }
    return threads + target_for({Device::Kind::cuda, 1}).info().arch;
  };
  expect_in_new_process(threads_on_each_device, std::string("103;103;sm_121"));
}

TEST_P(Compatibility, AStoredKernelWithABareCubinLoadsOnItsOwnChip) {
  runtime::Plan plan = driver::PlanBuilder(op, target("sm_80")).complete();
  plan.variants.at(0).code.binary = emit(op, target("sm_80"), Format::binary);
  const Kernel kernel = driver::kernel_from(plan);
  EXPECT_NO_THROW(kernel.load(ampere));
  EXPECT_THAT([&] { kernel.load(hopper); },
              ThrowsMessage<Error>(HasSubstr("Compile for this device, sm_90")));
}

TEST_P(Compatibility, ADriverThatIsOlderThanTheToolkitIsNamedWithIt) {
  const Setting driver("STANDIN_CUDA_VERSION", "12040");
  EXPECT_THAT([&] { compile(op, target("sm_90")).load(hopper); },
              ThrowsMessage<Error>(AllOf(HasSubstr("compiled with CUDA 13."),
                                         HasSubstr("supports only CUDA 12.4"),
                                         HasSubstr("WARPFOLD_CUDA_ROOT"))));
}

TEST_P(Compatibility, TheTargetForADeviceIsFoundOnce) {
  EXPECT_EQ(target_for(ampere).info().arch, "sm_80");
  const Setting broken("WARPFOLD_CUDA_ROOT", "/no/such/toolkit");
  EXPECT_EQ(target_for(ampere).info().arch, "sm_80");
  EXPECT_THAT([] { target_for({Device::Kind::cuda, 2}); },
              ThrowsMessage<Error>(HasSubstr("cuda:2. There is no such device")));
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Compatibility);
INSTANTIATE_TEST_SUITE_P(, Compatibility, testing::ValuesIn(nvidia_gpus()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfold
