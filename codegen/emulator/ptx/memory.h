// What the instructions that touch memory share.
#pragma once

#include "codegen/emulator/ptx/decoder.h"

namespace warpfold::codegen::emulator::ptx {

/// The most bytes that one lane moves in one access.
constexpr int widest_access = 32;
using Payload = std::array<std::byte, warp_size * widest_access>;

/// How an instruction reaches memory from its base register.
struct Addressing {
  StateSpace space = StateSpace::generic;
  Width base_width = Width::wide;
  u64 offset = 0;
  int bytes = 0;  ///< For each lane.
  u32 skipped =
      0;  ///< A bit for each of those that is left alone, or is read only to be discarded.
  int alignment = 0;  ///< What the address needs, or 0 for `bytes`.
  bool strong = false;
  bool releases = false;
  Access::Speculation speculation = Access::Speculation::none;

  int needed_alignment() const { return alignment != 0 ? alignment : bytes; }
};

/// Reads the modifiers for order and scope into `addressing`.
void take_memory_order(Decoder& d, Addressing& addressing);
/// Reads the hints for caches, which change no result. The policy is operand `policy`.
void take_cache_hints(Decoder& d, int policy);
/// Reads `[base + offset]` into `addressing`, and returns the base.
Value decode_address(Decoder& d, const Operand& operand, Addressing& addressing);

/// Where some lanes' accesses go.
struct Places {
  Row<u64> addresses;  ///< Each in its own space.
  Mask global = 0;
  Mask shared = 0;
  Mask local = 0;

  Places(const Executor& warp, const Addressing& addressing, Slot base, Mask lanes);
  /// For the global or the shared lanes.
  Access access(const Executor& warp, Site site, const Addressing& addressing, Space space) const;
};

// Lane `l` has its data at `l * addressing.bytes`.
void load(Executor& warp, Site site, const Addressing& addressing, const Places& places,
          std::byte* data);
void store(Executor& warp, Site site, const Addressing& addressing, const Places& places,
           const std::byte* data);

}  // namespace warpfold::codegen::emulator::ptx
