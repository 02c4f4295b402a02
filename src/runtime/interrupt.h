// Lets an interpreter stop long work, such as a compile or a check, on Ctrl-C.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <future>

namespace warpfold::runtime {

inline constexpr std::chrono::milliseconds poll_interval{50};

/// It is no Error, so code that tries another way after a failure lets it through.
class Interrupted : public std::exception {
 public:
  const char* what() const noexcept override { return "interrupted"; }
};

/// While one lives, long work on this thread calls `wants_stop` about once in a `poll_interval`,
/// and throws Interrupted if that returns true.
class Interruptible {
 public:
  explicit Interruptible(std::function<bool()> wants_stop);
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

  /// Whether this thread is under one.
  static bool is_active();

 private:
  friend void poll_interrupt();

  std::function<bool()> wants_stop_;
  std::chrono::nanoseconds next_poll_{};
  Interruptible* outer_;
};

/// Throws Interrupted if this thread should stop. It is cheap enough for an inner loop.
void poll_interrupt();

template <class T>
T wait_interruptibly(std::future<T>& result) {
  while (result.wait_for(poll_interval) != std::future_status::ready) poll_interrupt();
  return result.get();
}

}  // namespace warpfold::runtime
