// Calls into LLVM and the vendors' compilers, which can take long and cannot be interrupted.
#pragma once

#include <cstdlib>
#include <future>
#include <thread>
#include <utility>

#include "codegen/backend.h"
#include "runtime/fork.h"
#include "runtime/interrupt.h"

namespace warpfold::codegen {

/// Returns `work(backend, program, target)`. If this thread is interruptible the work runs on
/// another, with copies of its arguments, and an interrupt leaves it to finish unheeded. So `work`
/// must capture nothing by reference.
template <class Work>
auto run_abandonably(const Backend& backend, const ir::Program& program,
                     const ir::TargetInfo& target, Work work) {
  const runtime::NoFork no_fork;
  if (!runtime::Interruptible::is_active()) return std::invoke(work, backend, program, target);
  std::packaged_task task([=, &backend] { return std::invoke(work, backend, program, target); });
  auto result = task.get_future();
  std::thread([task = std::move(task)]() mutable {
    const runtime::NoFork until_done;
    task();
  }).detach();
  try {
    return runtime::wait_interruptibly(result);
  } catch (const runtime::Interrupted&) {
    // An exit must not destroy LLVM's globals under that thread, so it waits as a fork would.
    std::atexit([] {
      runtime::before_fork();
      runtime::after_fork();
    });
    throw;
  }
}

}  // namespace warpfold::codegen
