#include "driver/stored.h"

#include <fmt/format.h>

#include <utility>

#include "codegen/llvm/hash.h"
#include "driver/cache.h"
#include "driver/jit.h"
#include "runtime/manifest.h"
#include "runtime/wire.h"

namespace warpfold::driver {
namespace {

// Plans are written as they are in exported libraries.
std::string first_line() { return fmt::format("warpfold plan {}\n", runtime::manifest_version); }

// This line comes before that one. Early pickles have none, and no flipped bit can make one of
// them.
constexpr std::string_view checksum_title = "checksum ";
std::string checksum_line(std::string_view rest) {
  return fmt::format("{}{}\n", checksum_title, codegen::strong_hash({rest}));
}

}  // namespace

runtime::Plan complete_plan(const Operator& op, const Target& target) {
  std::vector<runtime::Code> codes;
  const auto keep = [&](const ir::Program& program, const runtime::Code& code) {
    codes.emplace_back(code).binary = cached_binary(program, target.info(), backend_of(target));
    return runtime::make_cpu_module({}, nullptr);
  };
  // Loading builds the variants in order. This kernel is never run, so it needs no real device.
  const Kernel kernel = make_jit_kernel(op, target, Device::Kind::cpu, false, keep);
  kernel.load({});
  runtime::Plan plan = runtime::plan_of(kernel);
  plan.device = target.device_kind();
  for (std::size_t i = 0; i < codes.size(); ++i) plan.variants[i].code = std::move(codes[i]);
  return plan;
}

Kernel kernel_from(runtime::Plan plan) {
  const Target target(plan.target);
  if (!target.is_gpu() && !target.has_device()) {
    throw Error(fmt::format(
        "this processor cannot run code for {}. Compile for an older level, such as cpu:x86-64-v2",
        target.name()));
  }
  std::vector<runtime::Code> codes;
  for (runtime::PlanVariant& variant : plan.variants)
    codes.push_back(std::exchange(variant.code, {}));
  return runtime::make_kernel(std::move(plan), [target, codes = std::move(codes)](std::size_t i) {
    return runtime::BuiltVariant{codes[i], backend_of(target).load(codes[i])};
  });
}

std::string store_kernel(const Operator& op, const Target& target) {
  const std::string plan = first_line() + runtime::to_wire(complete_plan(op, target));
  return checksum_line(plan) + plan;
}

Kernel restore_kernel(std::string_view bytes) {
  if (bytes.starts_with(checksum_title)) {
    const std::string_view rest = bytes.substr(bytes.find('\n') + 1);
    if (!bytes.starts_with(checksum_line(rest))) {
      throw InputError("this stored kernel is damaged. Compile and pickle it again");
    }
    bytes = rest;
  }
  if (!bytes.starts_with(first_line())) {
    throw InputError(
        "this stored kernel is damaged, or is in the format of a later Warpfold. Upgrade, or "
        "compile it again");
  }
  return kernel_from(runtime::from_wire<runtime::Plan>(bytes.substr(first_line().size())));
}

}  // namespace warpfold::driver
