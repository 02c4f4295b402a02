#include "runtime/cpu/thread_pool.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <latch>
#include <thread>

#include "runtime/containers.h"

namespace warpfold::runtime {
namespace {

ThreadPool& new_pool(int threads) {
  static auto* const all = new GrowingList<ThreadPool>;
  return all->add(threads);
}

template <class Body>
void run(ThreadPool& pool, std::uint32_t count, Body body) {
  const Task task = [](void* self, std::size_t i) noexcept { (*static_cast<Body*>(self))(i); };
  pool.run(count, task, &body);
}

TEST(ThreadPool, ConcurrentWorkersTakeEachTaskOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool& pool = new_pool(threads);
    for (std::uint32_t call = 0; call < 20000; ++call) {
      std::vector<int> runs(call % 41);
      run(pool, runs.size(), [&](std::size_t i) { ++runs[i]; });
      ASSERT_THAT(runs, testing::Each(1));
    }
  }
}

// The pauses are longer than any thread spins.
TEST(ThreadPool, SleepingThreadsWakeToWorkConcurrently) {
  constexpr auto pause = std::chrono::milliseconds(20);
  ThreadPool& pool = new_pool(3);
  const std::thread::id caller = std::this_thread::get_id();
  for (int call = 0; call < 3; ++call) {
    std::this_thread::sleep_for(pause);
    std::latch all(3);
    std::vector<int> runs(3);
    run(pool, 3, [&](std::size_t i) {
      all.arrive_and_wait();
      if (std::this_thread::get_id() != caller) std::this_thread::sleep_for(pause);
      ++runs[i];
    });
    EXPECT_THAT(runs, testing::Each(1));
  }
}

std::atomic<bool> is_held = false;

TEST(ThreadPool, ACallDoesNotWaitForAWorkerThatCannotRun) {
  ThreadPool& pool = new_pool(2);
  const pthread_t caller = pthread_self();
  pthread_t worker = caller;
  std::latch both(2);
  run(pool, 2, [&](std::size_t) {
    if (pthread_self() != caller) worker = pthread_self();
    both.arrive_and_wait();
  });
  const auto previous = signal(SIGUSR1, [](int) {
    for (is_held = true; is_held;) usleep(1000);
  });
  pthread_kill(worker, SIGUSR1);
  while (!is_held) std::this_thread::yield();

  std::vector<pthread_t> runners(16);
  run(pool, runners.size(), [&](std::size_t i) { runners[i] = pthread_self(); });
  EXPECT_THAT(runners, testing::Each(caller));
  is_held = false;
  signal(SIGUSR1, previous);
}

}  // namespace
}  // namespace warpfold::runtime
