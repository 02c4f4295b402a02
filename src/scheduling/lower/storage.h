// Where each element of a stage is kept.
#pragma once

#include <vector>

#include "scheduling/lower/nest.h"

namespace warpfold::scheduling {

struct Dimension {
  Expr coordinate;
  Expr extent;    ///< The coordinates that hold values.
  Expr capacity;  ///< The room set aside for them.
};
/// Outermost first.
using Place = std::vector<Dimension>;

Expr flat_index(const Place& place);
Expr flat_size(const Place& place);

/// With room for the extent's constant bound, if it has a modest one.
Dimension dimension(const Expr& coordinate, const Expr& extent, const arith::Facts& facts);

/// `place` after a stage's storage splits, reorderings and padding. A swizzle makes the last two
/// dimensions [panel, row, run], where a run is one row of the ir::Swizzle.
Place reshaped(Place place, const std::vector<StorageStep>& steps);

/// Whether a stage inside a kernel has a slot for each iteration of its loops, less those that a
/// local stage binds to threads. Such a stage fills every slot: past the tensor's end it computes
/// on zeros rather than skip, so that it needs no guard and its readers need none either.
inline bool follows_loops(const Nest& nest) { return nest.node.storage.empty(); }

/// Whether the stage is sure to write the element at `indices`, whose place that is. A stage with a
/// layout of its own fills its whole region, with zeros past the tensor's end.
bool is_filled(const Nest& nest, const std::vector<Expr>& indices, const Place& place,
               const arith::Facts& facts);

/// The place of the element that the stage's own loops are at.
Place own_place(const Nest& nest, const arith::Facts& facts);

/// The place of the element at `indices`. Throws if that could be in another thread's registers
/// where `guard` holds.
Place place_of(const Nest& nest, const std::vector<Expr>& indices, const Nest& reader,
               const Expr& guard, const arith::Facts& facts);

}  // namespace warpfold::scheduling
