#include "scheduling/lower/nest.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "arith/bounds.h"
#include "arith/simplify.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/fold.h"

namespace warpfold::scheduling {
namespace {

using arith::Interval;

// Bounds on code size, and so on compile time.
constexpr std::int64_t most_unrolled = 1024;
constexpr std::int64_t most_lanes = 256;
// For printing a schedule with no target at hand.
constexpr std::int64_t most_threads_anywhere = 1 << 20;

const Loop* loop_on(const Node& node, int thread) {
  const auto found = std::ranges::find(node.loops, static_cast<GpuIndex>(thread), &Loop::index);
  return found == node.loops.end() ? nullptr : &*found;
}

class Inference {
 public:
  Inference(const Graph& graph, const arith::Facts& facts, const ir::ExprSet& scalars,
            const ir::TargetInfo* target)
      : graph_(graph), scalars_(scalars), target_(target) {
    kernel_.facts = facts;
    for (int d = 0; d < 3; ++d) kernel_.facts.bind(ir::thread_index(d), 0, thread_limit());
  }

  void add(const Node& node) {
    Nest nest{.node = node};
    if (node.host) {
      const auto host = std::ranges::find(kernel_.nests, node.host,
                                          [](const Nest& other) { return other.node.key; });
      if (host == kernel_.nests.end()) return;
      nest.host = &*host;
      nest.position = *host->node.position_of(node.host_axis);
    }
    nest.offsets = captured_values(nest);
    nest.node.move_vector_last();
    nest.trip_counts.resize(node.loops.size());
    infer_region(nest);
    add_loops(nest, node.definition.axes);
    if (node.definition.reduction && !node.is_scan()) {
      bound_reduction(nest);
      add_loops(nest, combined_axes(node));
    }
    bound_fused_parts(nest);
    check_code_size(nest);
    kernel_.nests.push_back(std::move(nest));
  }

  KernelNests finish() && {
    for (int d = 0; d < 3; ++d) kernel_.facts.bind(ir::thread_index(d), 0, kernel_.threads[d]);
    return std::move(kernel_);
  }

 private:
  std::int64_t thread_limit() const {
    return target_ != nullptr ? target_->max_threads : most_threads_anywhere;
  }

  arith::Facts facts_in(const Nest& nest) const {
    arith::Facts facts = kernel_.facts;
    for (int d = 0; d < 3; ++d) facts.assume(ir::thread_index(d) < nest.reach[d]);
    return facts;
  }

  // Whether a loop of `owner` takes more than one value while `nest` is alive.
  static bool varies(const Nest& nest, const Nest& owner, std::size_t position) {
    const Loop& loop = owner.node.loops[position];
    if (loop.on_threads()) return spans_threads(nest, *loop.index);
    return !loop.on_blocks() && (&owner != nest.host || position > nest.position);
  }

  static bool spans_threads(const Nest& nest, int thread) {
    return nest.is_shared() || loop_on(nest.node, thread) != nullptr;
  }

  // Adds, for each dimension of `nest`, the interval that each of `reads` covers.
  void add_reads(const Nest& nest, const Nest& reader, const std::vector<Expr>& reads,
                 std::vector<std::vector<std::optional<Interval>>>& needs) const {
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
    for (const Nest& other : kernel_.nests) {
      for (const ir::Let& bound : other.loaded_bounds) varying[bound.var] = std::nullopt;
    }
    if (const auto& reduction = reader.node.definition.reduction) {
      for (const Var& result : reduction->results) varying[result] = std::nullopt;
    }

    // An axis whose loops all vary covers just its extent, which is tighter than their hull.
    arith::Facts facts = facts_in(reader);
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
                              const arith::Facts& facts, bool keeps_tile) const {
    const auto is_known = [](const auto& need) { return need.has_value(); };
    if (needs.empty() || !std::ranges::all_of(needs, is_known)) return {0, size};
    Interval hull = *needs[0];
    for (const auto& need : needs | std::views::drop(1)) {
      hull = {arith::simplify(min(hull.low, need->low), facts),
              arith::simplify(max(hull.high, need->high), facts)};
    }
    Expr length = arith::simplify(max(hull.high - hull.low + 1, 0), facts);
    if (ir::contains(length, [&](const Expr& e) {
          return e->op == ir::Op::variable && !scalars_.contains(e);
        })) {
      const auto bound = facts.upper_bound(length);
      if (!bound) return {0, size};
      length = *bound;
    }
    if (!(keeps_tile && ir::as_integer(length)) && arith::proves(length >= size, facts))
      return {0, size};
    return {hull.low, length};
  }

  // A layout in shared memory suits the banks for a tile of one size, which its readers share.
  bool has_fixed_tile(const Node& node) const {
    const auto is_laid_out = [](const Node& n) {
      return n.host && n.memory == shared && !n.storage.empty();
    };
    return is_laid_out(node) ||
           (node.host && std::ranges::any_of(graph_.stages, [&](const Node& other) {
              return is_laid_out(other) && !reads_of(node.definition, other.key).empty();
            }));
  }

