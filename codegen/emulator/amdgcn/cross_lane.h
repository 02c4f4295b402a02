// Reading other lanes' values.
#pragma once

#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator::amdgcn {

struct Gathered {
  LaneSet lanes = 0;  ///< Those that get a value.
  Suspicion suspicion;
};

/// Gives each lane that is on the value of `source` in the lane that its route names. A lane that
/// is off is a fault to read, and one that has no thread reads as poison.
Gathered gather(Wave& wave, const Instruction& instruction, const Route& route,
                const Operand& source, Word* out);

}  // namespace warpfold::codegen::emulator::amdgcn
