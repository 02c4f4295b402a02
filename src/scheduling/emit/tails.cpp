#include "scheduling/emit/tails.h"

#include "arith/bounds.h"
#include "arith/simplify.h"
#include "scheduling/lower/placement.h"

namespace warpfold::scheduling {

Expr reads_in_region(const Nest& nest) {
  const Node& node = nest.node;
  ir::ExprSet clamped(node.clamped.begin(), node.clamped.end());
  for (const Relation& r : node.relations) {
    if (!r.is_split() && clamped.contains(r.outer) && clamped.contains(r.inner))
      clamped.insert(r.whole);
  }
  AxisMap offsets = nest.offsets;
  for (const Expr& axis : clamped) offsets[axis] = 0;
  return tail_guard(node, node.definition.axes, offsets, nest.extents);
}

Expr needed_trips(const Nest& nest, std::size_t position, const Expr& needed,
                  const arith::Facts& facts) {
  const std::vector<Loop>& loops = nest.node.loops;
  const Expr& variable = nest.offsets.at(loops[position].var);
  arith::Varying varying;
  for (int d = 0; d < 3; ++d)
    varying[ir::thread_index(d)] = {0, facts.range(ir::thread_index(d)).high};
  for (const ir::Let& bound : nest.loaded_bounds) varying[bound.var] = std::nullopt;
  for (std::size_t i = 0; i < loops.size(); ++i) {
    // The loops of the other kind are not always round this one.
    const bool is_round = i <= position && (loops[i].combines == loops[position].combines ||
                                            i < first_accumulating_loop(nest.node));
    if (loops[i].is_spread() || is_round) continue;
    varying[nest.offsets.at(loops[i].var)] = {0, nest.trip_counts[i] - 1};
  }

  Expr trips = nest.trip_counts[position];
  for (const Expr& part : arith::conjuncts(needed)) {
    if (part->op != ir::Op::lt || !part->args[0]->type.is_index() || !ir::uses(part, variable))
      continue;
    const auto slack = arith::bounds(part->args[1] - part->args[0] - 1, varying, facts);
    const auto line =
        slack ? arith::as_linear(arith::Polynomial::of(slack->high), variable) : std::nullopt;
    if (!line || !line->stride.terms.empty() || line->stride.constant >= 0) continue;
    const Expr last = line->base.to_expr() / -line->stride.constant;
    if (!arith::proves(last + 1 >= trips, facts))
      trips = arith::simplify(min(trips, last + 1), facts);
  }
  return trips;
}

}  // namespace warpfold::scheduling
