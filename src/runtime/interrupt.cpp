#include "runtime/interrupt.h"

#include <ctime>
#include <utility>

namespace warpfold::runtime {
namespace {

thread_local Interruptible* innermost = nullptr;

// Good to a few milliseconds, and several times as quick to read as the precise clock.
std::chrono::nanoseconds coarse_time() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

Interruptible::Interruptible(std::function<bool()> wants_stop)
    : wants_stop_(std::move(wants_stop)), outer_(std::exchange(innermost, this)) {}

Interruptible::~Interruptible() { innermost = outer_; }

bool Interruptible::is_active() { return innermost != nullptr; }

void poll_interrupt() {
  Interruptible* const scope = innermost;
  if (scope == nullptr) return;
  const std::chrono::nanoseconds now = coarse_time();
  if (now < scope->next_poll_) return;
  scope->next_poll_ = now + poll_interval;
  if (scope->wants_stop_()) throw Interrupted();
}

}  // namespace warpfold::runtime
