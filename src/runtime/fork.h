// Keeps a fork from copying the process while another thread is compiling. The child would have
// that thread's locks, ours and LLVM's, and nobody to release them.
#pragma once

#include <mutex>

namespace warpfold::runtime {

/// While one lives, a fork on any other thread waits. They may nest.
class NoFork {
 public:
  NoFork();
  ~NoFork();
  NoFork(const NoFork&) = delete;
  NoFork& operator=(const NoFork&) = delete;
};

/// A mutex that no other thread holds when the process forks. Waiting for it can be interrupted.
class ForkSafeMutex {
 public:
  void lock();
  void unlock();

 private:
  std::timed_mutex mutex_;
};

/// Waits until no other thread is under a NoFork, and keeps them all out until `after_fork`, which
/// both processes must call. `fork` calls these two itself, unless `leave_forks_to_caller` was.
void before_fork();
void after_fork();
/// For an interpreter, which must give up its own lock while it waits.
void leave_forks_to_caller();

}  // namespace warpfold::runtime
