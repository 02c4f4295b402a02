#include "runtime/timing.h"

#include <chrono>

namespace warpfold::runtime {

double time_batch(Device device, const std::function<void()>& call, int calls) {
  const auto run = [&] {
    for (int i = 0; i < calls; ++i) call();
  };
  if (device.kind == Device::Kind::cpu) {
    const auto start = std::chrono::steady_clock::now();
    run();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
               .count() /
           calls;
  }
  Event start(device);
  Event end(device);
  call();  // Keeps the device busy while the first timed launch is on its way.
  start.record();
  run();
  end.record();
  return end.milliseconds_since(start) / calls;
}

}  // namespace warpfold::runtime
