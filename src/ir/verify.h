#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "ir/program.h"

namespace warpfold::ir {

/// Throws InputError, quoting the statement, unless types and lanes agree, every variable and
/// buffer is defined once and before its use, and no input is written. Kernels may reuse each
/// other's variables.
void verify(const Program& program);

/// What verify() reports, for a caller that has its own way to say where.
struct Fault {
  /// Counts, from 0, the parameters, assumptions, temporaries and error word, and then for each
  /// function its head, its allocations and its statements in the order of walk().
  std::size_t item = 0;
  std::string place;
  std::string problem;
};
std::optional<Fault> find_fault(const Program& program);

/// Why a node's operands do not suit it, or an empty string. The operands are taken on trust.
std::string node_problem(const Node& node);

}  // namespace warpfold::ir
