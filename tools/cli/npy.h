// NumPy's .npy format. NumPy has no bf16, so it travels as 2-byte void ("V2"), which is also how
// the ml_dtypes package saves it.
#pragma once

#include <string>

#include "tools/cli/files.h"
#include "warpfold/runtime.h"

namespace warpfold::cli {

/// Reads versions 1 to 3, in either order and endianness, as a row-major CPU array. Throws
/// InputError, and never allocates more than the file holds.
Array read_npy(const std::string& path);

/// The same as `type`, if the file holds floats and that is a float, or integers and that is an
/// integer. Throws InputError for a value that is out of that type's range.
Array read_npy(const std::string& path, DType type);

void write_npy(OutputFiles& files, const std::string& path, const Array& array);

}  // namespace warpfold::cli
