#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "warpfold/compile.h"
#include "warpfold/model.h"

namespace warpfold {

/// An operator or a model, and the name of its function in the library.
struct Export {
  std::string name;
  std::variant<std::function<Operator(const Target&)>, ModelBuilder> what;
};

/// Writes a library with every variant for every target, none of which needs a device here, and a C
/// header beside it. NAME.so holds the runtime too; NAME.a is linked with `warpfold::runtime`. The
/// functions are called NAME_EXPORT. It runs the system's C++ compiler, `objcopy` and `ar`.
void export_library(const std::string& path, const std::vector<Export>& exports,
                    const std::vector<Target>& targets);

}  // namespace warpfold
