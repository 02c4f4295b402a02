// NumPy's .npz format: a zip archive with one .npy file for each name.
#pragma once

#include <string>
#include <vector>

#include "warpfold/model.h"

namespace warpfold::cli {

/// Whether the name ends in .npz, in either case.
bool is_npz(const std::string& path);

/// An array for each port, as read_npy gives it. Throws InputError unless the archive has just
/// those names.
std::vector<Array> read_npz(const std::string& path, const std::vector<Port>& ports);

}  // namespace warpfold::cli
