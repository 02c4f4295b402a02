// Bounds inference: the box of a stage that its readers need.
#include <algorithm>
#include <ranges>

#include "arith/bounds.h"
#include "arith/simplify.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/fold.h"

namespace warpfold::scheduling {
namespace {

using arith::Interval;

bool spans_threads(const Nest& nest, int thread) {
  return nest.is_shared() ||
         std::ranges::count(nest.node.loops, static_cast<GpuIndex>(thread), &Loop::index) > 0;
}

// Whether a loop of `owner` takes more than one value while `nest` is alive.
bool varies(const Nest& nest, const Nest& owner, std::size_t position) {
  const Loop& loop = owner.node.loops[position];
  if (loop.on_threads()) return spans_threads(nest, *loop.index);
  return !loop.on_blocks() && (&owner != nest.host || position > nest.position);
}

// Adds, for each dimension of `nest`, the interval that each of `reads` covers.
void add_reads(const KernelNests& kernel, const Nest& nest, const Nest& reader,
               const std::vector<Expr>& reads,
               std::vector<std::vector<std::optional<Interval>>>& needs) {
  arith::Varying varying;
  for (int d = 0; d < 3; ++d) {
    if (spans_threads(nest, d)) varying[ir::thread_index(d)] = {0, reader.reach[d] - 1};
  }
  for (const Nest* owner = &reader; owner != nest.host->host; owner = owner->host) {
    for (std::size_t i = 0; i < owner->node.loops.size(); ++i) {
      const Loop& loop = owner->node.loops[i];
      if (loop.is_spread() || !varies(nest, *owner, i)) continue;
      varying[owner->offsets.at(loop.var)] = {0, owner->trip_counts[i] - 1};
    }
  }
  for (const Nest& other : kernel.nests) {
    for (const ir::Let& bound : other.loaded_bounds) varying[bound.var] = std::nullopt;
  }
  if (const auto& reduction = reader.node.definition.reduction) {
    for (const Var& result : reduction->results) varying[result] = std::nullopt;
  }

  // An axis whose loops all vary covers just its extent, which is tighter than their hull.
  arith::Facts facts = kernel.facts_in(reader);
  AxisMap offsets = captured_values(reader);
  ir::ExprSet whole_axes;
  const auto vary_whole = [&](const Var& axis) {
    const Var stand_in(axis.name());
    whole_axes.insert(axis);
    offsets[axis] = stand_in;
    varying[stand_in] = {0, reader.extents.at(axis) - 1};
    facts.bind(stand_in, 0, reader.extents.at(axis));
  };
  for (std::size_t i = 0; i < reader.node.loops.size(); ++i) {
    const Var& axis = reader.node.loops[i].var;
    offsets[axis] = reader.offsets.at(axis);
    if (varies(nest, reader, i)) vary_whole(axis);
  }
  for (const Relation& r : std::views::reverse(reader.node.relations)) {
    if (r.is_split() && whole_axes.contains(r.outer) && whole_axes.contains(r.inner)) {
      vary_whole(r.whole);
    } else if (!r.is_split() && whole_axes.contains(r.whole)) {
      for (const Var& part : {r.outer, r.inner}) vary_whole(part);
    }
  }
  const AxisMap elements = reader.elements(values_of(reader.node, offsets, reader.extents));
  for (const Expr& read : reads) {
    for (std::size_t d = 0; d < read->args.size(); ++d) {
      const Expr index = arith::simplify(ir::substitute(read->args[d], elements), facts);
      needs[d].push_back(arith::bounds(index, varying, facts));
    }
  }
}

// The start and length of a run that holds every interval; the whole axis if that is no longer,
// unless `keeps_tile`.
std::pair<Expr, Expr> cover(const std::vector<std::optional<Interval>>& needs, const Expr& size,
                            const arith::Facts& facts, const ir::ExprSet& scalars,
                            bool keeps_tile) {
  const auto is_known = [](const auto& need) { return need.has_value(); };
  if (needs.empty() || !std::ranges::all_of(needs, is_known)) return {0, size};
  Interval hull = *needs[0];
  for (const auto& need : needs | std::views::drop(1)) {
    hull = {arith::simplify(min(hull.low, need->low), facts),
            arith::simplify(max(hull.high, need->high), facts)};
  }
  Expr length = arith::simplify(max(hull.high - hull.low + 1, 0), facts);
  if (ir::contains(length, [&](const Expr& e) {
        return e->op == ir::Op::variable && !scalars.contains(e);
      })) {
    const auto bound = facts.upper_bound(length);
    if (!bound) return {0, size};
    length = *bound;
  }
  if (!(keeps_tile && ir::as_integer(length)) && arith::proves(length >= size, facts))
    return {0, size};
  return {hull.low, length};
}

// A layout in shared memory avoids bank conflicts only at the tile size that it was chosen for. So
// such a stage, and any that reads it, keeps its whole tile even where the tensor is smaller.
bool has_fixed_tile(const Graph& graph, const Node& node) {
  const auto is_laid_out = [](const Node& n) {
    return n.host && n.memory == shared && !n.storage.empty();
  };
  return is_laid_out(node) ||
         (node.host && std::ranges::any_of(graph.stages, [&](const Node& other) {
            return is_laid_out(other) && !reads_of(node.definition, other.key).empty();
          }));
}

}  // namespace

void infer_region(Nest& nest, const KernelNests& kernel, const Graph& graph,
                  const ir::ExprSet& scalars) {
  const tensor::Definition& definition = nest.node.definition;
  std::vector<std::vector<std::optional<Interval>>> needs(definition.axes.size());
  bool keeps_tile = has_fixed_tile(graph, nest.node);
  for (const Nest& reader : kernel.nests) {
    const std::vector<Expr> reads = reads_of(reader.node.definition, nest.node.key);
    if (reads.empty()) continue;
    // The range of an index that comes from data is not a tile size.
    keeps_tile = keeps_tile && std::ranges::none_of(reads, is_gather);
    add_reads(kernel, nest, reader, reads, needs);
    for (int d = 0; d < 3 && nest.is_local(); ++d) {
      nest.reach[d] = std::max(nest.reach[d], reader.reach[d]);
    }
  }
  const arith::Facts facts = kernel.facts_in(nest);
  for (std::size_t d = 0; d < needs.size(); ++d) {
    const Var& axis = definition.axes[d];
    if (definition.scans_along(axis) || is_carried_whole(nest, d)) needs[d].clear();
    const Expr size = arith::simplify(definition.shape[d], kernel.facts);
    std::tie(nest.origins[axis], nest.extents[axis]) =
        cover(needs[d], size, facts, scalars, keeps_tile);
  }
  // Storage that starts with a split is filled to a whole number of parts.
  if (const auto& steps = nest.node.storage; nest.host != nullptr && !nest.node.is_scan() &&
                                             !steps.empty() &&
                                             steps[0].kind == StorageStep::Kind::split) {
    Expr& extent = nest.extents.at(definition.axes[steps[0].dimensions[0]]);
    extent = arith::simplify(ceil_div(extent, steps[0].amount) * steps[0].amount, facts);
  }
}

}  // namespace warpfold::scheduling
