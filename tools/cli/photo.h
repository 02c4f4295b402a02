#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "warpfold/runtime.h"

namespace warpfold::cli {

/// The middle of a JPEG, PNG or BMP file, upright and scaled to fill `shape`, which is [batch, 3,
/// height, width]. Each colour runs from 0 to 1 before its mean and deviation are taken out.
Array read_photo(const std::string& path, const std::vector<std::int64_t>& shape,
                 const std::vector<float>& mean, const std::vector<float>& deviation);

}  // namespace warpfold::cli
