// Opening a driver. A process does it once, so each of these tests starts a new one.
#include <fmt/format.h>

#include "tests/runtime/standin/gpus.h"
#include "tests/support/environment.h"

namespace warpfold {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Discovery : public testing::TestWithParam<Gpu> {
 protected:
  static bool nvidia() { return GetParam().vendor() == standin::Vendor::nvidia; }
  static auto remedy() { return HasSubstr(nvidia() ? "install NVIDIA's driver" : "install ROCm"); }

  static std::function<std::string()> devices_with(const char* library,
                                                   std::optional<standin::Status> failure = {}) {
    return [=] {
      const Setting choice(nvidia() ? "WARPFOLD_CUDA_DRIVER" : "WARPFOLD_HIP_RUNTIME", library);
      if (failure) standin::fail_call(*failure);
      std::string list;
      for (const DeviceInfo& info : devices(GetParam().device.kind)) {
        list += fmt::format("{} {} {} {} {};", info.device.name(), info.name, info.arch,
                            info.warp_size, info.multiprocessors);
      }
      return list;
    };
  }
};

TEST_P(Discovery, DescribesTheDevicesWithEveryVersionOfTheLibrary) {
  const auto expected = HasSubstr(
      nvidia() ? "cuda:0 Stand-in H100 sm_90 32 132;cuda:1 Stand-in A100 sm_80 32 108;"
               : "rocm:0 Stand-in MI300X gfx942 64 304;rocm:1 Stand-in Radeon gfx1100 32 48;");
  expect_in_new_process(devices_with(STANDIN), expected);
  if (!nvidia()) expect_in_new_process(devices_with(STANDIN_HIP6), expected);
}

TEST_P(Discovery, AMissingOrDamagedLibrarySaysWhatToInstall) {
  expect_in_new_process(devices_with(STANDIN ".absent"),
                        AllOf(HasSubstr("cannot be loaded"), HasSubstr(".absent"), remedy()));
  expect_in_new_process(devices_with("libm.so.6"),
                        AllOf(HasSubstr("too old or damaged"), remedy()));
}

TEST_P(Discovery, ADriverThatCannotStartSaysWhy) {
  expect_in_new_process(devices_with(STANDIN, standin::Status::no_device),
                        AllOf(HasSubstr("finds no GPU"), remedy()));
  expect_in_new_process(
      devices_with(STANDIN, standin::Status::driver_mismatch),
      AllOf(HasSubstr(nvidia() ? "DRIVER_MISMATCH" : "InsufficientDriver"), remedy()));
}

INSTANTIATE_TEST_SUITE_P(, Discovery, testing::ValuesIn(standin_gpus()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfold
