// The local values in which a stage accumulates.
#pragma once

#include "scheduling/lower/memory.h"

namespace warpfold::scheduling {

/// Binds each value with a Let, so that later stores do not change it.
Tuple held(Tuple values, ir::Block& out);
/// The same if there are several, so that storing one cannot change the next.
Tuple named(Tuple values, ir::Block& out);
/// `count` copies of a combiner, side by side.
std::shared_ptr<const ir::Combiner> repeated(const ir::Combiner& one, std::int64_t count);

/// One element of a thread's array of tuples, such as a reduction's accumulators.
struct Cells {
  Cells() = default;
  /// Allocates the array, for values of the types of `like`.
  Cells(KernelMemory& memory, const Nest& nest, const std::string& suffix, const Tuple& like,
        const Place& place);

  /// Another element of the same array.
  Cells at(const Expr& other) const;
  Tuple load() const;
  /// Appends to `out`.
  ir::Block store(const Tuple& tuple, ir::Block out = {}) const;

  std::vector<ir::Buffer> buffers;
  Expr index;
};

}  // namespace warpfold::scheduling
