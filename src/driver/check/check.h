#pragma once

#include <functional>

#include "ir/program.h"
#include "warpfold/check.h"

namespace warpfold::driver {

/// warpfold::check, with `edit` applied to the program after the last pass. That is the only way to
/// plant a fault that the passes would mend. The edit must keep the scalars that each kernel uses.
CheckReport check_edited(const Operator& op, const Target& target,
                         const std::vector<Argument>& inputs, const CheckOptions& options,
                         const std::function<void(ir::Program&)>& edit);

}  // namespace warpfold::driver
