// A kernel in the form that runs: a flat list of simple operations on 32 lanes at once.
//
// One PTX statement becomes one Instruction or a few. For example `add.sat.f16` widens its
// operands, adds, saturates and narrows, so types and modifiers do not multiply the handlers.
#pragma once

#include <array>
#include <bit>
#include <memory>
#include <vector>

#include "codegen/emulator/ptx/syntax.h"

namespace warpfold::codegen::emulator::ptx {

constexpr int warp_size = 32;
/// One bit a lane.
using Mask = u32;
constexpr Mask all_lanes = ~Mask{0};

/// A table, since a loop over it vectorises where a shift by the lane does not.
inline constexpr auto lane_bit = [] {
  std::array<Mask, warp_size> bits{};
  for (int lane = 0; lane < warp_size; ++lane) bits[lane] = Mask{1} << lane;
  return bits;
}();

template <class Visit>
void for_each_lane(Mask lanes, const Visit& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

/// How a register is stored: as a Mask, or as 32 or 64 bits for each lane. A register of 8 or 16
/// bits takes a word, and whatever reads it ignores the upper bits.
enum class Width : u8 { predicate, word, wide };

constexpr u32 bytes_of(Width width) {
  return width == Width::predicate ? sizeof(Mask) : warp_size * (width == Width::word ? 4 : 8);
}

/// The offset of a register in its warp's register file.
using Slot = u32;

class Executor;
struct Instruction;
/// Carries an instruction out for Executor::lanes(), which is never empty.
using Handler = void (*)(Executor&, const Instruction&);

struct Instruction {
  Handler run = nullptr;
  const u32* operands = nullptr;  ///< Results, then sources, then the targets of a branch.
  const void* details = nullptr;  ///< Whatever else its handler needs.
  Slot guard = 0;
  Mask guard_inversion = 0;
  Site site = 0;
  u16 results = 0;
  u16 sources = 0;

  Slot result(int i = 0) const { return operands[i]; }
  Slot source(int i) const { return operands[results + i]; }
  u32 target(u32 i = 0) const { return operands[results + sources + i]; }
  template <class T>
  const T& detail() const {
    return *static_cast<const T*>(details);
  }
};

/// A local variable, a parameter of a call, or a parameter of the kernel.
struct LocalArray {
  /// The address of the first, and the distance from each to the next.
  static constexpr u32 spacing = 2 * variable_gap;

  std::string_view name;
  u32 address = 0;
  u32 bytes = 0;
  u32 offset = 0;            ///< In a thread's local memory, or in the launch's arguments.
  bool is_argument = false;  ///< All threads share it, and none may write it.
};

struct Program {
  struct Constant {
    Slot slot = 0;
    Width width = Width::word;
    u64 value = 0;
  };

  std::vector<Instruction> code;
  std::vector<u32> operands;
  std::vector<std::shared_ptr<const void>> details;
  std::vector<Constant> constants;
  /// The register file starts with the registers that might be read before they are written: the
  /// numbers up to the first offset, and the predicates up to the second.
  u32 unset_numbers_end = 0;
  u32 unset_predicates_end = 0;
  u32 register_bytes = 0;
  std::vector<LocalArray> local_arrays;  ///< In the order of their addresses.
  u32 local_bytes = 0;
};

}  // namespace warpfold::codegen::emulator::ptx
