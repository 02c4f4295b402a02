// Loads, stores and atomic operations. memory_decoding.cpp builds them and memory.cpp runs them.
#pragma once

#include <string_view>

#include "codegen/emulator/amdgcn/instruction.h"

namespace warpfold::codegen::emulator::amdgcn {

/// The sources of an access, of which any may be absent. It loads if it has no data.
enum MemorySource : std::uint8_t {
  vector_address,
  scalar_address,  ///< A base, an offset, or the four words that describe a buffer.
  first_data,
  /// More data for an instruction of the LDS, or a further scalar offset for any other.
  extra_source,
};

void access_shared(Wave& wave, const Instruction& instruction);
void access_global(Wave& wave, const Instruction& instruction);
void access_scratch(Wave& wave, const Instruction& instruction);
void access_flat(Wave& wave, const Instruction& instruction);
void access_buffer(Wave& wave, const Instruction& instruction);
void load_scalars(Wave& wave, const Instruction& instruction);
/// Writes a cache back or invalidates it. `immediate` is the queue that counts this.
void maintain_cache(Wave& wave, const Instruction& instruction);

struct Atomic {
  AtomicCompute compute = nullptr;  ///< Null if there is no such operation.
  int bytes = 4;
  int values = 1;
};

/// `name` is what follows "global_atomic_" or "ds_" in a mnemonic, less any "_rtn".
Atomic atomic_named(std::string_view name);

}  // namespace warpfold::codegen::emulator::amdgcn
