// What a check reports of each kernel that it launches on a GPU.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "codegen/backend.h"
#include "warpfold/check.h"

namespace warpfold::driver {

/// The same module, which gives `record` each launch once it has run, with its traffic if
/// `counted` gives the emulator's running totals. `used` has an entry for each function, or none.
std::unique_ptr<runtime::Module> recording(std::unique_ptr<runtime::Module> module,
                                           const ir::Program& program, const Target& target,
                                           std::vector<codegen::Resources> used,
                                           std::function<Counters()> counted,
                                           std::function<void(LaunchReport)> record);

}  // namespace warpfold::driver
