// The IR as text. Printing and then parsing gives the same IR.
#pragma once

#include <string>
#include <string_view>

#include "ir/program.h"

namespace warpfold::ir {

std::string to_text(const Expr& e);
/// One line: the head alone, for a loop or a branch.
std::string to_text(const Stmt& stmt);
std::string to_text(const Program& program);

/// Parses and verifies. Throws InputError with the line and column.
Program parse_program(std::string_view text);

}  // namespace warpfold::ir
