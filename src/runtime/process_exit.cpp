#include "runtime/process_exit.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace warpfold::runtime {
namespace {

std::atomic<bool> exiting = false;

// `exit` destroys its own thread's objects before any global one, whenever that was made.
struct MainThreadWatch {
  ~MainThreadWatch() {
    if (gettid() == getpid()) exiting = true;
  }
};

bool watch_this_thread() {
  thread_local const MainThreadWatch watch;
  return true;
}

[[maybe_unused]] const bool loading_thread_is_watched = watch_this_thread();

}  // namespace

void watch_for_exit() {
  watch_this_thread();
  // For an exit from another thread. Handlers run in reverse, so this precedes the vendor's.
  std::atexit([] { exiting = true; });
}

bool process_is_exiting() { return exiting; }

}  // namespace warpfold::runtime
