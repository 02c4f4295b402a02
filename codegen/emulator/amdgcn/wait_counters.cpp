#include "codegen/emulator/amdgcn/wait_counters.h"

#include <algorithm>
#include <charconv>

#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using Queue = WaitCounters::Queue;

/// No counter counts further, so the chip stalls before it starts another access.
constexpr std::size_t deepest_queue = 64;

// An instruction's `immediate` holds the count that it waits for in each of these bytes.
enum Counter : std::uint8_t { load_count, store_count, lds_count, scalar_count };
constexpr Word no_wait = 0xff;

void wait(Wave& wave, const Instruction& instruction) {
  if (!wave.thorough) return;
  const auto wait_for = [&](Counter counter, Queue queue) {
    const Word count = field(instruction.immediate, 8 * counter, 8);
    if (count == 0 || queue < Queue::scalar_loads) wave.counters.wait(queue, count);
  };
  wait_for(load_count, Queue::loads);
  wait_for(load_count, Queue::flat_global);
  wait_for(store_count, Queue::stores);
  wait_for(lds_count, Queue::lds);
  wait_for(lds_count, Queue::flat_lds);
  wait_for(scalar_count, Queue::scalar_loads);
}

/// The number in a field such as "vmcnt(3)".
Word named_count(std::string_view text, std::string_view opening) {
  Word count = no_wait;
  if (const std::size_t at = text.find(opening); at != std::string_view::npos) {
    std::from_chars(text.begin() + at + opening.size(), text.end(), count);
  }
  return count;
}

}  // namespace

bool decode_wait(Decoding& d) {
  std::string_view name = d.name;
  if (!strip_prefix(name, "s_wait")) return false;
  std::array<Word, 4> counts{no_wait, no_wait, no_wait, no_wait};
  const Word low = field(d.word, 0, 6);
  if (is_among(name, "cnt_vmcnt cnt_vscnt cnt_lgkmcnt") && d.any(0).is_scalar()) {
    d.refuse("a count in a register");
  }
  if (name == "cnt") {
    counts[load_count] = named_count(d.text, "vmcnt(");
    counts[lds_count] = counts[scalar_count] = named_count(d.text, "lgkmcnt(");
  } else if (name == "_idle") {
    counts = {};
  } else if (name == "_loadcnt" || name == "cnt_vmcnt") {
    counts[load_count] = low;
  } else if (name == "_storecnt" || name == "cnt_vscnt") {
    counts[store_count] = low;
  } else if (name == "cnt_lgkmcnt") {
    counts[lds_count] = counts[scalar_count] = low;
  } else if (name == "_dscnt" || name == "_kmcnt") {
    counts[name == "_dscnt" ? lds_count : scalar_count] = low;
  } else if (name == "_loadcnt_dscnt" || name == "_storecnt_dscnt") {
    counts[name == "_loadcnt_dscnt" ? load_count : store_count] = field(d.word, 8, 6);
    counts[lds_count] = low;
  } else if (!is_among(name, "_alu cnt_depctr cnt_expcnt _expcnt _samplecnt _bvhcnt")) {
    return false;
  }
  Instruction instruction = d.step(wait);
  for (int i = 0; i < 4; ++i) instruction.immediate |= counts[i] << 8 * i;
  d.ignore_modifiers();
  d.emit(instruction);
  return true;
}

WaitCounters::WaitCounters(int vector_registers)
    : pending_(2 * static_cast<std::size_t>(scalar::count + vector_registers)) {}

void WaitCounters::reset() {
  for (int queue = 0; queue < queues; ++queue) {
    for (Event& event : events_[queue]) event.finish = nullptr;
    wait(static_cast<Queue>(queue), 0);
  }
}

WaitCounters::Halves WaitCounters::halves_of(const Operand& operand) {
  if (operand.is_scalar()) return {2 * operand.index, 2 * operand.words};
  if (!operand.is_vector()) return {};
  const int first = 2 * (scalar::count + operand.index);
  return operand.bits < 32 ? Halves{first + operand.shift / 16, 1}
                           : Halves{first, 2 * operand.words};
}

void WaitCounters::start(Queue queue, Site site, const Operand& result, std::optional<Space> space,
                         Time time, std::function<void()> finish) {
  if (events_[queue].size() == deepest_queue) finish_oldest(queue);
  const Halves fills = halves_of(result);
  for (int i = 0; i < fills.count; ++i) ++pending_[fills.first + i];
  pending_loads_ += fills.count > 0;
  events_[queue].push_back({fills, site, space, time, std::move(finish)});
}

void WaitCounters::finish_oldest(Queue queue) {
  const Halves fills = events_[queue].front().fills;
  for (int i = 0; i < fills.count; ++i) --pending_[fills.first + i];
  pending_loads_ -= fills.count > 0;
  if (const auto& finish = events_[queue].front().finish) finish();
  events_[queue].pop_front();
}

void WaitCounters::wait(Queue queue, std::size_t count) {
  while (events_[queue].size() > count) finish_oldest(queue);
}

std::optional<WaitCounters::Early> WaitCounters::too_early(const Instruction& instruction) const {
  const auto pending_half = [&](const Operand& operand) {
    const Halves halves = halves_of(operand);
    for (int half = halves.first; half < halves.first + halves.count; ++half) {
      if (pending_[half] != 0) return half;
    }
    return -1;
  };
  const auto load_of = [&](int half) {
    Site site = 0;
    for (const auto& queue : events_) {
      for (const Event& event : queue) {
        const int place = half - event.fills.first;
        if (place >= 0 && place < event.fills.count) site = event.site;
      }
    }
    return site;
  };
  for (const Operand& source : instruction.sources) {
    if (const int half = pending_half(source); half >= 0) return {{load_of(half), &source, false}};
  }
  // One load may overwrite what another is filling, as they finish in order.
  if (instruction.loads) return std::nullopt;
  for (const Operand& result : instruction.results) {
    if (const int half = pending_half(result); half >= 0) return {{load_of(half), &result, true}};
  }
  return std::nullopt;
}

Completed WaitCounters::completed() const {
  Completed completed;
  for (const auto& queue : events_) {
    for (const Event& event : queue) {
      if (!event.space) continue;
      Time& time = event.space == Space::global ? completed.global : completed.shared;
      time = std::min(time, event.time);
    }
  }
  return completed;
}

}  // namespace warpfold::codegen::emulator::amdgcn
