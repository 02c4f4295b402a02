// The IR as text, which docs/ir.md describes. Printing and then parsing gives the same IR.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "ir/program.h"

namespace warpfold::ir {

// The text depends on names and structure alone, never on identities, addresses or sharing.

std::string to_text(const Expr& e);
/// One line: the head alone, for a loop or a branch.
std::string to_text(const Stmt& stmt);
std::string to_text(const Function& function);
std::string to_text(const Program& program);

/// Parses and verifies. Throws InputError with the line and column.
Program parse_program(std::string_view text);

/// What the parser accepts at most.
namespace text_limits {
inline constexpr std::size_t text_bytes = std::size_t{16} << 20;
inline constexpr int block_depth = 128;
inline constexpr int expression_depth = 1000;
/// Of an index or a condition, with each part that `with` names counted wherever it is used.
inline constexpr int index_operations = 100'000;
inline constexpr int statements = 50'000;
/// Parameters, assumptions, buffers and kernels together.
inline constexpr int declarations = 4096;
inline constexpr int lanes = 1024;
inline constexpr int threads = 8192;
inline constexpr int rank = 64;
inline constexpr int stages = 64;
inline constexpr int alignment = 4096;
/// Of a buffer's elements or a grid's blocks, as far as they are constant.
inline constexpr std::int64_t count = std::int64_t{1} << 48;
}  // namespace text_limits

}  // namespace warpfold::ir
