// Runs a plan: picks a variant, builds and loads it on first use, and queues its launches.
#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <optional>

#include "runtime/arguments.h"
#include "runtime/arrays/layout.h"
#include "runtime/containers.h"
#include "runtime/cpu/threads.h"
#include "runtime/driver.h"
#include "runtime/fork.h"
#include "runtime/models/recording.h"
#include "runtime/workspace.h"

namespace warpfold {
namespace runtime {
namespace {

/// Work on tensors this small takes about as long as it does to wake other threads.
constexpr std::int64_t few_elements = 4096;

int default_threads(const Plan& plan, const std::int64_t* slots) {
  for (const PlanParameter& parameter : plan.parameters) {
    const std::span shape(slots + parameter.slot + 1, parameter.shape.size());
    if (element_count(shape, 1) > few_elements) return default_thread_count();
  }
  return 1;
}

/// A graph holds only the address of its code, and nothing tells us when the graph is destroyed.
void keep_for_good(std::shared_ptr<Module> module) {
  static auto* const kept = new GrowingList<std::shared_ptr<Module>>;
  kept->add(std::move(module));
}

}  // namespace

class Executable {
 public:
  Executable(Plan plan, VariantBuilder builder)
      : plan_(std::move(plan)), builder_(std::move(builder)), variants_(plan_.variants.size()) {}

  const Plan& plan() const { return plan_; }

  void run(std::span<const Argument> arguments, const RunOptions& options,
           const Allocator& allocator = {}, std::optional<std::string_view> layer = {},
           Recording* recording = nullptr) {
    StackArray<std::int64_t> storage(plan_.slots);
    std::int64_t* slots = storage.data();
    const auto [device, empty] = bind_arguments(plan_, arguments, slots);
    check_stream(options.stream, device);
    if (options.threads < 0) {
      throw InputError(fmt::format("{} cannot run on {} threads. Ask for 1 or more, or 0 for all",
                                   plan_.name, options.threads));
    }
    if (empty) return;
    Context& context = context_of(device);
    if (!layer) context.error_words().raise();
    const bool chosen = options.threads != 0 || device.kind != Device::Kind::cpu;
    slots[threads_slot] = chosen ? std::max(options.threads, 1) : default_threads(plan_, slots);

    const std::size_t variant = choose(slots);
    void* stream = options.stream.handle();
    Module& module = module_for(variant, context, stream);
    const Code& code = variants_[variant].built.code;

    std::optional<Scratch> scratch;
    if (const std::size_t bytes = workspace_bytes(code, slots); bytes != 0) {
      void* workspace = options.workspace.data();
      if (workspace != nullptr) {
        check_workspace(options.workspace, bytes);
      } else {
        workspace =
            scratch.emplace(plan_.name, allocator, workspaces_, context, stream, bytes).data();
      }
      slots[workspace_slot] = reinterpret_cast<std::int64_t>(workspace);
    }

    // On the host a call is over when it returns, so it can have an error word of its own.
    std::int32_t own_error = 0;
    std::int32_t& error = recording != nullptr ? recording->error_word() : own_error;
    error = 0;
    const bool queued = code.sets_error && device.kind != Device::Kind::cpu;
    slots[error_slot] = reinterpret_cast<std::int64_t>(
        queued ? context.error_words().word_for(layer.value_or(plan_.name)) : &error);
    bool is_repeatable = recording != nullptr && !scratch;
    for (std::size_t i = 0; i < code.launches.size(); ++i) {
      is_repeatable &= launch(module, code, i, slots, options, recording);
    }
    if (is_repeatable) recording->complete(plan_.name);
    if (error != 0) report_index_error(plan_.name);
  }

  void load_all(Device device, std::optional<std::string_view> layer = {}) {
    if (device.kind != plan_.device) {
      throw InputError(fmt::format("cannot load {} on {}: this kernel for {} runs on {}",
                                   plan_.name, device.name(), plan_.target,
                                   Device{plan_.device}.name()));
    }
    Context& context = context_of(device);
    for (std::size_t variant = 0; variant < variants_.size(); ++variant) {
      load(variant, context);
      if (layer && variants_[variant].built.code.sets_error) context.error_words().word_for(*layer);
    }
  }

  std::size_t workspace_bytes(std::span<const Argument> arguments) {
    StackArray<std::int64_t> slots(plan_.slots);
    if (bind_arguments(plan_, arguments, slots.data()).empty) return 0;
    // The most that a run takes unless it is asked for more.
    slots.data()[threads_slot] = plan_.device == Device::Kind::cpu ? usable_cores() : 1;
    return workspace_bytes(build(choose(slots.data())).code, slots.data());
  }

 private:
  struct Loaded {
    Loaded(Context& context, std::unique_ptr<Module> module)
        : context(context), module(std::move(module)) {}
    Context& context;
    std::shared_ptr<Module> module;
    std::atomic<bool> captured = false;
  };

  struct VariantState {
    ForkSafeMutex mutex;
    std::atomic<bool> ready = false;
    BuiltVariant built;  ///< Constant once it is ready.
    GrowingList<Loaded> loaded;
  };

  std::size_t choose(const std::int64_t* slots) const {
    for (std::size_t i = 0; i < plan_.variants.size(); ++i) {
      if (plan_.variants[i].guard.evaluate(slots) != 0) return i;
    }
    std::string message = fmt::format("no variant of {} fits", plan_.name);
    for (const PlanParameter& parameter : plan_.parameters) {
      if (parameter.role == PlanParameter::Role::scalar) continue;
      const std::span shape(slots + parameter.slot + 1, parameter.shape.size());
      message += fmt::format(" {} [{}],", parameter.name, fmt::join(shape, ", "));
    }
    message += " as one of these must hold:";
    for (const PlanVariant& variant : plan_.variants) message += "\n  " + variant.guard_text;
    throw InputError(message);
  }

