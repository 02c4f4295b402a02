// How many threads a call gets, and from which pool.
#pragma once

#include "runtime/cpu/thread_pool.h"

namespace warpfold::runtime {

/// The cores that the process may use, going by its affinity and its control group's quota.
int usable_cores();

/// The threads for work that does not name a number: one for each usable core, unless limited.
int default_thread_count();
/// 0 lifts the limit.
void limit_default_threads(int threads);

/// Runs tasks 0 to `count - 1` on at most `threads` threads, the caller's among them, and waits.
void run_in_pool(int threads, std::size_t count, Task task, void* context);

}  // namespace warpfold::runtime
