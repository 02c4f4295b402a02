#include "tests/codegen/emulator/foreign/device.h"

#include <fmt/core.h>

#include "runtime/library.h"

namespace warpfold::test {
namespace {

/// The toolkit's headers may be absent, so the arguments' types stand for the function's.
// This needs no CUDA header, so its types match the driver's only in how they are passed.
template <class... Arguments>
[[clang::no_sanitize("function")]] void call(const char* name, Arguments... arguments) {
  static const runtime::Library driver("the CUDA driver", "WARPFOLD_CUDA_DRIVER", {"libcuda.so.1"},
                                       "Install it");
  int (*const function)(Arguments...) = driver[name];
  if (const int status = function(arguments...)) {
    throw Error(fmt::format("{} failed with error {}", name, status));
  }
}

}  // namespace

bool has_cuda_device() {
  try {
    return std::stoi(devices(Device::Kind::cuda).at(0).arch.substr(3)) >= 80;
  } catch (const Error&) {
    return false;
  }
}

void run_on_cuda_device(std::string_view ptx, Launch launch) {
  const Device device{Device::Kind::cuda};
  const std::size_t count = launch.arguments.size();
  std::vector<Array> copies(count);
  std::vector<void*> addresses(count);
  std::vector<void*> values(count);
  for (std::size_t i = 0; i < count; ++i) {
    KernelArgument& argument = launch.arguments[i];
    if (argument.array) copies[i] = argument.array->to(device);
    addresses[i] = copies[i].data();
    values[i] = argument.array ? static_cast<void*>(&addresses[i]) : argument.bytes.data();
  }
  synchronize(device);

  void* context = nullptr;
  void* module = nullptr;
  void* function = nullptr;
  int handle = 0;
  call("cuDeviceGet", &handle, 0);
  call("cuDevicePrimaryCtxRetain", &context, handle);
  call("cuCtxPushCurrent_v2", context);
  call("cuModuleLoadData", &module, std::string(ptx).c_str());
  call("cuModuleGetFunction", &function, module, launch.name.c_str());
  launch.grid.resize(3, 1);
  launch.block.resize(3, 1);
  const std::vector<unsigned> grid(launch.grid.begin(), launch.grid.end());
  const std::vector<unsigned> block(launch.block.begin(), launch.block.end());
  call("cuLaunchKernel", function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
       static_cast<unsigned>(launch.shared_bytes), nullptr, values.data(), nullptr);
  call("cuCtxSynchronize");
  call("cuModuleUnload", module);
  call("cuCtxPopCurrent_v2", &context);

  for (std::size_t i = 0; i < count; ++i) {
    if (const std::optional<Array>& array = launch.arguments[i].array) array->copy_from(copies[i]);
  }
}

}  // namespace warpfold::test
