#include "runtime/network.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "runtime/arena.h"
#include "runtime/layout.h"

namespace warpfold::runtime {
namespace {

using Home = NetworkPlan::Home;
using Numbers = std::vector<std::int64_t>;

constexpr int buffer_bits = 44;  // No buffer has this many address bits.

void evaluate(const std::vector<Formula>& formulas, const Numbers& slots, Numbers& values) {
  values.resize(formulas.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = formulas[i].evaluate(slots.data());
}

std::optional<std::int64_t> lone(const Formula& formula, Formula::Op op) {
  if (formula.steps.size() != 1 || formula.steps[0].op != op) return std::nullopt;
  return formula.steps[0].operand;
}

std::int64_t address_of(const Array& array) { return reinterpret_cast<std::int64_t>(array.data()); }

std::size_t round_up(std::size_t bytes) {
  return (bytes + max_alignment - 1) / max_alignment * max_alignment;
}

bool holds(std::span<std::byte> workspace, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(workspace.data());
  return address != 0 && address % max_alignment == 0 && workspace.size() >= bytes;
}

}  // namespace

// What one run needs on the host. It is worked out again only when the sizes change.
class Network::Session : public Claimable {
 public:
  explicit Session(Network& network)
      : network_(network),
        plan_(network.plan_),
        slots_(plan_.slots),
        given_(plan_.slots),
        shapes_(plan_.buffers.size()),
        addresses_(plan_.buffers.size()) {
    // The steps of all phases are numbered in one sequence, and a size read counts as a step.
    std::vector<std::optional<Lifetime>> lifetimes(plan_.buffers.size());
    std::vector<std::vector<std::size_t>> born(plan_.phases.size());
    std::vector<std::size_t> starts;
    std::size_t time = 0;
    for (std::size_t p = 0; p < plan_.phases.size(); ++p, ++time) {
      const auto use = [&](const NetworkPlan::View& view) {
        std::optional<Lifetime>& lifetime = lifetimes[view.buffer];
        if (!lifetime) born[p].push_back(view.buffer);
        lifetime = {lifetime ? lifetime->first : time, time};
      };
      starts.push_back(time);
      for (const NetworkPlan::Step& step : plan_.phases[p].steps) {
        std::ranges::for_each(step.tensors, use);
        ++time;
      }
      if (const auto& read = plan_.phases[p].read) use(read->count);
    }
    for (const std::optional<Lifetime>& lifetime : lifetimes) used_.push_back(lifetime.has_value());
    for (std::size_t p = 0; p < plan_.phases.size(); ++p) {
      std::vector<Lifetime> blocks;
      for (std::size_t i = 0; i < plan_.phases[p].steps.size(); ++i) {
        blocks.push_back({starts[p] + i, starts[p] + i});
      }
      for (const std::size_t buffer : born[p]) {
        const bool held = plan_.buffers[buffer].home == Home::arena;
        blocks.push_back(held ? *lifetimes[buffer] : Lifetime{time + buffer, time + buffer});
      }
      phases_.emplace_back(plan_.phases[p], starts[p], std::move(born[p]), std::move(blocks));
    }
  }

  std::size_t run(Device device, std::span<const Array> inputs, std::vector<Array>& outputs,
                  const RunOptions& options, const RunHooks& hooks) {
    device_ = device;
    options_ = options;
    hooks_ = &hooks;
    bind_inputs(inputs);
    check_stream(options.stream, device);
    Context& context = context_of(device);
    context.error_words().raise();
    if (context.capturing(options.stream.handle())) network_.prepare_capture(device);
    weights_ = address_of(network_.load(device));
    outputs.resize(network_.outputs_.size());
    std::size_t bytes = 0;
    for (std::size_t p = 0; p < phases_.size(); ++p) {
      Phase& phase = phases_[p];
      if (planned_ <= p) {
        plan(phase);
        planned_ = p + 1;
      }
      const std::int64_t arena = take_arena(p, options.workspace);
      bind_buffers(phase, arena, inputs, outputs);
      if (p == 0) bytes += pack_inputs(inputs, options.workspace);
      for (std::size_t i = 0; i < phase.calls.size(); ++i) call(phase, i, arena);
      if (phase.plan.read) read_size(*phase.plan.read, p + 1);
      bytes += phase.total;
    }
    return bytes;
  }

