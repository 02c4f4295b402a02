#include "runtime/models/network.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "runtime/arrays/layout.h"
#include "runtime/cpu/threads.h"
#include "runtime/interrupt.h"
#include "runtime/models/holding.h"
#include "runtime/models/run_layout.h"

namespace warpfold::runtime {
namespace {

using Home = NetworkPlan::Home;

std::int64_t address_of(const Array& array) { return reinterpret_cast<std::int64_t>(array.data()); }

std::size_t round_up(std::size_t bytes) {
  return (bytes + max_alignment - 1) / max_alignment * max_alignment;
}

bool holds(std::span<std::byte> workspace, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(workspace.data());
  return address != 0 && address % max_alignment == 0 && workspace.size() >= bytes;
}

}  // namespace

// Gives one run its memory, and queues its steps.
class Network::Session : public Claimable {
 public:
  explicit Session(Network& network)
      : network_(network),
        plan_(network.plan_),
        layout_(plan_, network.kernels_),
        addresses_(plan_.buffers.size() + 2),
        arenas_(plan_.phases.size()),
        carried_(network.carried_.size()),
        kept_(plan_.kept_sizes.size()) {}

  std::size_t run(Device device, std::span<const Array> inputs, std::vector<Array>& outputs,
                  const RunOptions& options, const RunHooks& hooks) {
    device_ = device;
    options_ = options;
    hooks_ = &hooks;
    addresses_.back() = (std::int64_t{options.threads} << 32) + default_thread_count();
    take_kept_sizes();
    if (!plan_.run_numbers.empty()) layout_.set_run_number(network_.runs_++);
    bind_inputs(inputs);
    check_stream(options.stream, device);
    Context& context = context_of(device);
    context.error_words().raise();
    const bool capturing = context.capturing(options.stream.handle());
    if (capturing) network_.prepare_capture(device);
    bind_weights(network_.load(device));
    layout_.phase(0);  // A run that breaks a requirement leaves the state alone.
    bind_state(capturing);
    outputs.resize(network_.outputs_.size());
    std::size_t bytes = 0;
    for (std::size_t p = 0; p < plan_.phases.size(); p = follow_jump(p)) {
      RunLayout::Phase& phase = layout_.phase(p);
      const std::int64_t arena = take_arena(p, phase.total, options.workspace);
      bind_buffers(phase, arena, inputs, outputs);
      if (p == 0) bytes = pack_inputs(inputs, options.workspace, phase.total);
      for (std::size_t i = 0; i < phase.calls.size(); ++i) call(p, i, arena);
      if (const auto& read = plan_.phases[p].read) layout_.set_read_size(p, fetch(read->count));
    }
    for (const Holding& arena : std::span(arenas_).subspan(1)) bytes += arena.bytes();
    for (const Holding& buffer : carried_) bytes += buffer.bytes();
    for (const NetworkPlan::KeptSize& size : plan_.kept_sizes) {
      hooks.state->sizes[size.name] = std::max<std::int64_t>(layout_.evaluate(size.next), 0);
    }
    return bytes;
  }

  void finish() {
    for (Holding& arena : arenas_) arena.release();
    for (Holding& buffer : carried_) buffer.release();
    packed_.release();
    options_ = {};
    release();
  }

 private:
  bool fits_kernels(const Array& array) const {
    return array.size() == 0 || (layout_of(array).row_major() && !array.is_conjugated() &&
                                 address_of(array) % plan_.alignment == 0);
  }

  void take_kept_sizes() {
    const StateStore* state = hooks_->state;
    if (state == nullptr) {
      if (network_.state_.empty() && kept_.empty()) return;
      throw InputError("this model keeps state between runs. Give the run a State");
    }
    std::size_t known = 0;
    for (std::size_t i = 0; i < kept_.size(); ++i) {
      const auto found = state->sizes.find(plan_.kept_sizes[i].name);
      kept_[i] = found == state->sizes.end() ? 0 : found->second;
      known += found == state->sizes.end() ? 0 : 1;
    }
    for (const Port& port : network_.state_) known += state->tensors.count(port.name);
    if (known != state->sizes.size() + state->tensors.size()) state->check_names(plan_);
  }