  void infer_region(Nest& nest) const {
    const tensor::Definition& definition = nest.node.definition;
    std::vector<std::vector<std::optional<Interval>>> needs(definition.axes.size());
    bool keeps_tile = has_fixed_tile(nest.node);
    for (const Nest& reader : kernel_.nests) {
      const std::vector<Expr> reads = reads_of(reader.node.definition, nest.node.key);
      if (reads.empty()) continue;
      // The range of an index that comes from data is no tile.
      keeps_tile = keeps_tile && std::ranges::all_of(reads, [](const Expr& read) {
                     return reads_of({.body = read->args}).empty();
                   });
      add_reads(nest, reader, reads, needs);
      for (int d = 0; d < 3 && nest.is_local(); ++d) {
        nest.reach[d] = std::max(nest.reach[d], reader.reach[d]);
      }
    }
    const arith::Facts facts = facts_in(nest);
    for (std::size_t d = 0; d < needs.size(); ++d) {
      const Var& axis = definition.axes[d];
      if (definition.scans_along(axis)) needs[d].clear();
      if (is_carried(nest)) needs[d].clear();
      const Expr size = arith::simplify(definition.shape[d], kernel_.facts);
      std::tie(nest.origins[axis], nest.extents[axis]) = cover(needs[d], size, facts, keeps_tile);
    }
    // Storage that starts with a split is filled to a whole number of parts.
    if (const auto& steps = nest.node.storage; nest.host != nullptr && !nest.node.is_scan() &&
                                               !steps.empty() &&
                                               steps[0].kind == StorageStep::Kind::split) {
      Expr& extent = nest.extents.at(definition.axes[steps[0].dimensions[0]]);
      extent = arith::simplify(ceil_div(extent, steps[0].amount) * steps[0].amount, facts);
    }
  }

  void bound_reduction(Nest& nest) {
    const AxisMap elements = nest.elements(nest.offsets);
    const auto settle = [&](const Var& axis, const Expr& bound, const std::string& suffix) -> Expr {
      const Expr value = ir::substitute(bound, elements);
      for (std::size_t i = first_accumulating_loop(nest.node); i < nest.node.loops.size(); ++i) {
        const Loop& loop = nest.node.loops[i];
        if (loop.combines || loop.is_spread() || !ir::uses(value, nest.offsets.at(loop.var)))
          continue;
        refuse("lower", nest.node, axis, "its bounds depend on the loop " + loop.var.name(),
               "Move " + loop.var.name() + " outside the reduction loops, and do not vectorize it");
      }
      if (!ir::contains(value, [](const Expr& e) { return e->op == ir::Op::read; })) {
        return arith::simplify(value, kernel_.facts);
      }
      Var name(axis.name() + suffix);
      const arith::Range range = kernel_.facts.range(value);
      if (range.low > -arith::Range::unbounded) kernel_.facts.assume(name >= range.low);
      if (range.high < arith::Range::unbounded) kernel_.facts.assume(name <= range.high);
      nest.loaded_bounds.push_back({name, value});
      return name;
    };
    for (const auto& axis : nest.node.definition.reduction->axes) {
      nest.origins[axis.var] = settle(axis.var, axis.begin, "_begin");
      nest.extents[axis.var] = settle(axis.var, max(axis.extent, 0), "_count");
    }
  }

  void add_loops(Nest& nest, const std::vector<Var>& roots) {
    const Node& node = nest.node;
    nest.extents = extents_of(node, std::move(nest.extents));
    for (const Var& axis : loops_from(node, roots)) {
      const std::size_t position = *node.position_of(axis);
      const Loop& loop = node.loops[position];
      Expr& trips = nest.trip_counts[position];
      trips = arith::simplify(nest.extents.at(axis), kernel_.facts);
      if (!loop.is_plain() && !loop.on_blocks()) trips = constant_trips(nest, loop, trips);
      // Even over an empty axis, one thread and one lane must hold a reduction's identity.
      if (loop.on_threads() || loop.is_vectorized())
        trips = std::max<std::int64_t>(trips->integer, 1);
      if (loop.on_threads()) {
        add_threads(nest, loop, trips->integer);
        nest.offsets[axis] = ir::thread_index(*loop.index);
        continue;
      }
      Var value(axis.name());
      if (loop.on_blocks()) {
        const auto inner = std::count_if(node.loops.begin() + position + 1, node.loops.end(),
                                         std::mem_fn(&Loop::parallel));
        const int d = loop.index ? *loop.index - block_x : static_cast<int>(inner);
        value = ir::block_index(d);
        kernel_.grid[d] = trips;
      }
      kernel_.facts.bind(value, 0, trips);
      nest.offsets[axis] = value;
    }
    nest.offsets = values_of(node, std::move(nest.offsets), nest.extents);
  }

