#include "runtime/fork.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "runtime/interrupt.h"

namespace warpfold::runtime {
namespace {

// These are atomics and not a lock, so that the child inherits no waiters.
constexpr int forking = -1;
std::atomic<int> threads_inside = 0;  // Or `forking`.
std::atomic<bool> fork_waits = false;
std::atomic<bool> left_to_caller = false;
thread_local int depth = 0;

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

void enter() {
  [[maybe_unused]] static const int registered = [] {
    const auto before = [] { left_to_caller ? void() : before_fork(); };
    const auto after = [] { left_to_caller ? void() : after_fork(); };
    return pthread_atfork(before, after, after);
  }();
  if (depth++ > 0) return;
  // A waiting fork gets its chance, but not for long: it may be waiting for work that needs ours.
  constexpr int most_naps = 10;
  for (int naps = 0; fork_waits && naps < most_naps; ++naps) nap();
  for (;;) {
    int count = threads_inside;
    if (count == forking) {
      nap();
    } else if (threads_inside.compare_exchange_weak(count, count + 1)) {
      return;
    }
  }
}

void leave() {
  if (--depth == 0) --threads_inside;
}

}  // namespace

NoFork::NoFork() { enter(); }
NoFork::~NoFork() { leave(); }

void ForkSafeMutex::lock() {
  const NoFork while_waiting;
  // The system's clock is the one that ThreadSanitizer can follow.
  const auto soon = [] { return std::chrono::system_clock::now() + poll_interval; };
  if (!mutex_.try_lock()) {
    while (!mutex_.try_lock_until(soon())) poll_interrupt();
  }
  enter();
}

void ForkSafeMutex::unlock() {
  mutex_.unlock();
  leave();
}

void before_fork() {
  // A fork from inside our own work is a driver's, to start a tool. It must not wait for the
  // others, who may be waiting for this thread.
  if (depth++ > 0) return;
  for (int seen = 0; !threads_inside.compare_exchange_strong(seen, forking); seen = 0) {
    fork_waits = true;
    nap();
  }
}

void after_fork() {
  if (--depth > 0) return;
  fork_waits = false;
  threads_inside = 0;
}

void leave_forks_to_caller() { left_to_caller = true; }

}  // namespace warpfold::runtime