  void bind_state(bool capturing) {
    const std::size_t first = network_.inputs_.size() + network_.outputs_.size();
    for (std::size_t b = first; b < first + network_.state_.size(); ++b) {
      const Array& tensor =
          hooks_->state->tensor_for(plan_.buffers[b], layout_.shape(b), device_, capturing);
      if (!fits_kernels(tensor)) {
        throw InputError(fmt::format("the state {} must be row-major and aligned to {}",
                                     plan_.buffers[b].name, plan_.alignment));
      }
      addresses_[b] = address_of(tensor);
    }
  }

  void bind_inputs(std::span<const Array> inputs) {
    if (inputs.size() != network_.inputs_.size()) {
      std::vector<std::string> names;
      for (const Port& port : network_.inputs_) names.push_back(port.name);
      throw InputError(fmt::format("the model takes {} input{} ({}), but was given {}",
                                   names.size(), names.size() == 1 ? "" : "s",
                                   fmt::join(names, ", "), inputs.size()));
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const NetworkPlan::Buffer& buffer = plan_.buffers[i];
      const Array& input = inputs[i];
      if (input.type() != buffer.type) {
        throw InputError(fmt::format("the input {} must have type {}, but has {}", buffer.name,
                                     buffer.type.name(), input.type().name()));
      }
      // An input that only set a shape or an axis may stay on the host.
      if (input.device() != device_ && layout_.is_used(i)) {
        throw InputError(
            fmt::format("the input {} is on {}, but the model runs on {}. Move it there",
                        buffer.name, input.device().name(), device_.name()));
      }
      if (input.size() != 0 && input.data() == nullptr) {
        throw InputError(fmt::format("the input {} has no data", buffer.name));
      }
      addresses_[i] = address_of(input);
    }
    layout_.set_sizes(inputs, kept_);
  }

  // The copies follow the first arena in the caller's workspace, if that has room for them. Returns
  // the bytes of both.
  std::size_t pack_inputs(std::span<const Array> inputs, std::span<std::byte> workspace,
                          std::size_t arena_bytes) {
    const auto bytes_of = [&](std::size_t i) -> std::size_t {
      const bool packs = layout_.is_used(i) && !fits_kernels(inputs[i]);
      return packs ? round_up(inputs[i].size() * inputs[i].type().bytes()) : 0;
    };
    std::size_t total = 0;
    for (std::size_t i = 0; i < inputs.size(); ++i) total += bytes_of(i);
    if (total == 0) return arena_bytes;
    const std::size_t start = round_up(arena_bytes);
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
    return start + total;
  }

  std::int64_t take(Holding& memory, GrowingList<Workspace>& kept, std::size_t bytes,
                    std::size_t in_use = 0) {
    return memory.reserve({hooks_->scratch, kept, context_of(device_), options_.stream.handle()},
                          bytes, in_use);
  }

  std::int64_t take_arena(std::size_t p, std::size_t bytes, std::span<std::byte> workspace) {
    if (bytes == 0) return 0;
    const auto brought = reinterpret_cast<std::int64_t>(workspace.data());
    if (p != 0 || brought == 0) return take(arenas_[p], network_.arenas_[p], bytes);
    if (holds(workspace, bytes)) return brought;
    throw InputError(fmt::format(
        "the model needs a workspace of {} bytes aligned to {}, but was given {} bytes at {:#x}",
        bytes, max_alignment, workspace.size(), brought));
  }

  void bind_weights(const Loaded& loaded) {
    if (std::exchange(loaded_, &loaded) == &loaded) return;
    for (std::size_t b = 0; b < plan_.buffers.size(); ++b) {
      if (plan_.buffers[b].home == Home::weights) addresses_[b] = loaded.addresses[b];
    }
  }

  void bind_buffers(const RunLayout::Phase& phase, std::int64_t arena,
                    std::span<const Array> inputs, std::vector<Array>& outputs) {
    for (std::size_t i = 0; i < phase.buffers.size(); ++i) {
      const std::size_t b = phase.buffers[i];
      const NetworkPlan::Buffer& buffer = plan_.buffers[b];
      if (buffer.home == Home::arena) {
        addresses_[b] = arena + phase.offsets[phase.calls.size() + i];
      } else if (buffer.home == Home::output) {
        addresses_[b] = address_of(prepare_output(b, inputs, outputs));
      }
    }
  }

