// The processor that this runs on.
#pragma once

#include <string_view>

namespace warpfold::runtime {

/// The highest level that it and the system support, as in a target string: "x86-64-v4+vnni".
std::string_view host_arch();
/// Whether it runs code for this level.
bool host_runs(std::string_view arch);

}  // namespace warpfold::runtime
