// Machine code to text, by LLVM's disassembler.
#pragma once

#include <string>
#include <string_view>

#include "codegen/emulator/amdgcn/code_object.h"

namespace warpfold::codegen::emulator::amdgcn {

struct Disassembled {
  std::string text;
  Word bytes = 0;  ///< Zero if the code starts with no valid instruction.
};

/// The first instruction of `code`.
Disassembled disassemble(const Chip& chip, int wave_size, std::string_view code);

}  // namespace warpfold::codegen::emulator::amdgcn
