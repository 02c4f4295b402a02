#include "pthreadpool.h"

struct pthreadpool {
  int threads;
};

pthreadpool_t pthreadpool_create(std::size_t threads) {
  return new pthreadpool{static_cast<int>(threads)};
}

void pthreadpool_parallelize_1d(pthreadpool_t pool, pthreadpool_task_1d_t task, void* context,
                                std::size_t count, std::uint32_t /*flags*/) {
  const int threads = pool == nullptr ? 1 : pool->threads;
  // Each thread starts on its own range and then steals from the others, as in pthreadpool.
#pragma omp parallel for num_threads(threads) schedule(nonmonotonic : dynamic)
  for (std::size_t index = 0; index < count; ++index) task(context, index);
}
