// What the reference evaluates for an operator.
#pragma once

#include <vector>

#include "warpfold/compile.h"

namespace warpfold::driver {

/// The first variant's parameters. If their definitions read an input that is not among them, as
/// when the kernel takes packed weights in its place, the outputs get the schedule's formulas.
std::vector<Parameter> formulas_of(const Operator& op);

}  // namespace warpfold::driver
