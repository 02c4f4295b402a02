#pragma once

#include <string>
#include <vector>

#include "warpfold/compile.h"

namespace warpfold::ops {

/// An operator by the name and the KEY=VALUE settings that the command line knows it by. `shapes`
/// are its inputs' in order; those that follow from the first may be left out.
Operator named(const std::string& name, const std::vector<Shape>& shapes, DType type,
               const std::vector<std::string>& settings, const Target& target);

std::vector<std::string> names();

}  // namespace warpfold::ops
