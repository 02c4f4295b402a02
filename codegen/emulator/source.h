// The IR behind the code that is emulated.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ir/program.h"

namespace warpfold::codegen::emulator {

struct Source {
  std::string name;
  /// The statement that each debug line, from 1, came from, and its number in the original.
  std::vector<std::pair<const ir::Stmt*, int>> statements;
};

/// A program in which local buffers have their indices checked. That cannot be left to the bitcode,
/// where they have become registers.
struct GuardedProgram {
  /// The same as the original unless an index is in doubt. Then the access is skipped when out of
  /// range, and in its place that element of an empty global buffer, a tripwire, is written.
  ir::Program program;
  std::map<ir::Buffer, ir::Buffer> tripwires;  ///< To the buffers that they stand for.
  std::vector<Source> sources;                 ///< They point into the original.
};

GuardedProgram guard_local_buffers(const ir::Program& program);

}  // namespace warpfold::codegen::emulator
