// A Program while it is being decoded: its registers are unlimited, and its code is in the order of
// the text.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "codegen/emulator/ptx/program.h"

namespace warpfold::codegen::emulator::ptx {

/// A register of a Draft.
struct Value {
  u32 id = 0;
  Width width = Width::predicate;

  bool operator==(const Value&) const = default;
};

struct Draft {
  struct Register {
    enum class Role : u8 {
      named,      ///< The text declares it.
      temporary,  ///< It lives within one statement.
      constant,
      offered,  ///< Lanes at other instructions read it.
    };

    Width width = Width::word;
    Role role = Role::named;
    u64 value = 0;  ///< Of a constant.
  };

  struct Step {
    Instruction instruction;  ///< Its guard is the id of a register, and it has no operands yet.
    u32 first_operand = 0;
    std::vector<u32> targets;  ///< The steps that it may branch to.
    bool falls_through = true;
  };

  /// The guard of every instruction that has none.
  static constexpr Value always{0, Width::predicate};

  const Module& module;
  const Function& kernel;
  /// Of the shared variables, and of the local ones that have been met.
  std::unordered_map<u32, u32> addresses;
  std::vector<Register> registers{{Width::predicate, Register::Role::constant, all_lanes}};
  std::vector<Step> steps;
  std::vector<u32> operands;  ///< The ids of registers.
  std::map<std::pair<Width, u64>, Value> constants;
  /// Registers that the text does not name, such as the carry flag.
  std::map<std::string_view, Value> implicit;
  s64 inlined_parts = 0;
  Program program;

  /// Inlining can multiply a file's size, so all that it copies counts against a limit.
  void count_parts(s64 count) {
    check_limit(kernel.line, inlined_parts += count, limits::parts,
                "statements and operands in a kernel, with its calls inlined");
  }

  Value add_register(Width width, Register::Role role, u64 value = 0) {
    registers.push_back({width, role, value});
    return {static_cast<u32>(registers.size() - 1), width};
  }
};

/// Gives a variable an address among local memory, far from the others, and returns that.
u32 add_local_array(Draft& draft, const Variable& variable, u32 offset, bool is_argument);

/// Gives each register a slot, and replaces the ids in the steps with those. Registers that live
/// only within straight code share slots, which keeps the register file small enough for the cache.
void allocate_registers(Draft& draft);

/// Writes the program's code so that each block follows all that lead to it, and each loop is
/// contiguous and has one backward branch, at its end. Executor needs that to reconverge lanes.
void lay_out(Draft& draft);

}  // namespace warpfold::codegen::emulator::ptx
