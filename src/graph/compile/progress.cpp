#include "graph/compile/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "runtime/settings.h"

namespace warpfold::graph {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds patience{1};
constexpr std::chrono::milliseconds interval{100};

}  // namespace

Progress::Progress(const char* work, std::size_t total)
    : work_(work),
      total_(total),
      is_wanted_(isatty(STDERR_FILENO) != 0 && runtime::environment("WARPFOLD_PROGRESS") != "0"),
      next_(Clock::now() + patience) {}

Progress::~Progress() {
  if (width_ != 0) std::fprintf(stderr, "\r%*s\r", static_cast<int>(width_), "");
}

void Progress::advance() {
  if (!is_wanted_) return;
  const std::scoped_lock lock(mutex_);
  ++done_;
  if (Clock::now() < next_) return;
  next_ = Clock::now() + interval;
  const std::string line = fmt::format("warpfold: {} {} of {} kernels", work_, done_, total_);
  width_ = line.size();
  std::fprintf(stderr, "\r%s", line.c_str());
}

}  // namespace warpfold::graph