  void finish() {
    for (Phase& phase : phases_) phase.arena.reset();
    packed_.reset();
    options_ = {};
    release();
  }

 private:
  struct Call {
    struct Operand {
      Numbers shape;
      Numbers strides;
      std::int64_t offset = 0;  // In bytes.
    };
    std::vector<Operand> tensors;
    std::vector<Argument> arguments;
  };

  // The blocks of its arena are each step's workspace, and then the buffers that it first uses.
  struct Phase {
    Phase(const NetworkPlan::Phase& source, std::size_t first_step, std::vector<std::size_t> born,
          std::vector<Lifetime> blocks)
        : plan(source),
          start(first_step),
          buffers(std::move(born)),
          lifetimes(std::move(blocks)),
          planner(lifetimes),
          calls(source.steps.size()),
          bytes(lifetimes.size()),
          offsets(lifetimes.size()) {}

    const NetworkPlan::Phase& plan;
    std::size_t start;
    std::vector<std::size_t> buffers;
    std::vector<Lifetime> lifetimes;
    ArenaPlanner planner;
    std::vector<Call> calls;
    Numbers bytes;
    Numbers offsets;
    std::size_t total = 0;
    std::optional<Scratch> arena;
  };

  void set_slot(std::size_t slot, std::int64_t value, std::size_t phase) {
    if (slots_[slot] != value) planned_ = std::min(planned_, phase);
    slots_[slot] = value;
  }

  bool fits_kernels(const Array& array) const {
    return array.size() == 0 || (layout_of(array).row_major() && !array.is_conjugated() &&
                                 address_of(array) % plan_.alignment == 0);
  }

  [[noreturn]] void refuse_shape(std::size_t input, const Array& array) const {
    const NetworkPlan::Buffer& buffer = plan_.buffers[input];
    const std::string here = fmt::format("[{}]", fmt::join(shapes_[input], ", "));
    const bool differs = array.shape().size() == buffer.shape.size() && here != buffer.shape_text;
    throw InputError(fmt::format("the input {} must have shape {}{}, but has [{}]", buffer.name,
                                 buffer.shape_text, differs ? ", here " + here : "",
                                 fmt::join(array.shape(), ", ")));
  }

  void bind_inputs(std::span<const Array> inputs) {
    if (inputs.size() != network_.inputs_.size()) {
      std::vector<std::string> names;
      for (const Port& port : network_.inputs_) names.push_back(port.name);
      throw InputError(fmt::format("the model takes {} input{} ({}), but was given {}",
                                   names.size(), names.size() == 1 ? "" : "s",
                                   fmt::join(names, ", "), inputs.size()));
    }
    given_.assign(given_.size(), false);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const NetworkPlan::Buffer& buffer = plan_.buffers[i];
      const Array& input = inputs[i];
      if (input.type() != buffer.type) {
        throw InputError(fmt::format("the input {} must have type {}, but has {}", buffer.name,
                                     buffer.type.name(), input.type().name()));
      }
      // An input that only set a shape or an axis may stay on the host.
      if (input.device() != device_ && used_[i]) {
        throw InputError(
            fmt::format("the input {} is on {}, but the model runs on {}. Move it with Array::to",
                        buffer.name, input.device().name(), device_.name()));
      }
      if (input.shape().size() != buffer.shape.size()) refuse_shape(i, input);
      if (input.size() != 0 && input.data() == nullptr) {
        throw InputError(fmt::format("the input {} has no data", buffer.name));
      }
      for (std::size_t d = 0; d < buffer.shape.size(); ++d) {
        const auto slot = lone(buffer.shape[d], Formula::Op::slot);
        if (!slot || given_[*slot]) continue;
        set_slot(*slot, input.shape()[d], 0);
        given_[*slot] = true;
      }
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      evaluate(plan_.buffers[i].shape, slots_, shapes_[i]);
      if (inputs[i].shape() != shapes_[i]) refuse_shape(i, inputs[i]);
      addresses_[i] = address_of(inputs[i]);
    }
  }

