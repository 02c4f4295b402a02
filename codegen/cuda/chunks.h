// How the lanes of an access map to CUDA's loads and stores.
#pragma once

#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "ir/program.h"

namespace warpfold::codegen::cuda {

/// Lanes that one instruction moves.
struct Chunk {
  int first = 0;
  int lanes = 1;
  DType word;  ///< The element's type, or an unsigned one that packs several narrow elements.
  int words = 1;

  int lanes_in_word() const { return lanes / words; }
};

/// As wide as `alignment` allows, up to 16 bytes.
std::vector<Chunk> chunks_of(const ir::Buffer& buffer, const Expr& index, const Expr& predicate,
                             int alignment);

/// The local buffers of narrow elements that can be kept as 32-bit words: all their indices are
/// constant, and they are stored whole words at a time. Held apart, their elements would be
/// unpacked in the branch that loads them, at an instruction each and a wait for the load.
std::set<ir::Buffer> packed_locals(const ir::Function& function);
/// The chunks of a store to such a buffer.
std::vector<Chunk> words_of(DType type, int lanes);
inline int per_word(DType type) { return u32.bytes() / type.bytes(); }

/// The first element of a vector access, as a base and a constant that fits in an instruction.
std::pair<Expr, int> split_address(const Expr& ramp);

std::optional<std::int64_t> constant_lane(const Expr& index, int lane);

}  // namespace warpfold::codegen::cuda
