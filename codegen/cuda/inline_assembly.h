// The calls of codegen/nvidia/inline_ptx.h, as asm statements.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "warpfold/dtype.h"

namespace warpfold::codegen::cuda {

/// One operand: an expression for each register, or for a result, a name that is not yet declared.
struct Registers {
  DType type;
  std::vector<std::string> values;
};

inline int lanes_in_register(DType type) { return std::max(u32.bytes() / type.bytes(), 1); }
/// Throws InputError unless so many lanes fill whole registers.
DType register_type(DType type, int lanes);

/// The lines that declare the result and then compute it.
std::vector<std::string> spell_ptx(const std::string& name, const Registers& result,
                                   const std::vector<Registers>& operands);

}  // namespace warpfold::codegen::cuda
