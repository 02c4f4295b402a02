// What loads do for the matrix units.
#pragma once

#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator::amdgcn {

/// For gfx950's transposing loads. Each 16 lanes have just loaded a matrix of 16 columns into
/// `registers`, row by row. Afterwards each of them holds a column.
void transpose_loaded(Wave& wave, const Instruction& instruction, const Operand& registers);

}  // namespace warpfold::codegen::emulator::amdgcn
