// The forms in which people have a compiled kernel, and the names by which they know it.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "codegen/emulator/image.h"

namespace warpfold::driver {

/// Loads PTX text, an AMD code object, or a bundle of those as hipcc writes. `arch` picks from a
/// bundle, and may be empty if that has one chip's code. Anything else gets an InputError that says
/// what it is, and how to get code that can be checked.
std::unique_ptr<codegen::emulator::Image> load_kernel_file(std::string_view code,
                                                           std::string_view arch);

/// "blas::scale<float>" for the mangled name of that function. Any other name stays as it is.
std::string readable_name(const std::string& symbol);

/// The position of the kernel that has this symbol, or this C++ name with or without its
/// namespaces, template arguments and parameters. An empty name stands for the only kernel.
std::size_t find_entry(const codegen::emulator::Image& image, std::string_view name);

}  // namespace warpfold::driver
