// The emulator's own form of the 128 bytes that describe a tensor to NVIDIA's copy unit. The
// driver's form is not documented.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "runtime/plan.h"

namespace warpfold::codegen::emulator {

using EncodedMap = std::array<std::byte, runtime::tensor_map_bytes>;

/// Throws InputError for a tensor that cuTensorMapEncodeTiled is documented to refuse. The address
/// is the first 8 bytes.
EncodedMap encode_map(const runtime::TensorMapValues& map);
/// Nothing if encode_map did not make the bytes.
std::optional<runtime::TensorMapValues> decode_map(const EncodedMap& bytes);

}  // namespace warpfold::codegen::emulator
