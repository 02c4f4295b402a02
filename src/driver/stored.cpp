#include "driver/stored.h"

#include <fmt/format.h>

#include <utility>

#include "codegen/hash.h"
#include "driver/jit.h"
#include "driver/plan_builder.h"
#include "runtime/exported/wire.h"

namespace warpfold::driver {
namespace {

// Plans are written as they are in exported libraries.
constexpr std::string_view plan_title = "warpfold plan ";

// A checksum precedes the version. The oldest pickles have none, and the two titles differ too much
// for a flipped bit to turn one into the other.
constexpr std::string_view checksum_title = "checksum ";
std::string checksum_line(std::string_view rest) {
  return fmt::format("{}{}\n", checksum_title, codegen::strong_hash({rest}));
}

}  // namespace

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
  const std::string plan = fmt::format("{}{}\n{}", plan_title, runtime::wire_version,
                                       runtime::to_wire(PlanBuilder(op, target).complete()));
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
  const std::string_view line = bytes.substr(0, bytes.find('\n'));
  const std::optional<int> version =
      line.starts_with(plan_title) && line.size() < bytes.size()
          ? runtime::known_wire_version(line.substr(plan_title.size()))
          : std::nullopt;
  if (!version) {
    throw InputError(
        "this stored kernel is damaged, or is in the format of a later Warpfold. Upgrade, or "
        "compile it again");
  }
  return kernel_from(runtime::from_wire<runtime::Plan>(bytes.substr(line.size() + 1), *version));
}

}  // namespace warpfold::driver
