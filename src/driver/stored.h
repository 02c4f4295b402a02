// Kernels with all their code built, to be kept or sent elsewhere.
#pragma once

#include <string>
#include <string_view>

#include "runtime/plan.h"
#include "warpfold/compile.h"

namespace warpfold::driver {

/// A kernel of a complete plan, whose code is loaded when it is first used.
Kernel kernel_from(runtime::Plan plan);

/// An operator's complete plan as bytes, which start with the version of their format.
std::string store_kernel(const Operator& op, const Target& target);
/// The bytes hold machine code, so they must be trusted.
Kernel restore_kernel(std::string_view bytes);

}  // namespace warpfold::driver
