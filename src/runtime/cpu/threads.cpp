#include "runtime/cpu/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "runtime/containers.h"
#include "runtime/cpu/cpu_quota.h"

namespace warpfold::runtime {
namespace {

std::atomic<int> thread_limit = 0;

struct Pool : Claimable, ThreadPool {
  using ThreadPool::ThreadPool;
};

/// Pools are never stopped. A forked child has none of their threads, so it starts a new list.
GrowingList<Pool>& pools() {
  struct Generation {
    GrowingList<Pool> pools;
    const Generation* parent;
  };
  static Generation* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Generation{{}, current}; });
    return new Generation{};
  }();
  return current->pools;
}

/// Null if other callers' pools leave too few cores: threads that spin must not share one.
Pool* claim_pool(int threads) {
  int busy = 0;
  Pool* idle = pools().find([&](Pool& pool) {
    if (pool.threads() == threads && pool.claim()) return true;
    if (pool.claimed()) busy += pool.threads();
    return false;
  });
  if (idle != nullptr || busy + threads > usable_cores()) return idle;
  return &pools().add(threads);
}

}  // namespace

int usable_cores() {
  static const int cores = [] {
    cpu_set_t allowed;
    const std::int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                                   ? CPU_COUNT(&allowed)
                                   : std::thread::hardware_concurrency();
    return static_cast<int>(
        std::max<std::int64_t>(std::min(count, cpu_quota().value_or(count)), 1));
  }();
  return cores;
}

int default_thread_count() {
  const int limit = thread_limit.load(std::memory_order_relaxed);
  return limit > 0 ? std::min(limit, usable_cores()) : usable_cores();
}

void limit_default_threads(int threads) { thread_limit = threads; }

void run_in_pool(int threads, std::size_t count, Task task, void* context) {
  threads = std::min(threads, usable_cores());
  Pool* pool = threads > 1 ? claim_pool(threads) : nullptr;
  if (pool == nullptr) {
    for (std::size_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  pool->run(static_cast<std::uint32_t>(count), task, context);
  pool->release();
}

}  // namespace warpfold::runtime
