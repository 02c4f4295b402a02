#pragma once

#include <type_traits>

#include "schedules/named/table.h"

namespace warpfold::by_name {

/// For an operator whose only setting is its axis, or its list of axes.
template <auto Function>
Operator along_axis(const Request& request) {
  if constexpr (std::is_invocable_v<decltype(Function), Shape, DType, int, Target>) {
    return Function(request.shapes[0], request.type, request.settings.small("axis", -1),
                    request.target);
  } else {
    return Function(request.shapes[0], request.type,
                    request.settings.list("axis").value_or(std::vector{-1}), request.target);
  }
}

}  // namespace warpfold::by_name
