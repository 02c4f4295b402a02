// kernels.cu, and what nvcc and clang made of it.
#pragma once

#include <string>
#include <string_view>

namespace warpfold::test {

/// "kernels" is the source; CMakeLists.txt names the others. Empty if the build lacked the
/// compiler.
std::string_view embedded_file(std::string_view name);

/// "kernels.cu:N", for the one line that holds `code`.
std::string source_line(std::string_view code);

}  // namespace warpfold::test
