#include "scheduling/lower/storage.h"

#include <algorithm>

#include "arith/simplify.h"

namespace warpfold::scheduling {
namespace {

constexpr std::int64_t most_reserved = 1 << 16;

bool in_registers(const Nest& nest, const Loop& loop) {
  return nest.is_local() && loop.on_threads();
}

// Cuts the rows into panels, as wide as a swizzle can be without more padding.
void cut_into_panels(Place& place, std::int64_t element_bytes) {
  constexpr std::int64_t narrowest = 32;
  constexpr std::int64_t widest = 128;
  constexpr std::int64_t rows_in_pattern = 8;
  const Dimension row = place.back();
  const std::int64_t length = ir::as_integer(row.capacity).value_or(widest) * element_bytes;
  const std::int64_t padded =
      (std::max<std::int64_t>(length, 1) + narrowest - 1) / narrowest * narrowest;
  const std::int64_t width = std::min(padded & -padded, widest) / element_bytes;
  place.back() = {row.coordinate % width, width, width};
  Expr& rows = place[place.size() - 2].capacity;
  rows = ceil_div(max(rows, 1), rows_in_pattern) * rows_in_pattern;
  place.insert(place.end() - 2, {row.coordinate / width, ceil_div(row.extent, width),
                                 ceil_div(max(row.capacity, 1), width)});
}

Place place_at(const Nest& nest, const AxisMap& offsets, const arith::Facts& facts) {
  const Node& node = nest.node;
  Place place;
  if (node.pipeline_depth > 1 && nest.is_shared()) {
    const Expr stages = node.pipeline_depth;
    place.push_back({nest.host->offsets.at(node.host_axis) % stages, stages, stages});
  }
  if (!follows_loops(nest)) {
    Place box;
    for (const Var& axis : node.definition.axes) {
      box.push_back(dimension(offsets.at(axis), nest.extents.at(axis), facts));
    }
    box = reshaped(std::move(box), node.storage);
    place.insert(place.end(), box.begin(), box.end());
    return place;
  }
  for (const Var& axis : loops_from(node, node.definition.axes)) {
    const std::size_t position = *node.position_of(axis);
    if (in_registers(nest, node.loops[position])) continue;
    place.push_back(dimension(offsets.at(axis), nest.trip_counts[position], facts));
  }
  return place;
}

}  // namespace

Expr flat_index(const Place& place) {
  Expr index = 0;
  for (const Dimension& d : place) index = index * d.capacity + d.coordinate;
  return index;
}

Expr flat_size(const Place& place) {
  Expr size = 1;
  for (const Dimension& d : place) size = size * d.capacity;
  return arith::simplify(size);
}

Dimension dimension(const Expr& coordinate, const Expr& extent, const arith::Facts& facts) {
  const auto bound = facts.upper_bound(extent);
  return {coordinate, extent, bound && *bound <= most_reserved ? *bound : extent};
}

Place reshaped(Place place, const std::vector<StorageStep>& steps) {
  for (const auto& [kind, dimensions, amount] : steps) {
    if (kind == StorageStep::Kind::reorder) {
      const Place before = place;
      for (std::size_t i = 0; i < place.size(); ++i) place[i] = before[dimensions[i]];
      continue;
    }
    if (kind == StorageStep::Kind::swizzle) {
      cut_into_panels(place, amount);
      continue;
    }
    const Dimension d = place[dimensions[0]];
    if (kind == StorageStep::Kind::pad) {
      place[dimensions[0]].capacity = d.capacity + amount;
    } else {
      place[dimensions[0]] = {d.coordinate % amount, amount, amount};
      place.insert(
          place.begin() + dimensions[0],
          {d.coordinate / amount, ceil_div(d.extent, amount), ceil_div(d.capacity, amount)});
    }
  }
  return place;
}

bool is_filled(const Nest& nest, const std::vector<Expr>& indices, const Place& place,
               const arith::Facts& facts) {
  const auto inside = [&](const Expr& offset, const Expr& extent) {
    return arith::proves(0 <= offset && offset < extent, facts);
  };
  if (follows_loops(nest)) {
    return std::ranges::all_of(place,
                               [&](const Dimension& d) { return inside(d.coordinate, d.extent); });
  }
  for (std::size_t d = 0; d < indices.size(); ++d) {
    const Var& axis = nest.node.definition.axes[d];
    if (!inside(indices[d] - nest.origins.at(axis), nest.extents.at(axis))) return false;
  }
  return true;
}

Place own_place(const Nest& nest, const arith::Facts& facts) {
  return place_at(nest, nest.offsets, facts);
}

Place place_of(const Nest& nest, const std::vector<Expr>& indices, const Nest& reader,
               const Expr& guard, const arith::Facts& facts) {
  const Node& node = nest.node;
  AxisMap offsets;
  for (std::size_t d = 0; d < indices.size(); ++d) {
    const Var& axis = node.definition.axes[d];
    offsets[axis] = nest.is_backwards(axis) ? nest.extents.at(axis) - 1 - indices[d]
                                            : indices[d] - nest.origins.at(axis);
  }
  offsets = coordinates_of(node, std::move(offsets), nest.extents);
  for (const Loop& loop : node.loops) {
    if (!in_registers(nest, loop) || !offsets.contains(loop.var)) continue;
    arith::Facts here = facts;
    here.assume(guard);
    // An element is read, so no axis is empty, and a fused loop's divisions cancel.
    for (const Var& axis : node.definition.axes) here.assume(nest.extents.at(axis) > 0);
    const Expr holder = ir::substitute(nest.offsets.at(loop.var), reader.holders);
    if (arith::proves(offsets.at(loop.var) == holder, here)) continue;
    if (arith::proves(!guard, facts)) continue;  // The read never happens.
    refuse("bind", node, loop.var,
           "the stage is local to each thread, but " + reader.node.name() +
               " reads elements that another thread computes",
           "Tile both stages alike, or store " + node.name() + " in shared memory");
  }
  Place place = place_at(nest, offsets, facts);
  // Only a constant index lets a back end keep the storage in registers.
  for (Dimension& d : place) {
    if (ir::is_constant(d.capacity, 1)) d.coordinate = 0;
  }
  return place;
}

}  // namespace warpfold::scheduling
