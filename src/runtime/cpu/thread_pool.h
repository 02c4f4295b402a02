// Threads that help a caller with its tasks.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace warpfold::runtime {

using Task = void (*)(void* context, std::size_t index) noexcept;

/// A caller waits only for tasks that have been started. So a worker that is slow to wake, or that
/// gets no core, costs it nothing. (The usual libraries wait for every worker, which on a virtual
/// or busy machine can take a whole time slice for each launch.)
class ThreadPool {
 public:
  /// `threads` counts the caller. The workers never end, so the pool must never be destroyed.
  explicit ThreadPool(int threads);

  int threads() const { return static_cast<int>(shares_.size()); }
  /// Runs tasks 0 to `count - 1`. Only one thread at a time may call it.
  void run(std::uint32_t count, Task task, void* context);

 private:
  static constexpr std::size_t cache_line = 64;

  struct alignas(8) Range {
    std::uint32_t begin = 0;
    std::uint32_t end = 0;
  };
  /// One thread's tasks that nobody has started. It takes the first, and any other thread the last.
  struct alignas(cache_line) Share {
    std::atomic<Range> left;
  };

  void take_tasks(int thread);

  std::vector<Share> shares_;
  // A thread reads these two only while it holds a task, which keeps the call from ending.
  Task task_ = nullptr;
  void* context_ = nullptr;
  alignas(cache_line) std::atomic<std::uint32_t> calls_ = 0;
  alignas(cache_line) std::atomic<std::uint32_t> unfinished_ = 0;
};

}  // namespace warpfold::runtime
