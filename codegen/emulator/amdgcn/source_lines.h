// The source lines of a code object's instructions, from its DWARF.
#pragma once

#include <vector>

#include "codegen/emulator/amdgcn/code_object.h"

namespace warpfold::codegen::emulator::amdgcn {

/// As Location::lines. Debug information that is missing or damaged gives none.
std::vector<Location::Line> source_lines(const CodeObject& object, Site site);

}  // namespace warpfold::codegen::emulator::amdgcn
