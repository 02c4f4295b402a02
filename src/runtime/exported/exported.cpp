// Runs an exported library: picks its code for a device, and makes kernels and models of it.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "runtime/arrays/dlpack_codes.h"
#include "runtime/containers.h"
#include "runtime/cpu/host.h"
#include "runtime/driver.h"
#include "runtime/exported/c_calls.h"
#include "runtime/exported/manifest.h"
#include "runtime/exported/wire.h"
#include "runtime/fork.h"
#include "runtime/models/network.h"

namespace warpfold::runtime {
namespace {

struct Instance {
  int entry;
  Device device;
  Kernel kernel;
  std::optional<Model> model;
};

// Removes the kernels that follow those of the model's steps.
InputPacker::Source take_packers(const NetworkPlan& plan, std::vector<Kernel>& kernels) {
  std::size_t called = 0;
  for (const NetworkPlan::Phase& phase : plan.phases) {
    for (const NetworkPlan::Step& step : phase.steps) called = std::max(called, step.kernel + 1);
  }
  const std::vector<Kernel> packers(kernels.begin() + static_cast<std::ptrdiff_t>(called),
                                    kernels.end());
  kernels.resize(called);
  return [packers](DType type, std::size_t rank) -> std::optional<Kernel> {
    for (const Kernel& kernel : packers) {
      const PlanParameter& input = plan_of(kernel).parameters.at(0);
      if (input.type == type && input.shape.size() == rank) return kernel;
    }
    return std::nullopt;
  };
}

// It is never destroyed, as a driver may be gone by the time that the process ends.
class Opened {
 public:
  explicit Opened(const WarpfoldLibrary& library) : library_(library) {
    const std::string_view text = blob(0);
    const std::string_view line = text.substr(0, text.find('\n'));
    if (!line.starts_with(manifest_title))
      throw InputError("this library is damaged. Export it again");
    const std::string_view version = line.substr(manifest_title.size());
    const std::optional<int> known = known_wire_version(version);
    if (!known) {
      throw InputError(
          fmt::format("this library has format version {}, but its runtime reads only versions 1 "
                      "to {}. Link it with a newer Warpfold runtime",
                      version, wire_version));
    }
    version_ = *known;
    manifest_ = from_wire<Manifest>(text.substr(line.size() + 1), version_);
  }

  int entries() const { return static_cast<int>(manifest_.entries.size()); }

  const Instance& instance(int entry, Device device) {
    const auto wanted = [&](const Instance& it) {
      return it.entry == entry && it.device == device;
    };
    if (const Instance* found = instances_.find(wanted)) return *found;
    const std::scoped_lock lock(mutex_);
    if (const Instance* found = instances_.find(wanted)) return *found;
    return instances_.add(make(entry, device));
  }

 private:
  std::string_view blob(std::size_t index) const {
    return {library_.blobs[2 * index], library_.blobs[2 * index + 1]};
  }

  static const Manifest::Choice& choose(const Manifest::Entry& entry, Device device) {
    std::string found = device.name();
    std::vector<std::string_view> targets;
    const Manifest::Choice* best = nullptr;
    for (const Manifest::Choice& choice : entry.choices) {
      targets.push_back(choice.target);
      if (choice.device != device.kind) continue;
      context_of(device);  // Says if there is no such device.
      const std::string arch = devices(device.kind).at(device.index).arch;
      if (!choice.archs.empty() && choice.archs.front() == arch) return choice;
      const bool runs =
          choice.archs.empty() || (device == Device() ? host_runs(choice.archs.front())
                                                      : std::ranges::count(choice.archs, arch) > 0);
      if (runs && best == nullptr) best = &choice;
      found = fmt::format("{} ({})", device.name(), arch);
    }
    if (best != nullptr) return *best;
    throw Error(fmt::format(
        "this library has no code of {} for {}, only for {}. Export it for this device too",
        entry.name, found, fmt::join(targets, ", ")));
  }

  Kernel kernel_from(Plan plan, const CpuFunction*& next) const {
    if (plan.device != Device::Kind::cpu) return make_kernel(std::move(plan));
    std::vector<std::pair<Code, std::vector<CpuFunction>>> variants;
    for (PlanVariant& variant : plan.variants) {
      const std::size_t count = variant.code.launches.size();
      variants.emplace_back(std::move(variant.code), std::vector(next, next + count));
      next += count;
    }
    return make_kernel(std::move(plan), [variants = std::move(variants)](std::size_t i) {
      return BuiltVariant{variants[i].first, make_cpu_module(variants[i].second, nullptr)};
    });
  }

  Instance make(int entry, Device device) const {
    auto build =
        from_wire<Build>(blob(choose(manifest_.entries.at(entry), device).build), version_);
    const CpuFunction* next = library_.functions + build.first_function;
    std::vector<Kernel> kernels;
    for (Plan& plan : build.kernels) kernels.push_back(kernel_from(std::move(plan), next));
    if (!build.network) return {entry, device, kernels.at(0)};
    for (const Kernel& kernel : kernels) kernel.load(device);
    const std::string_view bytes = blob(build.weights);
    const Weights weights{std::make_shared<WeightBlock>(
        Array::view(const_cast<char*>(bytes.data()), {std::ssize(bytes)}, u8))};
    build.network->device = device;
    InputPacker::Source packers = take_packers(*build.network, kernels);
    const auto network = std::make_shared<Network>(*std::move(build.network), std::move(kernels),
                                                   weights, std::move(packers));
    network->load(device);
    return {entry, device, {}, Model(network)};
  }

  const WarpfoldLibrary& library_;
  int version_ = wire_version;
  Manifest manifest_;
  ForkSafeMutex mutex_;
  GrowingList<Instance> instances_;
};

Opened& open(WarpfoldLibrary& library) {
  const std::atomic_ref state(library.state);
  void* opened = state;
  if (opened == nullptr) {
    auto fresh = std::make_unique<Opened>(library);
    if (state.compare_exchange_strong(opened, fresh.get())) opened = fresh.release();
  }
  return *static_cast<Opened*>(opened);
}

}  // namespace
}  // namespace warpfold::runtime

using namespace warpfold;
using namespace warpfold::runtime;

WarpfoldStatus warpfold_library_load(WarpfoldLibrary* library, DLDevice device) {
  return guarded([&] {
    Opened& opened = open(*library);
    for (int entry = 0; entry < opened.entries(); ++entry) {
      const Instance& instance = opened.instance(entry, device_from(device));
      if (!instance.model) instance.kernel.load(instance.device);
    }
  });
}

WarpfoldStatus warpfold_library_call(WarpfoldLibrary* library, int entry,
                                     const WarpfoldArgument* arguments, int count,
                                     const WarpfoldRunOptions* options,
                                     std::size_t* workspace_bytes) {
  return guarded([&] {
    const CCall call(arguments, count, options);
    const Instance& instance = open(*library).instance(entry, call.device());
    if (workspace_bytes != nullptr) {
      *workspace_bytes = instance.model ? call.workspace_bytes(*instance.model)
                                        : instance.kernel.workspace_bytes(call.arguments());
    } else if (instance.model) {
      call.run(*instance.model);
    } else {
      instance.kernel.run(call.arguments(), call.options());
    }
  });
}

WarpfoldStatus warpfold_library_synchronize(DLDevice device, void* stream) {
  return guarded([&] { Stream(device_from(device), stream).synchronize(); });
}

const char* warpfold_library_error() { return last_error(); }
