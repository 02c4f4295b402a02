// conda-forge has no pthreadpool, so tools/dev builds the two functions that Warpfold calls on top
// of LLVM's OpenMP.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

using pthreadpool_t = struct pthreadpool*;
using pthreadpool_task_1d_t = void (*)(void* context, std::size_t index);

pthreadpool_t pthreadpool_create(std::size_t threads);

/// Runs `task` for each index below `count`. With no pool, the caller's thread runs them all.
void pthreadpool_parallelize_1d(pthreadpool_t pool, pthreadpool_task_1d_t task, void* context,
                                std::size_t count, std::uint32_t flags);
}
