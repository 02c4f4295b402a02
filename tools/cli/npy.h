// NumPy's .npy format. NumPy has no bf16 or fp8, so they travel as void of their size ("V2" and
// "V1"), which is also how the ml_dtypes package saves them.
#pragma once

#include <string>

#include "tools/cli/files.h"
#include "warpfold/runtime.h"

namespace warpfold::cli {

/// Reads versions 1 to 3, in either order and endianness, as a row-major CPU array. Throws
/// InputError, and never allocates more than the file holds. A file does not say which fp8 type it
/// has, so `expected` must.
Array read_npy_as_saved(InputFile file, DType expected = f32);

/// The same as `type`, if the file holds floats and that is a float, or integers and that is an
/// integer. Throws InputError for a value that is out of that type's range.
Array read_npy(InputFile file, DType type);

void write_npy(OutputFiles& files, const std::string& path, const Array& array);

}  // namespace warpfold::cli
