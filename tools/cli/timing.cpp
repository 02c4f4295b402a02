#include "tools/cli/timing.h"

#include <algorithm>
#include <chrono>

#include "runtime/timing.h"

namespace warpfold::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr Milliseconds warm_up_time{50};
constexpr Milliseconds timed_time{300};
constexpr std::size_t least_samples = 5;
/// Short calls are timed in batches this long, beside which reading the clock costs nothing.
constexpr double batch_ms = 0.5;

}  // namespace

std::vector<double> time_calls(Device device, const std::function<void()>& call) {
  call();  // Builds and loads the code.
  double estimate = 0;
  for (const auto until = Clock::now() + warm_up_time; Clock::now() < until;) {
    estimate = runtime::time_batch(device, call, 1);
  }
  const int calls = static_cast<int>(std::clamp(batch_ms / estimate, 1.0, 1e4));

  std::vector<double> samples;
  const auto until = Clock::now() + timed_time;
  while (samples.size() < least_samples || Clock::now() < until) {
    samples.push_back(runtime::time_batch(device, call, calls));
  }
  synchronize(device);  // Throws if a kernel met an index out of range.
  std::ranges::sort(samples);
  return samples;
}

}  // namespace warpfold::cli
