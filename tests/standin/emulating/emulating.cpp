// Loaded in place of a driver, this gives the stand-in GPUs the example engine's kernels. Each
// launch runs, in the emulator, the very program that the loaded binary was assembled from.
#include <algorithm>
#include <cstdio>
#include <stdexcept>

#include "codegen/emulator/emulator.h"
#include "docs/examples/engine/exports.h"
#include "driver/cache.h"
#include "driver/jit.h"
#include "tests/standin/gpu/standin.h"

namespace warpfold {
namespace {

struct Form {
  runtime::Plan plan;
  ir::Program program;
  runtime::Code code;
};

std::vector<Form> engine_forms(const Target& target) {
  std::vector<Form> forms;
  for (const Export& each : engine_exports()) {
    Kernel kernel;
    const auto keep = [&](const ir::Program& program, runtime::Code& code) {
      code.binary = driver::cached_binary(program, target.info(), driver::backend_of(target));
      forms.push_back({runtime::plan_of(kernel), program, code});
      return runtime::make_cpu_module({}, nullptr);
    };
    kernel = driver::make_jit_kernel(std::get<0>(each.what)(target), target, Device::Kind::cpu,
                                     false, keep);
    kernel.load({});
  }
  return forms;
}

// A device knows no shapes, so each tensor is all that is left of its allocation.
std::vector<std::int64_t> slots_of(const Form& form, std::size_t function,
                                   const standin::Launch& launch) {
  std::vector<std::int64_t> slots(form.plan.slots, 1);
  const std::vector<runtime::Formula>& pointers = form.code.launches[function].pointers;
  for (std::size_t i = 0; i < pointers.size(); ++i) {
    const std::int64_t slot = pointers[i].steps.at(0).operand;
    slots.at(slot) = launch.arguments.at(i);
    const auto tensor =
        std::ranges::find(form.plan.parameters, slot, &runtime::PlanParameter::slot);
    if (tensor == form.plan.parameters.end() || tensor->shape.empty()) continue;
    slots[slot + 1] = launch.bytes_from.at(i) / tensor->type.bytes();
  }
  return slots;
}

void emulate(const standin::Launch& launch) {
  static const Target target((launch.arch.starts_with("sm_") ? "cuda:" : "rocm:") + launch.arch);
  static const std::vector<Form> forms = engine_forms(target);
  const auto form = std::ranges::find_if(forms, [&](const Form& it) {
    const std::string& binary = it.code.binary;
    return std::mismatch(binary.begin(), binary.end(), launch.image).first == binary.end();
  });
  if (form == forms.end()) throw std::logic_error("no kernel of the engine has this binary");
  const std::vector<runtime::Launch>& launches = form->code.launches;
  const std::size_t function =
      std::ranges::find(launches, launch.symbol, &runtime::Launch::symbol) - launches.begin();
  const std::vector<std::int64_t> slots = slots_of(*form, function, launch);
  codegen::emulator::load(driver::backend_of(target), form->program, target.info())
      ->launch(
          {form->plan, form->code, slots.data(), function, launch.blocks, launch.arguments, {}});
  std::fprintf(stderr, "%s %s\n", launch.arch.c_str(), launch.captured ? "graph" : "stream");
}

[[gnu::constructor]] void install() { standin::on_launch(emulate); }

}  // namespace
}  // namespace warpfold