  const Array& prepare_output(std::size_t b, std::span<const Array> inputs,
                              std::vector<Array>& outputs) const {
    const NetworkPlan::Buffer& buffer = plan_.buffers[b];
    Array& output = outputs[b - inputs.size()];
    const std::vector<std::int64_t>& shape = layout_.shape(b);
    if (output.type() != buffer.type || output.device() != device_ || output.shape() != shape ||
        (output.data() == nullptr && output.size() != 0)) {
      if (b - inputs.size() < hooks_->is_bound.size() && hooks_->is_bound[b - inputs.size()]) {
        throw InputError(fmt::format("the output {} must be {} [{}] on {}, but is {} [{}] on {}",
                                     buffer.name, buffer.type.name(), fmt::join(shape, ", "),
                                     device_.name(), output.type().name(),
                                     fmt::join(output.shape(), ", "), output.device().name()));
      }
      output = hooks_->outputs ? hooks_->outputs(shape, buffer.type)
                               : Array(shape, buffer.type, device_);
      if (fits_kernels(output)) return output;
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

  void call(std::size_t p, std::size_t i, std::int64_t arena) {
    const NetworkPlan::Step& step = plan_.phases[p].steps[i];
    RunLayout::Phase& phase = layout_.phase(p);
    RunLayout::Call& call = phase.calls[i];
    addresses_.end()[-2] = phase.bytes[i] == 0 ? 0 : arena + phase.offsets[i];
    bool is_done = false;
    if (!hooks_->observer)
      in_layer(step, [&] { is_done = call.recording.repeat(addresses_, options_); });
    if (is_done) return;

    call.recording.clear();
    for (const std::size_t b : {addresses_.size() - 2, addresses_.size() - 1}) {
      call.recording.depend_on(b, addresses_[b]);
    }
    for (const NetworkPlan::View& view : step.tensors) {
      call.recording.depend_on(view.buffer, addresses_[view.buffer]);
    }
    for (std::size_t t = 0; t < step.tensors.size(); ++t) {
      call.arguments[t].device = device_;
      call.arguments[t].data =
          reinterpret_cast<void*>(addresses_[step.tensors[t].buffer] + call.tensors[t].offset);
    }
    options_.workspace = {reinterpret_cast<std::byte*>(arena + phase.offsets[i]),
                          static_cast<std::size_t>(phase.bytes[i])};
    const auto queue = [&] {
      const Kernel& kernel = network_.kernels_[step.kernel];
      in_layer(step,
               [&] { record_layer(kernel, step.name, call.arguments, options_, call.recording); });
    };
    if (!hooks_->observer) return queue();
    hooks_->observer({step, call.arguments, layout_.live_bytes(p, i)}, queue);
  }

  // Returns the phase that follows.
  std::size_t follow_jump(std::size_t p) {
    const std::optional<NetworkPlan::Jump>& jump = plan_.phases[p].jump;
    if (!jump || layout_.evaluate(jump->condition) == 0) return p + 1;
    if (jump->phase <= p) poll_interrupt();
    for (const auto& [from, to, offset] : jump->copies) {
      const std::int64_t width = plan_.buffers[to].type.bytes();
      std::int64_t bytes = width;
      for (const Formula& size : from.shape) bytes *= layout_.evaluate(size);
      if (bytes == 0) continue;
      const std::int64_t start = layout_.evaluate(offset) * width;
      addresses_[to] = take(carried_[to], network_.carried_[to], start + bytes, start);
      const std::int64_t source = addresses_[from.buffer] + layout_.evaluate(from.offset) * width;
      context_of(device_).copy(reinterpret_cast<void*>(addresses_[to] + start),
                               reinterpret_cast<void*>(source), bytes, options_.stream.handle());
    }
    layout_.assign(*jump);
    return jump->phase;
  }

  std::int64_t fetch(const NetworkPlan::View& count) const {
    Context& context = context_of(device_);
    std::int64_t value = 0;
    const std::int64_t address =
        addresses_[count.buffer] + layout_.evaluate(count.offset) * i64.bytes();
    context.copy(&value, reinterpret_cast<void*>(address), sizeof value, options_.stream.handle());
    context.synchronize_stream(options_.stream.handle());
    context.error_words().raise();
    return value;
  }

  Network& network_;
  const NetworkPlan& plan_;
  RunLayout layout_;

  // Of the current run.
  Device device_;
  RunOptions options_;
  const RunHooks* hooks_ = nullptr;
  const Loaded* loaded_ = nullptr;
  // For each buffer. The step's workspace and the threads follow, since its launches depend on
  // those too.
  std::vector<std::int64_t> addresses_;
  std::vector<Holding> arenas_;   // For each phase.
  std::vector<Holding> carried_;  // As the network's.
  Holding packed_;
  std::vector<std::int64_t> kept_;  // The sizes from its state.
};

Network::Network(NetworkPlan plan, std::vector<Kernel> kernels, Weights weights,
                 InputPacker::Source packing_kernels)
    : plan_(std::move(plan)),
      kernels_(std::move(kernels)),
      weights_(std::move(weights)),
      packer_(std::move(packing_kernels)),
      arenas_(plan_.phases.size()),
      carried_(std::ranges::any_of(plan_.phases, [](const auto& it) { return it.jump.has_value(); })
                   ? plan_.buffers.size()
                   : 0) {
  for (const NetworkPlan::Buffer& buffer : plan_.buffers) {
    if (!buffer.is_port()) continue;
    std::vector<Port>& ports =
        buffer.home == Home::input ? inputs_ : (buffer.home == Home::output ? outputs_ : state_);
    Port& port = ports.emplace_back();
    port = {buffer.name, buffer.type, {}, buffer.shape_text};
    for (const Formula& size : buffer.shape) {
      port.shape.push_back(lone(size, Formula::Op::constant).value_or(-1));
    }
  }
}

Network::~Network() = default;

std::size_t Network::weight_bytes() const {
  std::size_t bytes = 0;
  for (const auto& block : weights_) bytes += block->size();
  return bytes;
}

const Network::Loaded* Network::loaded_on(Device device) const {
  return loaded_.find([&](const Loaded& loaded) { return loaded.device == device; });
}

const Network::Loaded& Network::load(Device device) {
  if (const Loaded* loaded = loaded_on(device)) return *loaded;
  const std::scoped_lock lock(load_mutex_);
  if (const Loaded* loaded = loaded_on(device)) return *loaded;
  if (device != Device()) {
    for (const NetworkPlan::Phase& phase : plan_.phases) {
      for (const NetworkPlan::Step& step : phase.steps) {
        load_layer(kernels_[step.kernel], step.name, device);
      }
    }
  }
  Loaded loaded{device, std::vector<std::int64_t>(plan_.buffers.size())};
  std::int64_t start = 0;
  for (const auto& block : weights_) {
    const std::int64_t address = address_of(block->on(device));
    for (std::size_t b = 0; b < plan_.buffers.size(); ++b) {
      const NetworkPlan::Buffer& buffer = plan_.buffers[b];
      if (buffer.home != Home::weights || buffer.offset < start) continue;
      loaded.addresses[b] = address + buffer.offset - start;
    }
    start += block->size();
  }
  return loaded_.add(std::move(loaded));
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
  if (plan_.phases.front().jump) {
    throw InputError(
        "a graph cannot capture this model, because the host runs its loops and branches");
  }
  if (!plan_.run_numbers.empty()) {
    throw InputError(
        "a graph cannot capture this model, because each run draws new random numbers. Pass them, "
        "or their seed, as an input");
  }
  for (const NetworkPlan::KeptSize& size : plan_.kept_sizes) {
    const auto uses_it = [&](const NetworkPlan::Step& step) {
      return std::ranges::count(slots_of(step), size.slot) > 0;
    };
    if (std::ranges::none_of(plan_.phases.front().steps, uses_it)) continue;
    throw InputError(fmt::format(
        "a graph cannot capture this model, because the size {} changes with each run. Write its "
        "caches at positions that it reads from a tensor",
        size.name));
  }
  if (loaded_on(device) == nullptr) {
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
  std::unique_lock<ForkSafeMutex> turn;
  if (hooks.state != nullptr) turn = std::unique_lock(hooks.state->mutex);
  Session* idle = sessions_.find([](Session& session) { return session.claim(); });
  const std::unique_ptr<Session, void (*)(Session*)> session(
      idle != nullptr ? idle : &sessions_.add(*this), [](Session* self) { self->finish(); });
  return session->run(device_for(inputs, options.stream), inputs, outputs, options, hooks);
}

}  // namespace warpfold::runtime
