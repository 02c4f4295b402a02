// Machine code does not show every index that is out of range: local buffers become registers, and
// shared ones may lie side by side. A second build of the program, with tests added, finds those.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ir/program.h"

namespace warpfold::codegen::emulator {

/// The IR behind one kernel's code.
struct Source {
  std::string name;
  /// The statement that each debug line, from 1, came from, and its number in the original.
  std::vector<std::pair<const ir::Stmt*, int>> statements;
};

enum class Guards : std::uint8_t {
  none,
  local,
  all,  ///< Also on shared buffers, in a kernel that has several.
};

struct GuardedProgram {
  /// The same as the original unless an index is in doubt. Then the access is skipped when out of
  /// range, and in its place that element of an empty global buffer, a tripwire, is written.
  ir::Program program;
  std::map<ir::Buffer, ir::Buffer> tripwires;  ///< To the buffers that they stand for.
  std::vector<Source> sources;                 ///< They point into the original.
};

GuardedProgram add_guards(const ir::Program& program, Guards guards);

}  // namespace warpfold::codegen::emulator