  // The copies follow the first arena in the caller's workspace, if that has room for them.
  std::size_t pack_inputs(std::span<const Array> inputs, std::span<std::byte> workspace) {
    const auto bytes_of = [&](std::size_t i) -> std::size_t {
      const bool packs = used_[i] && !fits_kernels(inputs[i]);
      return packs ? round_up(inputs[i].size() * inputs[i].type().bytes()) : 0;
    };
    std::size_t total = 0;
    for (std::size_t i = 0; i < inputs.size(); ++i) total += bytes_of(i);
    if (total == 0) return 0;
    const std::size_t start = round_up(phases_[0].total);
    std::int64_t next = holds(workspace, start + total)
                            ? reinterpret_cast<std::int64_t>(&workspace[start])
                            : take(packed_, network_.packed_inputs_, total);
    options_.workspace = {};
    for (std::size_t i = 0; i < inputs.size(); next += bytes_of(i++)) {
      if (bytes_of(i) == 0) continue;
      addresses_[i] = next;
      network_.packer_.pack(plan_.buffers[i].name, inputs[i], reinterpret_cast<void*>(next),
                            options_);
    }
    return start + total - phases_[0].total;
  }

  void plan(Phase& phase) {
    for (const NetworkPlan::Requirement& requirement : phase.plan.requirements) {
      if (requirement.condition.evaluate(slots_.data()) == 0) throw InputError(requirement.message);
    }
    const std::size_t steps = phase.calls.size();
    for (std::size_t i = 0; i < phase.buffers.size(); ++i) {
      const NetworkPlan::Buffer& buffer = plan_.buffers[phase.buffers[i]];
      Numbers& shape = shapes_[phase.buffers[i]];
      evaluate(buffer.shape, slots_, shape);
      const auto count = element_count(shape, buffer.type.bytes());
      if (!count || (*count * buffer.type.bytes()) >> buffer_bits != 0) {
        throw InputError(
            fmt::format("{} would have shape [{}], in which a size is negative or too large",
                        buffer.name, fmt::join(shape, ", ")));
      }
      phase.bytes[steps + i] = buffer.home == Home::arena ? *count * buffer.type.bytes() : 0;
    }
    for (std::size_t i = 0; i < steps; ++i) {
      const NetworkPlan::Step& step = phase.plan.steps[i];
      plan(step, phase.calls[i]);
      in_layer(step, [&] {
        phase.bytes[i] = static_cast<std::int64_t>(
            network_.kernels_[step.kernel].workspace_bytes(phase.calls[i].arguments));
      });
    }
    phase.total = phase.planner.place(phase.bytes, phase.offsets);
  }

  // The workspace's size decides the addresses, so until it is known they are made up.
  void plan(const NetworkPlan::Step& step, Call& call) const {
    call.tensors.resize(step.tensors.size());
    call.arguments.clear();
    for (std::size_t i = 0; i < step.tensors.size(); ++i) {
      const NetworkPlan::View& view = step.tensors[i];
      Call::Operand& operand = call.tensors[i];
      Argument& argument = call.arguments.emplace_back(0);
      argument.kind = Argument::Kind::tensor;
      argument.type = plan_.buffers[view.buffer].type;
      argument.device = plan_.device;
      evaluate(view.shape, slots_, operand.shape);
      evaluate(view.strides, slots_, operand.strides);
      operand.offset = view.offset.evaluate(slots_.data()) * argument.type.bytes();
      argument.shape = operand.shape;
      argument.strides = view.strides.empty() ? nullptr : operand.strides.data();
      argument.data = reinterpret_cast<void*>(((i + 1) << buffer_bits) + operand.offset);
    }
    for (const Formula& scalar : step.scalars) {
      call.arguments.emplace_back(scalar.evaluate(slots_.data()));
    }
  }

  std::int64_t take(std::optional<Scratch>& scratch, GrowingList<Workspace>& kept,
                    std::size_t bytes) {
    scratch.emplace("this model", hooks_->scratch, kept, context_of(device_),
                    options_.stream.handle(), bytes);
    return reinterpret_cast<std::int64_t>(scratch->data());
  }

