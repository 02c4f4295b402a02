// Shares a launch's blocks out among CPU threads.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "runtime/cpu/threads.h"
#include "runtime/driver.h"
#include "runtime/models/recording.h"

namespace warpfold::runtime {
namespace {

/// Enough that a thread which falls behind can hand most of its share to the others.
constexpr std::int64_t tasks_per_thread = 8;

/// The calling thread's scratch memory, or null if it cannot be had. A kernel calls nothing that
/// could start another kernel, so one buffer serves them all.
void* thread_scratch(std::size_t bytes) {
  struct Scratch {
    ~Scratch() { std::free(data); }
    void* data = nullptr;
    std::size_t bytes = 0;
  };
  thread_local Scratch scratch;
  if (scratch.bytes < bytes) {
    std::free(scratch.data);
    if (posix_memalign(&scratch.data, max_alignment, bytes) != 0) scratch.data = nullptr;
    scratch.bytes = scratch.data != nullptr ? bytes : 0;
  }
  return scratch.data;
}

struct Work {
  CpuFunction function;
  const std::int64_t* arguments;
  std::int64_t blocks;
  std::int64_t tasks;
  std::size_t scratch_bytes;
  std::atomic<bool> out_of_memory = false;

  void run(std::int64_t task) noexcept {
    void* scratch = nullptr;
    if (scratch_bytes != 0) {
      scratch = thread_scratch(scratch_bytes);
      if (scratch == nullptr) return out_of_memory.store(true);
    }
    const auto start = [&](std::int64_t i) {
      return blocks / tasks * i + std::min(i, blocks % tasks);
    };
    function(arguments, start(task), start(task + 1), scratch);
  }
};

class CpuModule : public Module {
 public:
  CpuModule(std::vector<CpuFunction> functions, std::shared_ptr<void> owner)
      : functions_(std::move(functions)), owner_(std::move(owner)) {}

  CpuLaunch prepare(const LaunchCall& call) const {
    return {functions_[call.index], call.blocks, call.slots[threads_slot],
            call.code.launches[call.index].scratch_bytes.evaluate(call.slots)};
  }

  void launch(const LaunchCall& call) override {
    prepare(call).run(call.arguments.data(), call.options, call.plan.name);
  }

 private:
  std::vector<CpuFunction> functions_;
  std::shared_ptr<void> owner_;
};

}  // namespace

std::optional<CpuLaunch> CpuLaunch::of(const Module& module, const LaunchCall& call) {
  const auto* native = dynamic_cast<const CpuModule*>(&module);
  return native != nullptr ? std::optional(native->prepare(call)) : std::nullopt;
}

void CpuLaunch::run(const std::int64_t* arguments, const RunOptions& options,
                    const std::string& name) const {
  Work work{function, arguments, blocks,
            threads == 1 ? 1 : std::min(blocks, threads * tasks_per_thread),
            static_cast<std::size_t>(scratch_bytes)};
  if (work.tasks == 1) {
    work.run(0);
  } else if (options.parallel_for) {
    options.parallel_for(static_cast<int>(work.tasks), [&work](int task) { work.run(task); });
  } else {
    const Task task = [](void* self, std::size_t index) noexcept {
      static_cast<Work*>(self)->run(static_cast<std::int64_t>(index));
    };
    run_in_pool(static_cast<int>(threads), work.tasks, task, &work);
  }
  if (work.out_of_memory) {
    throw Error(fmt::format("out of memory on cpu: {} needs {} bytes for each thread", name,
                            scratch_bytes));
  }
}

std::unique_ptr<Module> make_cpu_module(std::vector<CpuFunction> functions,
                                        std::shared_ptr<void> owner) {
  return std::make_unique<CpuModule>(std::move(functions), std::move(owner));
}

}  // namespace warpfold::runtime
