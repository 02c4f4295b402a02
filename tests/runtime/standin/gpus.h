// The stand-in GPUs that this build can compile for.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <ostream>

#include "codegen/backend.h"
#include "tests/runtime/plans.h"
#include "tests/runtime/standin/gpu/standin.h"

namespace warpfold {

/// Warpfold opens a driver on first use, which comes after this.
inline const bool standins_chosen = setenv("WARPFOLD_CUDA_DRIVER", STANDIN, 1) == 0 &&
                                    setenv("WARPFOLD_HIP_RUNTIME", STANDIN, 1) == 0;

struct Gpu {
  std::string kind;
  std::string arch;
  Device device;
  int warp = 0;  ///< If not the chip's usual one.

  std::string target() const {
    return kind + ":" + arch + (warp != 0 ? ",warp=" + std::to_string(warp) : "");
  }
  standin::Vendor vendor() const {
    return device.kind == Device::Kind::cuda ? standin::Vendor::nvidia : standin::Vendor::amd;
  }
  friend std::ostream& operator<<(std::ostream& out, const Gpu& gpu) {
    return out << gpu.kind << "_" << gpu.arch << (gpu.warp != 0 ? "_wide" : "");
  }
};

inline std::vector<Gpu> standin_gpus() {
  std::vector<Gpu> gpus{{"cuda", "sm_90", {Device::Kind::cuda, 0}},
                        {"nvptx", "sm_80", {Device::Kind::cuda, 1}},
                        {"rocm", "gfx942", {Device::Kind::rocm, 0}},
                        {"rocm", "gfx1100", {Device::Kind::rocm, 1}}};
  std::erase_if(gpus, [](const Gpu& gpu) {
    return std::ranges::none_of(codegen::registrations(), [&](const codegen::Registration& entry) {
      return entry.kind == gpu.kind && entry.backend != nullptr;
    });
  });
  return gpus;
}

/// With the wave size that is not the default too, for tests of what kernels compute.
inline std::vector<Gpu> standin_gpus_and_waves() {
  std::vector<Gpu> gpus = standin_gpus();
  if (gpus.back().arch == "gfx1100") gpus.emplace_back(Gpu(gpus.back())).warp = 64;
  return gpus;
}

}  // namespace warpfold
