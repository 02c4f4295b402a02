// Captures a stream's work in a CUDA or HIP graph. The driver is opened at run time, so that one
// program serves both vendors and hosts that have neither.
#pragma once

#include <dlfcn.h>
#include <warpfold/runtime.h>

#include <stdexcept>

/// Captures what `queue` puts on the stream, and then launches that graph and waits for it.
inline void run_as_graph(const warpfold::Stream& stream, const std::function<void()>& queue) {
  const bool cuda = stream.device().kind == warpfold::Device::Kind::cuda;
  void* driver = dlopen(cuda ? "libcuda.so.1" : "libamdhip64.so", RTLD_NOW);
  if (driver == nullptr) throw std::runtime_error(dlerror());
  const auto call = [&]<class... Types>(const std::string& verb, Types... arguments) {
    const std::string name = (cuda ? "cu" : "hip") + verb;
    const auto function = reinterpret_cast<int (*)(Types...)>(dlsym(driver, name.c_str()));
    if (function == nullptr || function(arguments...) != 0)
      throw std::runtime_error(name + " failed");
  };

  if (cuda) {
    int device = 0;
    void* context = nullptr;
    call("DeviceGet", &device, stream.device().index);
    call("DevicePrimaryCtxRetain", &context, device);
    call("CtxPushCurrent_v2", context);
  } else {
    call("SetDevice", stream.device().index);
  }
  void* graph = nullptr;
  void* runnable = nullptr;
  call(cuda ? "StreamBeginCapture_v2" : "StreamBeginCapture", stream.handle(), 0);
  queue();
  call("StreamEndCapture", stream.handle(), &graph);
  call("GraphInstantiateWithFlags", &runnable, graph, 0ULL);
  call("GraphLaunch", runnable, stream.handle());
  stream.synchronize();
  call("GraphExecDestroy", runnable);
  call("GraphDestroy", graph);
}
