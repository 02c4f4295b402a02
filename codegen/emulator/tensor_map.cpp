#include "codegen/emulator/tensor_map.h"

#include <bit>
#include <cstring>

#include "warpfold/error.h"

namespace warpfold::codegen::emulator {
namespace {

struct Signed {
  runtime::TensorMapValues map;
  std::uint64_t signature = 0x70616d20726f736e;
};
static_assert(sizeof(Signed) <= sizeof(EncodedMap));

// Empty if there is none.
std::string_view problem_with(const runtime::TensorMapValues& map) {
  if (map.rank < 1 || map.rank > 5) return "must have 1 to 5 axes";
  if (map.element_bytes > 8 || !std::has_single_bit<unsigned>(map.element_bytes))
    return "must have elements of 1, 2, 4 or 8 bytes";
  if (map.address % 16 != 0) return "must start at a multiple of 16 bytes";
  for (int d = 0; d < map.rank; ++d) {
    if (map.shape[d] == 0 || map.shape[d] > std::uint64_t{1} << 32)
      return "must have sizes from 1 to 2^32";
    if (map.box[d] == 0 || map.box[d] > 256) return "must have a box with sides from 1 to 256";
    if (d > 0 && (map.strides[d - 1] % 16 != 0 || map.strides[d - 1] >> 40 != 0)) {
      return "must have strides that are multiples of 16 bytes, and below 2^40";
    }
  }
  const int swizzle = map.swizzle_bytes;
  const auto row = static_cast<int>(map.box[0]) * map.element_bytes;
  if (swizzle != 0 && swizzle != 32 && swizzle != 64 && swizzle != 128)
    return "must have a swizzle of 0, 32, 64 or 128 bytes";
  if (row % 16 != 0 || (swizzle != 0 && row > swizzle)) {
    return "must have a box whose rows are multiples of 16 bytes, and no longer than its swizzle";
  }
  return {};
}

}  // namespace

EncodedMap encode_map(const runtime::TensorMapValues& map) {
  if (const std::string_view problem = problem_with(map); !problem.empty()) {
    throw InputError("a tensor map " + std::string(problem));
  }
  const Signed value{map};
  EncodedMap bytes{};
  std::memcpy(bytes.data(), &value, sizeof value);
  return bytes;
}

std::optional<runtime::TensorMapValues> decode_map(const EncodedMap& bytes) {
  Signed value;
  std::memcpy(&value, bytes.data(), sizeof value);
  const bool valid = value.signature == Signed().signature && problem_with(value.map).empty();
  return valid ? std::optional(value.map) : std::nullopt;
}

}  // namespace warpfold::codegen::emulator
