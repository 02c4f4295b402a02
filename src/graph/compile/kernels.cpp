#include "graph/compile/kernels.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <future>
#include <optional>

#include "driver/cache.h"
#include "driver/jit.h"
#include "driver/plan_builder.h"
#include "driver/stored.h"
#include "graph/compile/progress.h"
#include "runtime/cpu/threads.h"
#include "runtime/exported/wire.h"
#include "runtime/interrupt.h"
#include "schedules/tuning/records.h"

namespace warpfold::graph {
namespace {

// Beside its key, a kernel's schedule depends on the target's options and on what was tuned.
std::string setting_of(const Target& target) {
  std::string text = "plan for " + target.name();
  const auto records = tuning::read_records(tuning::records_file());
  for (const auto& [work, knobs] : *records) {
    if (!work.starts_with(tuning::recorded_name(target.name()))) continue;
    text += "\n" + work;
    for (const auto& [knob, value] : knobs) text += fmt::format(" {}={}", knob, value);
  }
  return text + "\n";
}

Kernel build_kernel(const KernelSource& source, const Target& target,
                    const CompileOptions& options) {
  const bool emulated = options.emulate && target.is_gpu();
  if (emulated || (!target.is_gpu() && !target.has_device())) {
    return compile(source.op, target, options);
  }
  const codegen::Backend& backend = driver::backend_of(target);
  const auto build = [&] {
    return runtime::to_wire(
        driver::PlanBuilder(source.op, target, driver::Layouts::of_model, options.verify)
            .complete());
  };
  auto plan = runtime::from_wire<runtime::Plan>(
      options.verify
          ? build()
          : driver::cached(setting_of(target) + source.key, target.info(), backend, build));
  Kernel kernel = driver::kernel_from(std::move(plan));
  if (!target.is_gpu()) kernel.load({});
  return kernel;
}

}  // namespace

bool is_legal(const KernelSource& source, const Target& target) {
  const auto verdict = [&]() -> std::string {
    try {
      const driver::PlanBuilder lowered(source.op, target, driver::Layouts::of_model);
    } catch (const ScheduleError&) {
      return "illegal";
    }
    return "legal";
  };
  return driver::cached("legality of " + setting_of(target) + source.key, target.info(),
                        driver::backend_of(target), verdict) == "legal";
}

std::vector<Kernel> build_kernels(const std::vector<KernelSource>& sources, const Target& target,
                                  const CompileOptions& options) {
  std::vector<Kernel> kernels(sources.size());
  Progress progress("built", sources.size());
  in_parallel(sources.size(), [&](std::size_t i) {
    in_layer(sources[i].name, [&] { kernels[i] = build_kernel(sources[i], target, options); });
    progress.advance();
  });
  return kernels;
}

Operator input_packer(DType type, std::size_t rank, const Target& target) {
  Shape shape;
  for (std::size_t d = 0; d < rank; ++d) shape.push_back(Var(fmt::format("n{}", d)));
  const Tensor input = placeholder("input", shape, type);
  const Tensor copy =
      compute("row_major", shape, [&](const std::vector<Expr>& i) { return input(i); });
  return auto_schedule({input, copy}, target);
}

void in_parallel(std::size_t count, const std::function<void(std::size_t)>& task) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < count; i = next++) {
      try {
        task(i);
      } catch (const runtime::Interrupted&) {
        throw;
      } catch (...) {
        errors[i] = std::current_exception();
        next = count;
      }
    }
  };
  // Only the caller's thread hears of an interrupt, and passes it on.
  std::atomic<bool> interrupted = false;
  const auto help = [&, interruptible = runtime::Interruptible::is_active()] {
    std::optional<runtime::Interruptible> scope;
    if (interruptible) scope.emplace([&] { return interrupted.load(); });
    work();
  };
  std::vector<std::future<void>> helpers;
  const std::size_t threads = std::min<std::size_t>(count, runtime::default_thread_count());
  while (helpers.size() + 1 < threads) helpers.push_back(std::async(std::launch::async, help));
  try {
    work();
    for (std::future<void>& helper : helpers) runtime::wait_interruptibly(helper);
  } catch (const runtime::Interrupted&) {
    next = count;
    interrupted = true;
    throw;
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void in_layer(const std::string& name, const std::function<void()>& work) {
  try {
    work();
  } catch (const InputError& error) {
    throw InputError(fmt::format("in {}: {}", name, error.what()));
  }
}

}  // namespace warpfold::graph
