#include "runtime/models/run_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "runtime/arrays/layout.h"

namespace warpfold::runtime {
namespace {

using Home = NetworkPlan::Home;

constexpr int buffer_bits = 44;  // No buffer has this many address bits.

std::uint64_t bit_of(std::size_t slot) { return std::uint64_t{1} << slot % 64; }

}  // namespace

std::optional<std::int64_t> lone(const Formula& formula, Formula::Op op) {
  if (formula.steps.size() != 1 || formula.steps[0].op != op) return std::nullopt;
  return formula.steps[0].operand;
}

std::vector<std::size_t> slots_of(const NetworkPlan::Step& step) {
  std::vector<std::size_t> slots;
  const auto add = [&](const Formula& formula) {
    for (const auto& [op, operand] : formula.steps) {
      if (op == Formula::Op::slot) slots.push_back(operand);
    }
  };
  for (const NetworkPlan::View& view : step.tensors) {
    add(view.offset);
    std::ranges::for_each(view.shape, add);
    std::ranges::for_each(view.strides, add);
  }
  std::ranges::for_each(step.scalars, add);
  return slots;
}

RunLayout::Phase::Phase(std::size_t first_step, std::size_t steps, std::vector<std::size_t> born,
                        std::vector<Lifetime> blocks)
    : start(first_step),
      buffers(std::move(born)),
      lifetimes(std::move(blocks)),
      planner(lifetimes),
      calls(steps),
      bytes(lifetimes.size()),
      offsets(lifetimes.size()) {}

RunLayout::RunLayout(const NetworkPlan& plan, std::span<const Kernel> kernels)
    : plan_(plan),
      kernels_(kernels),
      slots_(plan.slots),
      given_(plan.slots),
      shapes_(plan.buffers.size()) {
  for (const NetworkPlan::Buffer& buffer : plan.buffers) {
    std::uint64_t& bits = shape_slots_.emplace_back(1);
    for (const std::size_t slot : slots_of({.scalars = buffer.shape})) bits |= bit_of(slot);
  }
  std::vector<std::optional<Lifetime>> lifetimes(plan.buffers.size());
  std::vector<std::vector<std::size_t>> born(plan.phases.size());
  std::vector<std::size_t> starts;
  std::size_t time = 0;  // A size read counts as a step.
  for (std::size_t p = 0; p < plan.phases.size(); ++p, ++time) {
    const auto use = [&](const NetworkPlan::View& view) {
      std::optional<Lifetime>& lifetime = lifetimes[view.buffer];
      if (!lifetime) born[p].push_back(view.buffer);
      lifetime = {lifetime ? lifetime->first : time, time};
    };
    starts.push_back(time);
    for (const NetworkPlan::Step& step : plan.phases[p].steps) {
      std::ranges::for_each(step.tensors, use);
      ++time;
    }
    if (const auto& read = plan.phases[p].read) use(read->count);
    if (const auto& jump = plan.phases[p].jump) {
      for (const NetworkPlan::Jump::Copy& copy : jump->copies) use(copy.from);
    }
  }
  for (const std::optional<Lifetime>& lifetime : lifetimes) used_.push_back(lifetime.has_value());
  for (std::size_t p = 0; p < plan.phases.size(); ++p) {
    const std::size_t steps = plan.phases[p].steps.size();
    std::vector<Lifetime> blocks;
    for (std::size_t i = 0; i < steps; ++i) blocks.push_back({starts[p] + i, starts[p] + i});
    for (const std::size_t buffer : born[p]) {
      const bool held = plan.buffers[buffer].home == Home::arena;
      blocks.push_back(held ? *lifetimes[buffer] : Lifetime{time + buffer, time + buffer});
    }
    Phase& phase = phases_.emplace_back(starts[p], steps, std::move(born[p]), std::move(blocks));
    for (std::size_t i = 0; i < steps; ++i) {
      for (const std::size_t slot : slots_of(plan.phases[p].steps[i])) {
        phase.calls[i].slots |= bit_of(slot);
      }
    }
  }
}

void RunLayout::evaluate(const std::vector<Formula>& formulas, Numbers& values) const {
  values.resize(formulas.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = evaluate(formulas[i]);
}

void RunLayout::set_slot(std::size_t slot, std::int64_t value, std::size_t phase) {
  if (slots_[slot] == value) return;
  for (Phase& later : phases_ | std::views::drop(phase)) later.changed |= bit_of(slot);
  slots_[slot] = value;
}

void RunLayout::refuse_shape(std::size_t input, const Array& array) const {
  const NetworkPlan::Buffer& buffer = plan_.buffers[input];
  const std::string here = fmt::format("[{}]", fmt::join(shapes_[input], ", "));
  const bool differs = array.shape().size() == buffer.shape.size() && here != buffer.shape_text;
  throw InputError(fmt::format("the input {} must have shape {}{}, but has [{}]", buffer.name,
                               buffer.shape_text, differs ? ", here " + here : "",
                               fmt::join(array.shape(), ", ")));
}

void RunLayout::set_sizes(std::span<const Array> inputs, std::span<const std::int64_t> kept) {
  given_.assign(given_.size(), false);
  for (std::size_t i = 0; i < kept.size(); ++i) {
    set_slot(plan_.kept_sizes[i].slot, kept[i], 0);
    given_[plan_.kept_sizes[i].slot] = true;
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::vector<Formula>& shape = plan_.buffers[i].shape;
    if (inputs[i].shape().size() != shape.size()) refuse_shape(i, inputs[i]);
    for (std::size_t d = 0; d < shape.size(); ++d) {
      const auto slot = lone(shape[d], Formula::Op::slot);
      if (!slot || given_[*slot]) continue;
      set_slot(*slot, inputs[i].shape()[d], 0);
      given_[*slot] = true;
    }
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    evaluate(plan_.buffers[i].shape, shapes_[i]);
    if (inputs[i].shape() != shapes_[i]) refuse_shape(i, inputs[i]);
  }
}

void RunLayout::set_run_number(std::int64_t number) {
  for (const auto& [slot] : plan_.run_numbers) set_slot(slot, number, 0);
}

void RunLayout::set_read_size(std::size_t phase, std::int64_t value) {
  const NetworkPlan::SizeRead& read = *plan_.phases[phase].read;
  if (const std::int64_t most = evaluate(read.most); value < 0 || value > most) {
    throw InputError(
        fmt::format("the size {} is {}, but must be from 0 to {}", read.name, value, most));
  }
  set_slot(read.slot, value, phase + 1);
}

void RunLayout::assign(const NetworkPlan::Jump& jump) {
  assigned_.clear();
  for (const auto& [slot, value] : jump.sizes) assigned_.push_back(evaluate(value));
  for (std::size_t i = 0; i < assigned_.size(); ++i) {
    set_slot(jump.sizes[i].slot, assigned_[i], jump.phase);
  }
}

RunLayout::Phase& RunLayout::phase(std::size_t p) {
  if (phases_[p].changed != 0) lay_out(plan_.phases[p], phases_[p]);
  return phases_[p];
}

void RunLayout::lay_out(const NetworkPlan::Phase& source, Phase& phase) {
  for (const NetworkPlan::Requirement& requirement : source.requirements) {
    if (evaluate(requirement.condition) == 0) throw InputError(requirement.message);
  }
  for (std::size_t b = 0; b < plan_.buffers.size() && phase.start == 0; ++b) {
    if ((shape_slots_[b] & phase.changed) == 0 || plan_.buffers[b].home != Home::state) continue;
    evaluate(plan_.buffers[b].shape, shapes_[b]);
  }
  const std::size_t steps = phase.calls.size();
  for (std::size_t i = 0; i < phase.buffers.size(); ++i) {
    if ((shape_slots_[phase.buffers[i]] & phase.changed) == 0) continue;
    const NetworkPlan::Buffer& buffer = plan_.buffers[phase.buffers[i]];
    Numbers& shape = shapes_[phase.buffers[i]];
    evaluate(buffer.shape, shape);
    const auto count = element_count(shape, buffer.type.bytes());
    if (!count || (*count * buffer.type.bytes()) >> buffer_bits != 0) {
      throw InputError(
          fmt::format("{} would have shape [{}], in which a size is negative or too large",
                      buffer.name, fmt::join(shape, ", ")));
    }
    phase.bytes[steps + i] = buffer.home == Home::arena ? *count * buffer.type.bytes() : 0;
  }
  for (std::size_t i = 0; i < steps; ++i) {
    if ((phase.calls[i].slots & phase.changed) == 0) continue;
    const NetworkPlan::Step& step = source.steps[i];
    lay_out(step, phase.calls[i]);
    in_layer(step, [&] {
      phase.bytes[i] = static_cast<std::int64_t>(
          kernels_[step.kernel].workspace_bytes(phase.calls[i].arguments));
    });
  }
  if (phase.bytes != phase.placed_bytes) {
    phase.total = phase.planner.place(phase.bytes, phase.offsets);
    phase.placed_bytes = phase.bytes;
  }
  phase.changed = 0;
}

// The workspace's size decides the addresses, so until it is known they are made up.
void RunLayout::lay_out(const NetworkPlan::Step& step, Call& call) const {
  call.recording.clear();
  call.tensors.resize(step.tensors.size());
  call.arguments.clear();
  for (std::size_t i = 0; i < step.tensors.size(); ++i) {
    const NetworkPlan::View& view = step.tensors[i];
    Call::Operand& operand = call.tensors[i];
    Argument& argument = call.arguments.emplace_back(0);
    argument.kind = Argument::Kind::tensor;
    argument.type = plan_.buffers[view.buffer].type;
    argument.device = plan_.device;
    evaluate(view.shape, operand.shape);
    evaluate(view.strides, operand.strides);
    operand.offset = evaluate(view.offset) * argument.type.bytes();
    argument.shape = operand.shape;
    argument.strides = view.strides.empty() ? nullptr : operand.strides.data();
    argument.data = reinterpret_cast<void*>(((i + 1) << buffer_bits) + operand.offset);
  }
  for (const Formula& scalar : step.scalars) call.arguments.emplace_back(evaluate(scalar));
}

std::size_t RunLayout::live_bytes(std::size_t phase, std::size_t step) const {
  const std::size_t time = phases_[phase].start + step;
  std::size_t bytes = 0;
  for (std::size_t p = 0; p <= phase; ++p) {
    for (std::size_t i = 0; i < phases_[p].bytes.size(); ++i) {
      const Lifetime& lifetime = phases_[p].lifetimes[i];
      if (lifetime.first <= time && time <= lifetime.last) bytes += phases_[p].bytes[i];
    }
  }
  return bytes;
}

}  // namespace warpfold::runtime
