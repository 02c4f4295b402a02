#include "codegen/emulator/amdgcn/wave.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "codegen/emulator/amdgcn/decoding.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

std::string name_of(const Operand& operand, const Descriptor& descriptor) {
  if (operand.is_scalar() && operand.index == scalar::vcc) return "vcc";
  const bool accumulator = operand.is_vector() && operand.index >= descriptor.first_accumulator;
  const char file = accumulator ? 'a' : operand.is_vector() ? 'v' : 's';
  const int first = operand.index - (accumulator ? descriptor.first_accumulator : 0);
  return operand.words == 1 ? fmt::format("{}{}", file, first)
                            : fmt::format("{}[{}:{}]", file, first, first + operand.words - 1);
}

/// A table, since shifting each lane by its own amount would not vectorise everywhere.
constexpr auto lane_bits = [] {
  std::array<Word, 32> bits{};
  for (int i = 0; i < 32; ++i) bits[i] = Word{1} << i;
  return bits;
}();

}  // namespace

void spread(LaneSet set, Word* __restrict lanes, int count) {
  for (int first = 0; first < count; first += 32) {
    const auto half = static_cast<Word>(set >> first);
    for (int i = 0; i < 32; ++i) lanes[first + i] = (half & lane_bits[i]) != 0 ? ~Word{0} : 0;
  }
}

LaneSet collect(const Word* lanes, int count) {
  LaneSet set = 0;
  for (int first = 0; first < count; first += 32) {
    Word half = 0;
    for (int i = 0; i < 32; ++i) half |= lanes[first + i] & lane_bits[i];
    set |= LaneSet{half} << first;
  }
  return set;
}

Wave::Wave(Program& program, const Launch& launch, int index, Block& block)
    : program(program),
      chip(program.object.chip),
      descriptor(program.kernel.descriptor),
      launch(launch),
      block(block),
      index(index),
      size(program.kernel.entry.warp_size),
      all_lanes(first_lanes(size)),
      threads(first_lanes(std::min(size, launch.threads() - index * size))),
      wave_wide(descriptor.vector_registers + spare_registers),
      counters(descriptor.vector_registers + spare_registers),
      entry_(program.at(descriptor.code)),
      vectors_(wave_wide.size() * max_lanes) {}

void Wave::start() {
  thorough = block.thorough();
  state = State::running;
  next = entry_;
  ticket.reset();
  mode = descriptor.mode;
  indexed_operands = 0;
  whole_wave_mode = false;
  std::ranges::fill(wave_wide, 0);
  scratch.clear();
  counters.reset();
  suspects.clear();
  fill_with_poison(vectors_.data(), vectors_.size());
  fill_with_poison(scalars.data(), scalars.size());
  set_scalar_registers();
  set_thread_indices();
}

bool Wave::run() {
  if (state == State::ended) return false;
  if (state == State::at_barrier) {
    if (ticket && !block.pass(index, *ticket)) return false;
    ticket.reset();
  }
  state = State::running;
  while (state == State::running) {
    const Instruction& instruction = *next++;
    if (counters.any_register_pending()) check_waits(instruction);
    instruction.run(*this, instruction);
  }
  return true;
}

void Wave::check_waits(const Instruction& instruction) {
  const auto early = counters.too_early(instruction);
  if (!early) return;
  block.report(Fault::Kind::missing_wait, instruction.site, thread(std::countr_zero(served())),
               [&] {
                 return fmt::format("{} {} without waiting for the load that fills it, in {}",
                                    early->written ? "overwrites" : "reads",
                                    name_of(*early->operand, descriptor), block.quote(early->load));
               });
}

void Wave::write_lanes(const Operand& operand, const Word* __restrict values, LaneSet lanes) {
  Word* __restrict to = lanes_of(operand.index);
  const int words = operand.words;
  if (whole_wave_mode) std::fill_n(&wave_wide[operand.index], words, 1);
  if (lanes == all_lanes) {
    for (int at = 0; at < words * max_lanes; at += max_lanes) {
      std::memcpy(to + at, values + at, 32 * sizeof(Word));
      if (size > 32) std::memcpy(to + at + 32, values + at + 32, 32 * sizeof(Word));
    }
    return;
  }
  std::array<Word, max_lanes> on;
  const int count = size;
  spread(lanes, on.data(), count);
  for (int at = 0; at < words * max_lanes; at += max_lanes) {
    for (int i = 0; i < count; ++i) to[at + i] = (values[at + i] & on[i]) | (to[at + i] & ~on[i]);
  }
}

void Wave::fill_with_poison(Word* words, std::size_t count) {
  std::fill_n(words, count, static_cast<Word>(block.poison()));
}

Completed Wave::completed() const {
  Completed completed = counters.completed();
  completed.beyond_block = completed.global;
  // One compute unit performs its accesses to global memory in order.
  if (!descriptor.spans_units) completed.global = Completed::all;
  return completed;
}

void Wave::expect_trusted(const Instruction& user, const Suspicion& suspicion) {
  if (suspicion.lanes == 0) return;
  block.report(Fault::Kind::divergent_shuffle, suspicion.read,
               thread(std::countr_zero(suspicion.lanes)), [&] {
                 return fmt::format(
                     "gets a value from a lane that is switched off, and goes on to use it in {}",
                     block.quote(user.site));
               });
}

void Wave::abandon(const Instruction& instruction, const std::string& what) {
  block.abandon(Fault::Kind::runaway, instruction.site, thread(std::countr_zero(served())), what);
}

}  // namespace warpfold::codegen::emulator::amdgcn
