#include "runtime/cpu/thread_pool.h"

#include <dlfcn.h>

#include <chrono>
#include <system_error>
#include <thread>

namespace warpfold::runtime {
namespace {

// Waking a thread takes longer than many kernels, so one that waits spins for this long first.
constexpr auto longest_spin = std::chrono::milliseconds(2);
constexpr int spins_per_look_at_clock = 256;

// Returns the word's new value.
std::uint32_t await_change(const std::atomic<std::uint32_t>& word, std::uint32_t old) {
  const auto limit = std::chrono::steady_clock::now() + longest_spin;
  for (int spins = 1; word.load(std::memory_order_relaxed) == old; ++spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (spins % spins_per_look_at_clock == 0 && std::chrono::steady_clock::now() > limit) {
      word.wait(old);
    }
  }
  return word.load();
}

// The workers run this library's code, so a dlclose must not unload it.
void stay_loaded() {
  Dl_info file;
  if (dladdr(reinterpret_cast<void*>(&stay_loaded), &file) != 0) {
    dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  stay_loaded();
  const auto serve = [this](int thread) {
    for (std::uint32_t seen = 0;; take_tasks(thread)) seen = await_change(calls_, seen);
  };
  try {
    for (int thread = 1; thread < threads; ++thread) std::thread(serve, thread).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // The threads that did start take the others' shares.
  }
}

void ThreadPool::run(std::uint32_t count, Task task, void* context) {
  task_ = task;
  context_ = context;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto start = [&](std::uint64_t thread) {
    return static_cast<std::uint32_t>((count * thread + threads() - 1) / threads());
  };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].left.store({start(thread), start(thread + 1)}, std::memory_order_release);
  }
  ++calls_;
  calls_.notify_all();
  take_tasks(0);
  for (std::uint32_t left = unfinished_; left != 0;) left = await_change(unfinished_, left);
}

void ThreadPool::take_tasks(int thread) {
  std::uint32_t done = 0;
  for (int i = 0; i < threads(); ++i) {
    std::atomic<Range>& share = shares_[(thread + i) % threads()].left;
    for (Range left = share; left.begin < left.end; left = share) {
      Range rest = left;
      const std::uint32_t index = i == 0 ? rest.begin++ : --rest.end;
      if (!share.compare_exchange_weak(left, rest)) continue;
      task_(context_, index);
      ++done;
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) unfinished_.notify_one();
}

}  // namespace warpfold::runtime
