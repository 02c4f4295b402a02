#include "runtime/threads.h"

#include <pthread.h>
#include <pthreadpool.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <thread>
#include <tuple>

#include "runtime/containers.h"
#include "runtime/library.h"
#include "warpfold/error.h"

namespace warpfold::runtime {
namespace {

/// PyTorch exports another version of these functions. Were the library linked, each of us could
/// get some of the other's.
struct Api {
  Library library{"the thread pool library",
                  "WARPFOLD_PTHREADPOOL",
                  {"libpthreadpool.so.0", "libpthreadpool.so"},
                  "Install libpthreadpool0, or run on one thread"};
  decltype(&pthreadpool_create) create = library["pthreadpool_create"];
  void (*parallelize)(pthreadpool_t, pthreadpool_task_1d_t, void*, std::size_t,
                      std::uint32_t) = library["pthreadpool_parallelize_1d"];
};

const Api& api() {
  static const Api* const instance = new Api;
  return *instance;
}

struct Pool : Claimable {
  explicit Pool(int threads) : threads(threads), handle(api().create(threads)) {
    if (handle == nullptr) throw Error("cannot start a thread pool. Run on one thread");
  }
  int threads;
  pthreadpool_t handle;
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
    if (pool.threads == threads && pool.claim()) return true;
    if (pool.claimed()) busy += pool.threads;
    return false;
  });
  if (idle != nullptr || busy + threads > usable_cores()) return idle;
  return &pools().add(threads);
}

#if defined(__has_feature)
constexpr bool thread_sanitizer = __has_feature(thread_sanitizer);
#elif defined(__SANITIZE_THREAD__)
constexpr bool thread_sanitizer = true;
#else
constexpr bool thread_sanitizer = false;
#endif

/// The pool orders a task after its launch and before its return, but ThreadSanitizer cannot see
/// into it. These atomics repeat both edges.
struct Job {
  Task task;
  void* context;
  std::atomic<bool> started = false;
  std::atomic<std::size_t> finished = 0;

  static void run(void* self, std::size_t index) {
    Job& job = *static_cast<Job*>(self);
    std::ignore = job.started.load(std::memory_order_acquire);
    job.task(job.context, index);
    job.finished.fetch_add(1, std::memory_order_release);
  }
};

}  // namespace

int usable_cores() {
  static const int cores = [] {
    cpu_set_t allowed;
    std::int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                             ? CPU_COUNT(&allowed)
                             : std::thread::hardware_concurrency();
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
      count = std::min(count, (quota + period - 1) / period);
    }
    return static_cast<int>(std::max<std::int64_t>(count, 1));
  }();
  return cores;
}

void run_in_pool(int threads, std::size_t count, Task task, void* context) {
  threads = std::min(threads, usable_cores());
  Pool* pool = threads > 1 ? claim_pool(threads) : nullptr;
  if (pool == nullptr) {
    for (std::size_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  if constexpr (thread_sanitizer) {
    Job job{task, context};
    job.started.store(true, std::memory_order_release);
    api().parallelize(pool->handle, Job::run, &job, count, 0);
    std::ignore = job.finished.load(std::memory_order_acquire);
  } else {
    api().parallelize(pool->handle, task, context, count, 0);
  }
  pool->release();
}

}  // namespace warpfold::runtime
