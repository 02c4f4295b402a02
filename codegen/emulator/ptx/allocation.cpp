#include <array>
#include <span>

#include "codegen/emulator/ptx/draft.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using Role = Draft::Register::Role;

struct LiveRange {
  bool used = false;
  /// It is written before it is read, and no branch leads into the middle of its range.
  bool confined = false;
  u32 last = 0;
};

std::span<u32> operands_of(Draft& draft, const Draft::Step& step) {
  return std::span(draft.operands)
      .subspan(step.first_operand, step.instruction.results + step.instruction.sources);
}

std::vector<LiveRange> find_live_ranges(Draft& draft) {
  std::vector<bool> is_target(draft.steps.size());
  for (const Draft::Step& step : draft.steps) {
    for (const u32 target : step.targets) is_target[target] = true;
  }
  std::vector<LiveRange> ranges(draft.registers.size());
  u32 last_target = 0;
  for (u32 at = 0; at < draft.steps.size(); ++at) {
    if (is_target[at]) last_target = at;
    const auto touch = [&](u32 id, bool defines) {
      LiveRange& range = ranges[id];
      range = {true, range.used ? range.confined && range.last >= last_target : defines, at};
    };
    const Instruction& instruction = draft.steps[at].instruction;
    const std::span<u32> operands = operands_of(draft, draft.steps[at]);
    const bool guarded = instruction.guard != Draft::always.id || instruction.guard_inversion != 0;
    touch(instruction.guard, false);
    for (const u32 id : operands.subspan(instruction.results)) touch(id, false);
    for (const u32 id : operands.first(instruction.results)) {
      const Role role = draft.registers[id].role;
      touch(id, role == Role::temporary || (role == Role::named && !guarded));
    }
  }
  return ranges;
}

}  // namespace

u32 add_local_array(Draft& draft, const Variable& variable, u32 offset, bool is_argument) {
  static_assert(limits::local_bytes <= variable_gap && limits::parameter_bytes <= variable_gap);
  std::vector<LocalArray>& arrays = draft.program.local_arrays;
  check_limit(variable.line, std::ssize(arrays) + 1, UINT32_MAX / LocalArray::spacing,
              "local variables and parameters");
  const auto address = static_cast<u32>((arrays.size() + 1) * LocalArray::spacing);
  arrays.push_back({variable.name, address, static_cast<u32>(variable.bytes), offset, is_argument});
  return address;
}

void allocate_registers(Draft& draft) {
  Program& program = draft.program;
  const std::vector<LiveRange> ranges = find_live_ranges(draft);
  constexpr Slot none = ~Slot{0};
  std::vector<Slot> slots(ranges.size(), none);
  const auto fresh_slot = [&](Width width) {
    const Slot slot = round_up(program.register_bytes, width == Width::predicate ? 4 : 64);
    program.register_bytes = slot + bytes_of(width);
    check_limit(draft.kernel.line, program.register_bytes / warp_size, limits::register_bytes,
                "bytes of registers for each thread");
    return slot;
  };
  const auto give_own_slots = [&](bool constants, bool predicates) {
    for (std::size_t id = 0; id < ranges.size(); ++id) {
      const auto [width, role, value] = draft.registers[id];
      if (!ranges[id].used || ranges[id].confined) continue;
      if ((role == Role::constant) != constants || (width == Width::predicate) != predicates)
        continue;
      slots[id] = fresh_slot(width);
      if (constants) program.constants.push_back({slots[id], width, value});
    }
    return program.register_bytes;
  };
  program.unset_numbers_end = give_own_slots(false, false);
  program.unset_predicates_end = give_own_slots(false, true);
  give_own_slots(true, true);
  give_own_slots(true, false);

  // A slot is reused only at its own width: at another, one lane's bytes would be another lane's.
  std::array<std::vector<Slot>, 3> free_slots;
  std::vector<bool> freed(ranges.size());
  for (u32 at = 0; at < draft.steps.size(); ++at) {
    Draft::Step& step = draft.steps[at];
    const std::span<u32> operands = operands_of(draft, step);
    for (const u32 id : operands) {
      if (slots[id] != none) continue;
      const Width width = draft.registers[id].width;
      std::vector<Slot>& pool = free_slots[static_cast<int>(width)];
      if (pool.empty()) pool.push_back(fresh_slot(width));
      slots[id] = pool.back();
      pool.pop_back();
    }
    const auto replace = [&](u32& id) {
      if (ranges[id].confined && ranges[id].last == at && !freed[id]) {
        freed[id] = true;
        free_slots[static_cast<int>(draft.registers[id].width)].push_back(slots[id]);
      }
      id = slots[id];
    };
    replace(step.instruction.guard);
    for (u32& id : operands) replace(id);
  }
}

}  // namespace warpfold::codegen::emulator::ptx