  const BuiltVariant& build(std::size_t variant) {
    VariantState& state = variants_[variant];
    if (state.ready) return state.built;
    const std::scoped_lock lock(state.mutex);
    if (!state.ready) {
      state.built = builder_ ? builder_(variant) : BuiltVariant{plan_.variants[variant].code};
      state.ready = true;
    }
    return state.built;
  }

  Loaded* find_loaded(std::size_t variant, const Context& context) const {
    return variants_[variant].loaded.find([&](Loaded& it) { return &it.context == &context; });
  }

  Module& load(std::size_t variant, Context& context) {
    const BuiltVariant& built = build(variant);
    if (built.module) return *built.module;
    VariantState& state = variants_[variant];
    const std::scoped_lock lock(state.mutex);
    if (const Loaded* loaded = find_loaded(variant, context)) return *loaded->module;
    if (built.code.sets_error) context.error_words().word_for(plan_.name);
    return *state.loaded.add(context, context.load(built.code)).module;
  }

  Module& module_for(std::size_t variant, Context& context, void* stream) {
    Loaded* loaded = find_loaded(variant, context);
    if (!context.capturing(stream)) {
      return loaded != nullptr ? *loaded->module : load(variant, context);
    }
    if (loaded == nullptr) {
      throw InputError(
          fmt::format("a graph cannot capture {}, which is not loaded. Call Kernel::load, or make "
                      "the same call once, before the capture",
                      plan_.name));
    }
    if (!loaded->captured.exchange(true)) keep_for_good(loaded->module);
    return *loaded->module;
  }

  std::size_t workspace_bytes(const Code& code, const std::int64_t* slots) const {
    const std::int64_t bytes = code.workspace_bytes.evaluate(slots);
    if (bytes >= 0) return bytes;
    throw InputError(fmt::format("{} needs more workspace than any memory holds. Use smaller sizes",
                                 plan_.name));
  }

  void check_workspace(std::span<std::byte> workspace, std::size_t bytes) const {
    const bool aligned = reinterpret_cast<std::uintptr_t>(workspace.data()) % max_alignment == 0;
    if (aligned && workspace.size() >= bytes) return;
    throw InputError(fmt::format(
        "{} needs a workspace of {} bytes aligned to {}, but was given {} bytes at {}", plan_.name,
        bytes, max_alignment, workspace.size(), fmt::ptr(workspace.data())));
  }

  // Returns whether `recording` can repeat it.
  bool launch(Module& module, const Code& code, std::size_t index, const std::int64_t* slots,
              const RunOptions& options, Recording* recording) const {
    const Launch& launch = code.launches[index];
    const std::int64_t blocks = launch.blocks.evaluate(slots);
    if (blocks <= 0) return true;
    StackArray<std::int64_t> values(launch.pointers.size() + launch.words.size());
    std::int64_t* end = values.data();
    for (const Formula& pointer : launch.pointers) *end++ = pointer.evaluate(slots);
    for (const Formula& word : launch.words) *end++ = word.evaluate(slots);
    const LaunchCall call{plan_, code, slots, index, blocks, {values.data(), end}, options};
    module.launch(call);
    const auto native = recording != nullptr ? CpuLaunch::of(module, call) : std::nullopt;
    if (native) recording->add(*native, call.arguments);
    return native.has_value();
  }

  const Plan plan_;
  const VariantBuilder builder_;
  std::vector<VariantState> variants_;
  GrowingList<Workspace> workspaces_;
};

Kernel make_kernel(Plan plan, VariantBuilder builder) {
  return Kernel(std::make_shared<Executable>(std::move(plan), std::move(builder)));
}

const Plan& plan_of(const Kernel& kernel) { return kernel.executable().plan(); }

void run_kernel(const Kernel& kernel, std::span<const Argument> arguments,
                const RunOptions& options, const Allocator& allocator) {
  kernel.executable().run(arguments, options, allocator);
}

void load_layer(const Kernel& kernel, std::string_view layer, Device device) {
  kernel.executable().load_all(device, layer);
}

void run_layer(const Kernel& kernel, std::string_view layer, std::span<const Argument> arguments,
               const RunOptions& options) {
  kernel.executable().run(arguments, options, {}, layer);
}

void record_layer(const Kernel& kernel, std::string_view layer, std::span<const Argument> arguments,
                  const RunOptions& options, Recording& recording) {
  kernel.executable().run(arguments, options, {}, layer, &recording);
}

}  // namespace runtime

runtime::Executable& Kernel::executable() const {
  if (!executable_) throw InputError("this Kernel is empty. Assign it the result of compile");
  return *executable_;
}

void Kernel::run(std::span<const Argument> arguments, const RunOptions& options) const {
  executable().run(arguments, options);
}

std::vector<Array> Kernel::allocate_outputs(std::span<const Argument> inputs) const {
  const runtime::Plan& plan = executable().plan();
  auto [device, shapes] = runtime::output_shapes(plan, inputs);
  std::vector<Array> outputs;
  for (const runtime::PlanParameter& parameter : plan.parameters) {
    if (parameter.role != runtime::PlanParameter::Role::output) continue;
    outputs.emplace_back(std::move(shapes[outputs.size()]), parameter.type, device);
  }
  return outputs;
}

void Kernel::load(Device device) const { executable().load_all(device); }

std::size_t Kernel::workspace_bytes(std::span<const Argument> arguments) const {
  return executable().workspace_bytes(arguments);
}

}  // namespace warpfold
