// What the instructions on integers share.
#pragma once

#include "codegen/emulator/ptx/decoder.h"

namespace warpfold::codegen::emulator::ptx {

/// Calls `make` with a zero of the unsigned type that holds `type`: u32 or u64.
template <class Make>
Value by_width(Type type, const Make& make) {
  return type.bits == 64 ? make(u64{}) : make(u32{});
}

/// The same, with s32 or s64 for a signed type.
template <class Make>
Value by_width_and_sign(Type type, const Make& make) {
  if (!type.is_signed()) return by_width(type, make);
  return type.bits == 64 ? make(s64{}) : make(s32{});
}

/// Operand `i`, in which a narrow integer has been extended to a word.
inline Value extended(Decoder& d, int i, Type type) { return extend(d, d.source(i, type), type); }

}  // namespace warpfold::codegen::emulator::ptx