  std::int64_t take_arena(std::size_t p, std::span<std::byte> workspace) {
    Phase& phase = phases_[p];
    if (phase.total == 0) return 0;
    const auto brought = reinterpret_cast<std::int64_t>(workspace.data());
    if (p != 0 || brought == 0) return take(phase.arena, network_.arenas_[p], phase.total);
    if (holds(workspace, phase.total)) return brought;
    throw InputError(fmt::format(
        "the model needs a workspace of {} bytes aligned to {}, but was given {} bytes at {:#x}",
        phase.total, max_alignment, workspace.size(), brought));
  }

  void bind_buffers(const Phase& phase, std::int64_t arena, std::span<const Array> inputs,
                    std::vector<Array>& outputs) {
    for (std::size_t i = 0; i < phase.buffers.size(); ++i) {
      const std::size_t b = phase.buffers[i];
      const NetworkPlan::Buffer& buffer = plan_.buffers[b];
      if (buffer.home == Home::arena) {
        addresses_[b] = arena + phase.offsets[phase.calls.size() + i];
      } else if (buffer.home == Home::weights) {
        addresses_[b] = weights_ + buffer.offset;
      } else if (buffer.home == Home::output) {
        addresses_[b] = address_of(prepare_output(b, inputs, outputs));
      }
    }
  }

  const Array& prepare_output(std::size_t b, std::span<const Array> inputs,
                              std::vector<Array>& outputs) const {
    const NetworkPlan::Buffer& buffer = plan_.buffers[b];
    Array& output = outputs[b - inputs.size()];
    if (output.type() != buffer.type || output.device() != device_ ||
        output.shape() != shapes_[b] || (output.data() == nullptr && output.size() != 0)) {
      if (!hooks_->outputs) return output = Array(shapes_[b], buffer.type, device_);
      output = hooks_->outputs(shapes_[b], buffer.type);
    }
    if (!fits_kernels(output) || output.is_read_only()) {
      throw InputError(fmt::format("the output {} must be writable, row-major and aligned to {}",
                                   buffer.name, std::max(plan_.alignment, buffer.type.bytes())));
    }
    const auto shares_memory = [&](const Array& other) {
      return &other != &output && other.data() != nullptr && output.size() != 0 &&
             other.size() != 0 && other.device() == device_ &&
             overlap(layout_of(output), layout_of(other));
    };
    if (std::ranges::any_of(inputs, shares_memory) || std::ranges::any_of(outputs, shares_memory)) {
      throw InputError(fmt::format(
          "the output {} overlaps an input or another output. Give it memory of its own",
          buffer.name));
    }
    return output;
  }

  void call(Phase& phase, std::size_t i, std::int64_t arena) {
    const NetworkPlan::Step& step = phase.plan.steps[i];
    Call& call = phase.calls[i];
    for (std::size_t t = 0; t < step.tensors.size(); ++t) {
      call.arguments[t].device = device_;
      call.arguments[t].data =
          reinterpret_cast<void*>(addresses_[step.tensors[t].buffer] + call.tensors[t].offset);
    }
    options_.workspace = {reinterpret_cast<std::byte*>(arena + phase.offsets[i]),
                          static_cast<std::size_t>(phase.bytes[i])};
    const auto queue = [&] {
      const Kernel& kernel = network_.kernels_[step.kernel];
      in_layer(step, [&] { run_layer(kernel, step.name, call.arguments, options_); });
    };
    if (!hooks_->observer) return queue();
    hooks_->observer({step, call.arguments, live_bytes(phase, phase.start + i)}, queue);
  }

  std::size_t live_bytes(const Phase& current, std::size_t time) const {
    std::size_t bytes = 0;
    for (const Phase& phase : phases_) {
      for (std::size_t i = 0; i < phase.bytes.size() && phase.start <= current.start; ++i) {
        const Lifetime& lifetime = phase.lifetimes[i];
        if (lifetime.first <= time && time <= lifetime.last) bytes += phase.bytes[i];
      }
    }
    return bytes;
  }

  void read_size(const NetworkPlan::SizeRead& read, std::size_t next_phase) {
    Context& context = context_of(device_);
    std::int64_t value = 0;
    const std::int64_t address =
        addresses_[read.count.buffer] + read.count.offset.evaluate(slots_.data()) * i64.bytes();
    context.copy(&value, reinterpret_cast<void*>(address), sizeof value, options_.stream.handle());
    context.synchronize_stream(options_.stream.handle());
    context.error_words().raise();
    if (const std::int64_t most = read.most.evaluate(slots_.data()); value < 0 || value > most) {
      throw InputError(
          fmt::format("the size {} is {}, but must be from 0 to {}", read.name, value, most));
    }
    set_slot(read.slot, value, next_phase);
  }

