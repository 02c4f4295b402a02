// Runs PTX on a real NVIDIA GPU, to hold it to the same results as the emulator.
#pragma once

#include <warpfold/check_kernel.h>

namespace warpfold::test {

struct Launch {
  std::string name;
  std::vector<std::int64_t> grid;
  std::vector<std::int64_t> block;
  std::vector<KernelArgument> arguments;
  std::int64_t shared_bytes = 0;
};

/// Whether the first CUDA device is there, and runs code for sm_80.
bool has_cuda_device();

/// Updates the launch's arrays, which are row-major and on the CPU.
void run_on_cuda_device(std::string_view ptx, Launch launch);

}  // namespace warpfold::test
