// The local values in which a stage accumulates.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ir/program.h"

namespace warpfold::scheduling {

/// Names each value, so that later stores do not change it.
Tuple held(Tuple values, ir::Block& out);
/// The same if there are several, so that storing one cannot change the next.
Tuple named(Tuple values, ir::Block& out);
/// A select for each value.
Tuple choose(const Expr& condition, Tuple values, const Tuple& otherwise);
/// `count` copies of a combiner, side by side.
std::shared_ptr<const ir::Combiner> repeated(const ir::Combiner& one, std::int64_t count);

/// A tuple of local values for each iteration of some of a stage's loops.
struct Cells {
  Cells at(const Expr& other) const { return {buffers, other}; }
  Tuple load() const;
  /// Appends to `out`.
  ir::Block store(const Tuple& tuple, ir::Block out = {}) const;

  std::vector<ir::Buffer> buffers;
  Expr index;
};

/// Scans the `lanes` cells of `items` in a few steps, each over all of them at once. Leaves in
/// `total` what they combine to. `window` has room for twice as many.
ir::Block scan_lanes(const ir::Combiner& combiner, bool exclusive, std::int64_t lanes,
                     const Cells& items, const Cells& window, const Cells& total);

}  // namespace warpfold::scheduling
