// Loaded code, and the seam through which a JIT or the emulator supplies it to the runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/plan.h"

namespace warpfold::runtime {

/// One launch with its formulas evaluated.
struct LaunchCall {
  const Plan& plan;
  const Code& code;
  const std::int64_t* slots;
  std::size_t index;  ///< Into code.launches.
  std::int64_t blocks;
  std::span<const std::int64_t> arguments;  ///< The pointers, then the words.
  const RunOptions& options;
};

/// One variant's code, loaded on one device.
class Module {
 public:
  virtual ~Module() = default;
  virtual void launch(const LaunchCall& call) = 0;
};

/// A module of CPU functions, one a launch. `owner` keeps their code alive.
std::unique_ptr<Module> make_cpu_module(std::vector<CpuFunction> functions,
                                        std::shared_ptr<void> owner);

struct BuiltVariant {
  Code code;
  /// Code that runs on the host. If null, the device's driver loads `code.binary`.
  std::unique_ptr<Module> module;
};

/// Builds the variant at a position in the plan. It is called once a variant, unless it throws.
using VariantBuilder = std::function<BuiltVariant(std::size_t)>;

/// Without a builder, each variant's code must be in the plan.
Kernel make_kernel(Plan plan, VariantBuilder builder = {});

const Plan& plan_of(const Kernel& kernel);

/// Gives row-major memory on a call's device from the caller's own pool, such as PyTorch's. The
/// pool reuses memory in the order of the call's stream, so it may be dropped once work is queued.
using Allocator = std::function<Array(std::vector<std::int64_t> shape, DType type)>;

/// Kernel::run, which takes a workspace that the options lack from `allocator`, if that is set.
void run_kernel(const Kernel& kernel, std::span<const Argument> arguments,
                const RunOptions& options, const Allocator& allocator);

/// Kernel::load and Kernel::run for one layer of a model. A GPU's index errors then name the layer,
/// and are left for the model to raise.
void load_layer(const Kernel& kernel, std::string_view layer, Device device);
void run_layer(const Kernel& kernel, std::string_view layer, std::span<const Argument> arguments,
               const RunOptions& options);

}  // namespace warpfold::runtime