  // The outer parts of a fused block index stay in range, which ranges alone do not show when a
  // run-time size divides it.
  void bound_fused_parts(const Nest& nest) {
    ir::ExprSet in_range;
    for (const Loop& loop : nest.node.loops) {
      if (loop.on_blocks()) in_range.insert(loop.var);
    }
    for (const Relation& r : std::views::reverse(nest.node.relations)) {
      if (r.is_split() || !in_range.contains(r.whole)) continue;
      in_range.insert(r.outer);
      const Expr outer = arith::simplify(nest.offsets.at(r.outer), kernel_.facts);
      kernel_.facts.assume(outer < nest.extents.at(r.outer));
    }
  }

  std::int64_t constant_trips(const Nest& nest, const Loop& loop, const Expr& trips) const {
    if (const auto bound = facts_in(nest).upper_bound(trips)) return *bound;
    refuse(loop.on_threads() ? "bind" : (loop.is_vectorized() ? "vectorize" : "unroll"), nest.node,
           loop.var, "its extent, " + trips.to_string() + ", has no constant bound",
           "Split it and use the inner loop, or bound the size with Schedule::assume");
  }

  void add_threads(Nest& nest, const Loop& loop, std::int64_t count) {
    const int d = *loop.index;
    // Every thread that reads a local allreduce's result also finishes it.
    const bool allreduce = loop.combines && !nest.node.is_scan() && nest.is_local();
    nest.reach[d] = allreduce ? std::max(nest.reach[d], count) : count;
    auto& threads = kernel_.threads;
    const std::int64_t wide = std::max<std::int64_t>(threads[d], count);
    const std::int64_t total = wide * threads[(d + 1) % 3] * threads[(d + 2) % 3];
    if (total > thread_limit()) {
      refuse(
          "bind", nest.node, loop.var,
          fmt::format("a block would have {} threads, and the limit is {}", total, thread_limit()),
          "Split the loop, and bind the inner one");
    }
    threads[d] = static_cast<int>(wide);
  }

  static void check_code_size(const Nest& nest) {
    std::int64_t copies = 1;
    std::size_t depth = nest.node.loops.size();
    for (const Nest* owner = &nest; owner != nullptr; owner = owner->host) {
      for (std::size_t i = 0; i < depth; ++i) {
        const Loop& loop = owner->node.loops[i];
        if (loop.kind == ir::LoopKind::serial) continue;
        const std::int64_t trips = owner->trip_counts[i]->integer;
        if (loop.is_vectorized() && trips > most_lanes) {
          refuse("vectorize", owner->node, loop.var,
                 fmt::format("it has {} lanes, and the limit is {}", trips, most_lanes),
                 "Split it, and vectorize the inner loop");
        }
        if (!loop.is_vectorized()) copies *= trips;
        if (copies > most_unrolled) {
          refuse(
              "unroll", owner->node, loop.var,
              fmt::format("that makes more than {} copies of {}", most_unrolled, nest.node.name()),
              "Split it, and unroll only the inner loop");
        }
      }
      depth = owner->position + 1;
    }
  }

  const Graph& graph_;
  const ir::ExprSet& scalars_;
  const ir::TargetInfo* target_;
  KernelNests kernel_;
};

}  // namespace

bool Nest::is_backwards(const Expr& axis) const {
  return node.definition.is_reverse_scan() && node.definition.scans_along(axis);
}

AxisMap Nest::elements(const AxisMap& steps) const {
  AxisMap result = steps;
  for (const auto& [axis, origin] : origins) {
    const Expr& offset = steps.at(axis);
    result[axis] = is_backwards(axis) ? extents.at(axis) - 1 - offset : origin + offset;
  }
  for (std::size_t d = 0; d < node.definition.axes.size(); ++d) {
    const Var& axis = node.definition.axes[d];
    if (std::ranges::none_of(node.clamped, [&](const Var& v) { return ir::equal(v, axis); }))
      continue;
    const Expr end = min(origins.at(axis) + extents.at(axis), node.definition.shape[d]);
    result[axis] = min(result[axis], end - 1);
  }
  return result;
}

const Nest* KernelNests::find_inside(const Key& key) const {
  const auto found = std::ranges::find_if(
      nests, [&](const Nest& nest) { return nest.host != nullptr && nest.node.key == key; });
  return found == nests.end() ? nullptr : &*found;
}

KernelNests infer_nests(const Graph& graph, const Node& root, const arith::Facts& facts,
                        const ir::ExprSet& scalars, const ir::TargetInfo* target) {
  Inference inference(graph, facts, scalars, target);
  for (const Node& node : std::views::reverse(graph.stages)) {
    if (&node == &root || node.host) inference.add(node);
  }
  return std::move(inference).finish();
}

}  // namespace warpfold::scheduling
