// The CPU time that Linux's control groups allow this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace warpfold::runtime {

/// In cores, rounded up: the tightest quota of the process's group and of those above it, under
/// version 1 or 2. None if there is no quota. Every path that it reads starts with `root`.
std::optional<std::int64_t> cpu_quota(const std::string& root = "");

}  // namespace warpfold::runtime
