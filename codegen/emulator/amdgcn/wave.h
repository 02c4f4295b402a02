// One wave: its registers, and what the instructions need to change them.
#pragma once

#include <array>
#include <bit>
#include <optional>
#include <string>
#include <vector>

#include "codegen/emulator/amdgcn/program.h"
#include "codegen/emulator/amdgcn/suspects.h"
#include "codegen/emulator/amdgcn/wait_counters.h"
#include "codegen/emulator/block.h"

namespace warpfold::codegen::emulator::amdgcn {

constexpr LaneSet only(int lane) { return LaneSet{1} << lane; }
constexpr bool has(LaneSet lanes, int lane) { return ((lanes >> lane) & 1) != 0; }
constexpr LaneSet first_lanes(int count) { return ~LaneSet{0} >> (max_lanes - count); }

template <class Visit>
void for_each_lane(LaneSet lanes, const Visit& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

class Wave final : public Warp {
 public:
  enum class State : std::uint8_t { running, paused, at_barrier, ended };

  Wave(Program& program, const Launch& launch, int index, Block& block);

  void start() override;
  bool run() override;

  Program& program;
  const Chip& chip;
  const Descriptor& descriptor;
  const Launch& launch;
  Block& block;
  const int index;
  const int size;
  const LaneSet all_lanes;
  const LaneSet threads;  ///< Fewer than all, at the end of a block.
  bool thorough = false;

  State state = State::ended;
  const Instruction* next = nullptr;
  std::optional<Block::Ticket> ticket;  ///< Of the barrier that it has signalled.

  std::array<Word, scalar::count> scalars{};
  Word mode = 0;
  Word indexed_operands = 0;  ///< After s_set_gpr_idx_on: bits for three sources and the result.
  /// Compilers switch every lane on for a while, to spill registers and to scan a wave.
  bool whole_wave_mode = false;
  /// For each vector register, whether the lanes that are off hold meaningful values, because
  /// v_writelane or an instruction in whole-wave mode wrote them.
  std::vector<std::uint8_t> wave_wide;
  std::vector<Word> scratch;  ///< A row of lanes for each word, up to the highest one used.
  WaitCounters counters;
  Suspects suspects;

  Word* lanes_of(int vector_register) {
    return &vectors_[std::size_t{max_lanes} * vector_register];
  }
  int thread(int lane) const { return index * size + lane; }
  LaneSet exec() const { return pair(scalar::exec) & all_lanes; }
  /// The lanes that are on and have a thread.
  LaneSet active() const { return pair(scalar::exec) & threads; }
  /// Those for which a scalar instruction acts. There is always one.
  LaneSet served() const { return active() != 0 ? active() : threads; }
  std::uint64_t pair(int first) const {
    return scalars[first] | std::uint64_t{scalars[first + 1]} << 32;
  }

  /// A constant, or one or two scalar registers.
  std::uint64_t read(const Operand& operand) const {
    if (!operand.is_scalar()) return operand.value;
    return operand.words == 1 ? scalars[operand.index] : pair(operand.index);
  }
  void write(const Operand& operand, std::uint64_t value) {
    scalars[operand.index] = static_cast<Word>(value);
    if (operand.words > 1) scalars[operand.index + 1] = static_cast<Word>(value >> 32);
    if (operand.index == scalar::exec) whole_wave_mode = false;
  }
  /// Writes whole registers, in some of their lanes.
  void write_lanes(const Operand& operand, const Word* values, LaneSet lanes);
  void fill_with_poison(Word* words, std::size_t count);

  /// The accesses that a barrier or an atomic operation now orders before what follows it.
  Completed completed() const;
  /// Reports any of these lanes that holds a value from a lane that was off.
  void expect_trusted(const Instruction& user, const Suspicion& suspicion);
  [[noreturn]] void abandon(const Instruction& instruction, const std::string& what);

 private:
  void set_scalar_registers();
  void set_thread_indices();
  void check_waits(const Instruction& instruction);

  const Instruction* entry_;
  std::vector<Word> vectors_;
};

/// All ones for each lane that is in the set, and zero for the others.
void spread(LaneSet set, Word* lanes, int count);
/// The reverse.
LaneSet collect(const Word* lanes, int count);

/// The kernel's arguments as it finds them in memory, with the hidden ones.
std::vector<std::byte> argument_segment(const Kernel& kernel, const Launch& launch);
/// The packet with which the runtime would start the launch.
std::vector<std::byte> dispatch_packet(const Kernel& kernel, const Launch& launch);

}  // namespace warpfold::codegen::emulator::amdgcn
