// Finds the parts of loads that their program does not ask for.
//
// LLVM rounds the size of an aligned load up: seven words become eight, and three halves four. The
// rest may lie outside the buffer, or never have been written, and is no fault as nothing reads it.
#pragma once

#include "codegen/emulator/amdgcn/instruction.h"

namespace warpfold::codegen::emulator::amdgcn {

/// How many bytes at the end of a load may be such padding. Zero for any other step. Branches must
/// already have their targets.
int padding_of(const Instruction& load);

}  // namespace warpfold::codegen::emulator::amdgcn
