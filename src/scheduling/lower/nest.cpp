#include "scheduling/lower/nest.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "scheduling/lower/placement.h"
#include "scheduling/rewrites/fold.h"
#include "scheduling/rewrites/lanes.h"

namespace warpfold::scheduling {
namespace {

// Bounds on code size, and so on compile time.
constexpr std::int64_t most_unrolled = 1024;
constexpr std::int64_t most_lanes = 256;
constexpr std::int64_t longest_tile_side = 512;
constexpr std::int64_t most_unrolled_turns = 64;
// For printing a schedule with no target at hand.
constexpr std::int64_t most_threads_anywhere = 1 << 20;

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
    infer_region(nest, kernel_, graph_, scalars_);
    add_loops(nest, node.definition.axes);
    if (node.definition.reduction && !node.is_scan()) {
      bound_reduction(nest);
      add_loops(nest, combined_axes(node));
    }
    if (node.matrix_depth() != nullptr) add_tile(nest);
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
    return target_ != nullptr ? target_->max_threads * target_->max_cluster : most_threads_anywhere;
  }

  void bound_reduction(Nest& nest) {
    AxisMap elements = nest.elements(nest.offsets);
    // An axis of size 1 may be fused into any loop, and still changes no bound.
    const tensor::Definition& stage = nest.node.definition;
    for (std::size_t d = 0; d < stage.axes.size(); ++d) {
      if (ir::is_constant(stage.shape[d], 1)) elements[stage.axes[d]] = 0;
    }
    const auto settle = [&](const Var& axis, const Expr& bound, const std::string& suffix) -> Expr {
      const Expr value = ir::substitute(bound, elements);
      for (std::size_t i = first_accumulating_loop(nest.node); i < nest.node.loops.size(); ++i) {
        const Loop& loop = nest.node.loops[i];
        if (loop.combines || loop.is_spread() || !ir::uses(value, nest.offsets.at(loop.var)))
          continue;
        refuse("lower", nest.node, axis, "its bounds depend on the loop " + loop.var.name(),
               "Move " + loop.var.name() + " outside the reduction loops, and do not vectorize it");
      }
      if (!ir::contains(value, ir::Op::read)) {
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

  void add_tile(Nest& nest) {
    const Node& node = nest.node;
    const ir::LaneLayout lanes = lane_layout(target_);
    // Every unit's depth divides 16 elements, or 32 of one byte.
    int unit = 16;
    for (const Expr& factor : node.definition.reduction->values[0]->args) {
      if (ir::unwidened(factor)->type.bytes() == 1) unit = 32;
    }
    const std::size_t depth = node.matrix_depth() - node.loops.data();
    const auto blocks = [&](int loop) {
      return nest.trip_counts[node.loops.size() - loop]->integer;
    };
    const std::array sizes{blocks(4) * lanes.block_rows(), blocks(3) * lanes.block_columns(),
                           (nest.trip_counts[depth]->integer + unit - 1) / unit * unit};
    const std::array axes{node.tile_rows, node.tile_columns, node.loops[depth].var};
    for (int d = 0; d < 3; ++d) {
      if (sizes[d] > longest_tile_side) {
        refuse("tensorize", node, axes[d],
               fmt::format("its extent is {}, and the limit is {}", sizes[d], longest_tile_side),
               "Split it, and use the inner loop");
      }
      nest.tile[d] = Var(axes[d].name());
      nest.tile_sizes[d] = static_cast<int>(sizes[d]);
      kernel_.facts.bind(nest.tile[d], 0, sizes[d]);
    }
  }

  // Records that the outer part of a fused block index is in range. Interval analysis cannot show
  // that when the divisor is a run-time size.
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
    if (const auto bound = kernel_.facts_in(nest).upper_bound(trips)) return *bound;
    const char* const marked = loop.is_vectorized() ? "vectorize" : "unroll";
    refuse(loop.on_threads() ? "bind" : (loop.in_matrix_unit ? "tensorize" : marked), nest.node,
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

KernelNests infer(const Graph& graph, const Key& root, const arith::Facts& facts,
                  const ir::ExprSet& scalars, const ir::TargetInfo* target) {
  Inference inference(graph, facts, scalars, target);
  for (const Node& node : std::views::reverse(graph.stages)) {
    if (node.key == root || node.host) inference.add(node);
  }
  return std::move(inference).finish();
}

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
    if (!ir::is_among(axis, node.clamped)) continue;
    const Expr end = min(origins.at(axis) + extents.at(axis), node.definition.shape[d]);
    result[axis] = min(result[axis], end - 1);
  }
  return result;
}

arith::Facts KernelNests::facts_in(const Nest& nest) const {
  arith::Facts inside = facts;
  for (int d = 0; d < 3; ++d) inside.assume(ir::thread_index(d) < nest.reach[d]);
  return inside;
}

const Nest* KernelNests::find_inside(const Key& key) const {
  const auto found = std::ranges::find_if(
      nests, [&](const Nest& nest) { return nest.host != nullptr && nest.node.key == key; });
  return found == nests.end() ? nullptr : &*found;
}

KernelNests infer_nests(const Graph& graph, const Node& root, const arith::Facts& facts,
                        const ir::ExprSet& scalars, const ir::TargetInfo* target) {
  std::vector<std::pair<Key, Var>> shared_out;
  for (const Node& node : graph.stages) {
    const auto loop = std::ranges::find(node.loops, all_threads, &Loop::index);
    if (loop != node.loops.end() && &root_of(graph, node) == &root) {
      shared_out.emplace_back(node.key, loop->var);
    }
  }
  if (shared_out.empty()) return infer(graph, root.key, facts, scalars, target);

  // The block's size is what the other loops make it, so a first round leaves these serial.
  Graph own = graph;
  const auto position_in = [](const Node& node, const Var& loop) {
    return *node.position_of(loop);
  };
  for (const auto& [key, loop] : shared_out) {
    Node& node = own.at({key, 0});
    node.loops[position_in(node, loop)].index.reset();
  }
  const KernelNests first = infer(own, root.key, facts, scalars, target);
  const std::int64_t threads = std::int64_t{first.threads[0]} * first.threads[1] * first.threads[2];
  for (const auto& [key, loop] : shared_out) {
    Node& node = own.at({key, 0});
    if (threads == 1) {
      refuse("bind", node, loop, "no other loop gives the block any threads",
             "Split the loop, and bind the inner one to thread_x");
    }
    const Nest& nest =
        *std::ranges::find(first.nests, key, [](const Nest& n) { return n.node.key; });
    const auto trips = first.facts.upper_bound(nest.extents.at(loop));
    spread_over_block(own, node, position_in(node, loop), first.threads,
                      trips && *trips <= most_unrolled_turns * threads);
    check_order(node);
  }
  return infer(own, root.key, facts, scalars, target);
}

}  // namespace warpfold::scheduling
