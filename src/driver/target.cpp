// Target strings, and the back ends that they name.
#include "warpfold/target.h"

#include <fmt/format.h>

#include <algorithm>

#include "driver/jit.h"
#include "runtime/containers.h"
#include "runtime/settings.h"

namespace warpfold {
namespace {

constexpr std::string_view usage =
    "A target is kind[:arch][,warp=N][,invariant], such as rocm:gfx1100,warp=64";
constexpr std::string_view invariant = ",invariant";

const codegen::Backend& backend_named(std::string_view kind) {
  std::vector<std::string_view> kinds;
  for (const codegen::Registration& entry : codegen::registrations()) {
    kinds.push_back(entry.kind);
    if (entry.kind != kind) continue;
    if (entry.backend != nullptr) return entry.backend();
    throw Error(fmt::format("the {} back end is not in this build: {}", kind, entry.absence));
  }
  throw InputError(fmt::format("unknown target kind '{}'; the kinds are {}. {}", kind,
                               fmt::join(kinds, ", "), usage));
}

int parse_warp(std::string_view option, const std::string& text) {
  constexpr std::string_view key = "warp=";
  if (option.starts_with(key)) {
    const int warp = runtime::parse_number<int>(option.substr(key.size())).value_or(0);
    if (warp > 0) return warp;
  }
  throw InputError(fmt::format("bad option '{}' in the target '{}'. {}", option, text, usage));
}

// The first back end that has the device and can compile. No other kind's driver is opened.
Target first_target_for(Device device) {
  std::string problems;
  for (const codegen::Registration& entry : codegen::registrations()) {
    if (entry.backend == nullptr || entry.backend().device_kind() != device.kind) continue;
    try {
      const std::vector<DeviceInfo> present = devices(device.kind);
      const auto found = std::ranges::find(present, device, &DeviceInfo::device);
      if (found == present.end()) throw Error("There is no such device");
      entry.backend().toolchain();
      return entry.backend().describe_device(*found).name;
    } catch (const Error& error) {
      if (!problems.ends_with(error.what())) problems += fmt::format(". {}", error.what());
    }
  }
  throw Error("no back end can compile for " + device.name() + problems);
}

}  // namespace

const codegen::Backend& driver::backend_of(const Target& target) {
  return backend_named(target.info().kind);
}

Target::Target(const std::string& text) : batch_invariant_(text.ends_with(invariant)) {
  const std::size_t comma = text.find(',');
  const std::string head = text.substr(0, comma);
  const std::size_t colon = head.find(':');
  const codegen::Backend& backend = backend_named(head.substr(0, colon));
  const std::string arch = colon == std::string::npos ? "" : head.substr(colon + 1);
  if (colon != std::string::npos && arch.empty()) {
    throw InputError(fmt::format("the target '{}' has no arch after its colon. {}", text, usage));
  }
  std::optional<int> warp;
  const std::size_t end = text.size() - (batch_invariant_ ? invariant.size() : 0);
  if (comma < end) warp = parse_warp(std::string_view(text).substr(0, end).substr(comma + 1), text);
  info_ = std::make_shared<const ir::TargetInfo>(backend.describe(arch, warp));
}

std::string Target::name() const {
  return info_->name + std::string(batch_invariant_ ? invariant : "");
}
bool Target::is_gpu() const { return info_->gpu; }
int Target::warp_size() const { return info_->warp_size; }
int Target::max_threads() const { return info_->max_threads; }
int Target::vector_bytes() const { return info_->vector_bytes; }
int Target::vector_registers() const { return info_->vector_registers; }
std::int64_t Target::cache_bytes() const {
  return info_->gpu ? info_->shared_bytes : info_->cache_bytes;
}
Device::Kind Target::device_kind() const { return info_->device; }

bool Target::has_device() const {
  try {
    return driver::backend_of(*this).runs_on(*info_, devices(device_kind()).front());
  } catch (const Error&) {
    return false;
  }
}

std::vector<Target> representative_targets() {
  std::vector<Target> targets;
  for (const codegen::Registration& entry : codegen::registrations()) {
    if (entry.backend == nullptr) continue;
    for (const std::string& text : entry.backend().representative_targets())
      targets.emplace_back(text);
  }
  return targets;
}

std::vector<BackendStatus> backend_status() {
  std::vector<BackendStatus> report;
  for (const codegen::Registration& entry : codegen::registrations()) {
    BackendStatus& status = report.emplace_back(BackendStatus{
        std::string(entry.kind), entry.backend != nullptr, std::string(entry.absence)});
    if (!status.built) continue;
    try {
      status.toolchain = entry.backend().toolchain();
      status.can_compile = true;
    } catch (const Error& error) {
      status.toolchain = error.what();
    }
    try {
      status.devices = devices(entry.backend().device_kind());
    } catch (const Error& error) {
      status.device_problem = error.what();
    }
  }
  return report;
}

Target target_for(Device device) {
  // Callers ask at every new shape, and finding out loads a compiler.
  using Choice = std::pair<Device, Target>;
  static auto* const chosen = new runtime::GrowingList<Choice>;
  if (const Choice* found = chosen->find([&](const Choice& it) { return it.first == device; }))
    return found->second;
  return chosen->add(device, device.kind == Device::Kind::cpu ? "cpu" : first_target_for(device))
      .second;
}

}  // namespace warpfold