  // Kernels are shared, so their own messages do not say where in the model they are.
  template <class Work>
  static void in_layer(const NetworkPlan::Step& step, const Work& work) {
    try {
      work();
    } catch (const InputError& error) {
      throw InputError(fmt::format("in {}: {}", step.name, error.what()));
    }
  }

  Network& network_;
  const NetworkPlan& plan_;
  Numbers slots_;
  std::vector<bool> given_;
  std::vector<Numbers> shapes_;  // These three are for each buffer.
  Numbers addresses_;
  std::vector<bool> used_;
  std::deque<Phase> phases_;
  std::size_t planned_ = 0;  // The phases that are up to date with the slots.

  // Of the current run.
  Device device_;
  RunOptions options_;
  const RunHooks* hooks_ = nullptr;
  std::int64_t weights_ = 0;
  std::optional<Scratch> packed_;
};

Network::Network(NetworkPlan plan, std::vector<Kernel> kernels, Array weights,
                 InputPacker::Source packing_kernels)
    : plan_(std::move(plan)),
      kernels_(std::move(kernels)),
      weight_bytes_(weights.size()),
      packer_(std::move(packing_kernels)),
      latest_weights_(std::move(weights)),
      arenas_(plan_.phases.size()) {
  for (const NetworkPlan::Buffer& buffer : plan_.buffers) {
    if (buffer.home != Home::input && buffer.home != Home::output) continue;
    Port& port = (buffer.home == Home::input ? inputs_ : outputs_).emplace_back();
    port = {buffer.name, buffer.type, {}, buffer.shape_text};
    for (const Formula& size : buffer.shape) {
      port.shape.push_back(lone(size, Formula::Op::constant).value_or(-1));
    }
  }
}

Network::~Network() = default;

const Array* Network::weights_on(Device device) const {
  return weights_.find([&](const Array& weights) { return weights.device() == device; });
}

const Array& Network::load(Device device) {
  if (const Array* weights = weights_on(device)) return *weights;
  const std::scoped_lock lock(load_mutex_);
  if (const Array* weights = weights_on(device)) return *weights;
  if (device != Device()) {
    for (const NetworkPlan::Phase& phase : plan_.phases) {
      for (const NetworkPlan::Step& step : phase.steps) {
        load_layer(kernels_[step.kernel], step.name, device);
      }
    }
    latest_weights_ = latest_weights_.to(device);  // This lets go of the host's copy.
  }
  return weights_.add(latest_weights_);
}

Device Network::device_for(std::span<const Array> inputs, const Stream& stream) const {
  if (plan_.device == Device()) return {};
  for (const Array& input : inputs) {
    if (input.device().kind == plan_.device.kind) return input.device();
  }
  return stream.device().kind == plan_.device.kind ? stream.device() : plan_.device;
}

void Network::prepare_capture(Device device) {
  if (const auto& read = plan_.phases.front().read) {
    throw InputError(
        fmt::format("a graph cannot capture this model, because the host must wait for the size {}",
                    read->name));
  }
  if (weights_on(device) == nullptr) {
    throw InputError(fmt::format(
        "a graph cannot capture a model's first run on {}. Run it once before the capture",
        device.name()));
  }
  captured_ = true;
}

std::size_t Network::run(std::span<const Array> inputs, std::vector<Array>& outputs,
                         const RunOptions& options, const RunHooks& hooks) {
  if (!inputs.empty() && inputs.data() == outputs.data()) {
    throw InputError("a model's inputs and outputs cannot be the same list. Use two");
  }
  Session* idle = sessions_.find([](Session& session) { return session.claim(); });
  const std::unique_ptr<Session, void (*)(Session*)> session(
      idle != nullptr ? idle : &sessions_.add(*this), [](Session* self) { self->finish(); });
  return session->run(device_for(inputs, options.stream), inputs, outputs, options, hooks);
}

}  // namespace warpfold::runtime
