#include "codegen/hash.h"

#include <fmt/format.h>
#include <llvm-c/blake3.h>

#include <array>
#include <cstdint>

namespace warpfold::codegen {

std::string strong_hash(std::initializer_list<std::string_view> parts) {
  llvm_blake3_hasher hasher;
  llvm_blake3_hasher_init(&hasher);
  for (const std::string_view part : parts) {
    const std::uint64_t size = part.size();
    llvm_blake3_hasher_update(&hasher, &size, sizeof size);
    llvm_blake3_hasher_update(&hasher, part.data(), part.size());
  }
  std::array<std::uint8_t, LLVM_BLAKE3_OUT_LEN> digest{};
  llvm_blake3_hasher_finalize(&hasher, digest.data(), digest.size());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace warpfold::codegen
