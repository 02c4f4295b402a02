// PoCL runs OpenCL on the CPU at every sub-group size, and shares no code with our emulator.
#pragma once

#include <filesystem>

#include "tests/support/environment.h"
#include "warpfold/runtime.h"

namespace warpfold {

/// Makes PoCL the only OpenCL driver.
class Pocl : public testing::Test {
 protected:
  static constexpr Device device{Device::Kind::opencl, 0};

  void SetUp() override {
    if (!std::filesystem::exists(vendors_)) {
      GTEST_SKIP() << "PoCL 7 is not in " WARPFOLD_POCL_ROOT ". `tools/dev test` installs it";
    }
  }

 private:
  const std::string vendors_ = WARPFOLD_POCL_ROOT "/etc/OpenCL/vendors";
  const Setting drivers_{"OCL_ICD_VENDORS", vendors_};
  const Setting wanted_{"WARPFOLD_OPENCL_CPU", "1"};
  // PoCL's default way of cutting a kernel at its barriers miscompiles about one random schedule in
  // two hundred.
  const Setting method_{"POCL_WORK_GROUP_METHOD", "cbs"};
  const Setting cache_{"POCL_CACHE_DIR", WARPFOLD_FOLDER "/pocl-cache"};
};

}  // namespace warpfold
