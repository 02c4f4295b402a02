// The C text of an exported library: its header, and the functions that call the runtime.
#pragma once

#include <string>
#include <vector>

#include "runtime/plan.h"

namespace warpfold::driver {

struct LibraryOutline {
  struct Function {
    std::string name;
    /// Only the names, roles, types and the shapes' texts count.
    std::vector<runtime::PlanParameter> parameters;
  };

  std::string name;
  std::vector<std::string> targets;
  std::vector<Function> functions;
  std::vector<std::string> blob_files;
  std::vector<std::string> cpu_symbols;
};

/// Throws InputError unless these names give distinct C identifiers.
void check_names(const std::string& library, const std::vector<std::string>& functions);

std::string library_header(const LibraryOutline& outline);
std::string library_source(const LibraryOutline& outline);

}  // namespace warpfold::driver
