// Plans as bytes: their fields in order. Exported libraries hold these; see manifest.h.
#pragma once

#include <string>
#include <string_view>

#include "runtime/network_plan.h"

namespace warpfold::runtime {

/// These two are defined for Plan, NetworkPlan, Build and Manifest.
template <class T>
std::string to_wire(const T& value);
/// Throws InputError if there are too few bytes or too many.
template <class T>
T from_wire(std::string_view bytes);

}  // namespace warpfold::runtime
