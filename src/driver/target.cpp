// Target strings, and the back ends that they name.
#include "warpfold/target.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <ranges>
#include <utility>

#include "driver/jit.h"
#include "runtime/containers.h"
#include "runtime/settings.h"

namespace warpfold {
namespace {

constexpr std::string_view usage =
    "A target is kind[:arch][,warp=N][,invariant][,math=strict|fast|tf32|bf16], such as "
    "rocm:gfx1100,warp=64";
// In the order of Math.
constexpr std::array<std::string_view, 4> math_names{"strict", "fast", "tf32", "bf16"};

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

struct Options {
  std::optional<int> warp;
  std::optional<Math> math;
  bool invariant = false;

  // Whether `option` is known, and agrees with those before it.
  bool add(std::string_view option) {
    const auto settle = [](auto& slot, auto value) {
      return std::exchange(slot, value).value_or(value) == value;
    };
    const std::size_t equals = option.find('=');
    if (equals == std::string_view::npos) {
      invariant = option == "invariant";
      return invariant;
    }
    const std::string_view key = option.substr(0, equals);
    const std::string_view value = option.substr(equals + 1);
    if (key == "warp") {
      const int lanes = runtime::parse_number<int>(value).value_or(0);
      return lanes > 0 && settle(warp, lanes);
    }
    const auto* const level = std::ranges::find(math_names, value);
    return key == "math" && level != math_names.end() &&
           settle(math, static_cast<Math>(level - math_names.begin()));
  }
};

ir::TargetInfo describe(const codegen::Backend& backend, const std::string& arch,
                        std::optional<int> warp_size) {
  try {
    return backend.describe(arch, warp_size);
  } catch (const InputError&) {
    throw;
  } catch (const Error& absent) {
    if (!arch.empty()) throw;
    throw Error(fmt::format("{}. To compile or check with no device, name a target such as {}",
                            absent.what(), backend.representative_targets().front()));
  }
}

// The parts between commas, in lower case and without the spaces that follow a comma.
std::vector<std::string> parts_of(const std::string& text) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == ',') {
      parts.emplace_back();
    } else if (c != ' ' || !parts.back().empty()) {
      parts.back() += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    }
  }
  return parts;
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

Target::Target(const std::string& text) {
  const std::vector<std::string> parts = parts_of(text);
  const std::string& head = parts.front();
  const std::size_t colon = head.find(':');
  const codegen::Backend& backend = backend_named(head.substr(0, colon));
  const std::string arch = colon == std::string::npos ? "" : head.substr(colon + 1);
  if (colon != std::string::npos && arch.empty()) {
    throw InputError(fmt::format("the target '{}' has no arch after its colon. {}", text, usage));
  }
  Options options;
  for (const std::string& option : parts | std::views::drop(1)) {
    if (options.add(option)) continue;
    throw InputError(fmt::format("bad option '{}' in the target '{}'. {}", option, text, usage));
  }
  ir::TargetInfo info = describe(backend, arch, options.warp);
  info.math = options.math.value_or(Math::strict);
  info_ = std::make_shared<const ir::TargetInfo>(std::move(info));
  batch_invariant_ = options.invariant;
}

std::string Target::name() const {
  std::string text = info_->name;
  if (batch_invariant_) text += ",invariant";
  if (math() == Math::strict) return text;
  return fmt::format("{},math={}", text, math_names.at(static_cast<std::size_t>(math())));
}
Math Target::math() const { return info_->math; }
bool Target::has_fma() const { return info_->has_fma; }
bool Target::is_gpu() const { return info_->gpu; }
int Target::warp_size() const { return info_->warp_size; }
int Target::max_threads() const { return info_->max_threads; }
int Target::vector_bytes() const { return info_->vector_bytes; }
int Target::multiprocessors() const { return info_->multiprocessors; }
int Target::vector_registers() const { return info_->vector_registers; }
std::int64_t Target::cache_bytes() const {
  if (!info_->gpu) return info_->cache_bytes;
  return info_->static_shared_bytes > 0 ? info_->static_shared_bytes : info_->shared_bytes;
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
