// A cryptographic hash, from LLVM. This header includes none of LLVM's.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace warpfold::codegen {

/// BLAKE3 as 64 hexadecimal digits. Where one part ends and the next begins counts too.
std::string strong_hash(std::initializer_list<std::string_view> parts);

}  // namespace warpfold::codegen
