#pragma once

#include "ir/program.h"

namespace warpfold::ir {

/// Throws InputError, quoting the statement, unless types and lanes agree, every variable and
/// buffer is defined once and before its use, and no input is written.
void verify(const Program& program);

}  // namespace warpfold::ir
