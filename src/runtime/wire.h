// Plans as bytes, for the same version of the library to read back.
#pragma once

#include <string>
#include <string_view>

#include "runtime/network_plan.h"

namespace warpfold::runtime {

/// These two are defined for Plan and NetworkPlan.
template <class T>
std::string to_wire(const T& value);
/// Throws InputError if there are too few bytes or too many.
template <class T>
T from_wire(std::string_view bytes);

}  // namespace warpfold::runtime
