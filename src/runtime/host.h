// The processor that this runs on.
#pragma once

#include <string_view>

namespace warpfold::runtime {

/// The highest level that it and the system support, as in a target string: "x86-64-v3".
std::string_view host_arch();

}  // namespace warpfold::runtime
