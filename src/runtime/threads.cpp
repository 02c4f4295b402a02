#include "runtime/threads.h"

#include <pthread.h>
#include <pthreadpool.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "runtime/containers.h"
#include "runtime/cpu_quota.h"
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

std::atomic<int> thread_limit = 0;

using Clock = std::chrono::steady_clock;

struct Pool : Claimable {
  explicit Pool(int threads) : threads(threads), handle(api().create(threads)) {
    if (handle == nullptr) throw Error("cannot start a thread pool. Run on one thread");
  }
  int threads;
  pthreadpool_t handle;
  std::optional<Clock::time_point> resting_until;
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

struct Job {
  Task task;
  void* context;
  std::size_t count;
  std::thread::id caller = std::this_thread::get_id();

  /// On a cache line that the workers do not read.
  alignas(64) std::size_t run_by_caller = 0;
  std::optional<Clock::time_point> finished_alone;

  /// The pool orders a task after its launch and before its return, but ThreadSanitizer cannot see
  /// into it. Acquiring and releasing this repeats both edges.
  [[maybe_unused]] static inline std::atomic<int> edges = 0;
  static void show_order() {
    if constexpr (thread_sanitizer) edges.fetch_add(1, std::memory_order_acq_rel);
  }

  static void run(void* self, std::size_t index) {
    Job& job = *static_cast<Job*>(self);
    show_order();
    job.task(job.context, index);
    if (std::this_thread::get_id() == job.caller && ++job.run_by_caller == job.count) {
      job.finished_alone = Clock::now();
    }
    show_order();
  }
};

/// A call waits for every worker, even one that got no core and did nothing. On a busy host that
/// takes a time slice, so the pool then rests for long enough to make such waits a small share.
void dispatch(Pool& pool, Job& job) {
  constexpr auto long_wait = std::chrono::milliseconds(1);
  constexpr auto longest_rest = std::chrono::seconds(1);
  constexpr int rest_per_wait = 20;
  if (pool.resting_until && Clock::now() >= *pool.resting_until) pool.resting_until.reset();
  Job::show_order();
  // Without a pool, the library runs the tasks on the caller's thread.
  api().parallelize(pool.resting_until ? nullptr : pool.handle, Job::run, &job, job.count, 0);
  Job::show_order();
  if (!job.finished_alone || pool.resting_until) return;
  const Clock::time_point now = Clock::now();
  if (const Clock::duration wait = now - *job.finished_alone; wait > long_wait) {
    pool.resting_until = now + std::min<Clock::duration>(wait * rest_per_wait, longest_rest);
  }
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
  Job job{task, context, count};
  dispatch(*pool, job);
  pool->release();
}

}  // namespace warpfold::runtime
