// Plans as bytes: their fields in order. Exported libraries hold these; see manifest.h.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/models/network_plan.h"

namespace warpfold::runtime {

/// Version 1 has no Launch::maps.
inline constexpr int wire_version = 2;

/// The version that `text` names, if from_wire reads it.
std::optional<int> known_wire_version(std::string_view text);

/// These two are defined for Plan, NetworkPlan, Build and Manifest.
template <class T>
std::string to_wire(const T& value);
/// Throws InputError if there are too few bytes or too many.
template <class T>
T from_wire(std::string_view bytes, int version = wire_version);

}  // namespace warpfold::runtime
