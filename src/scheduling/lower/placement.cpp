#include "scheduling/lower/placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "arith/simplify.h"
#include "scheduling/axes.h"
#include "scheduling/lower/pipeline.h"
#include "scheduling/reads.h"

namespace warpfold::scheduling {
namespace {

bool reads(const Node& reader, const Node& node) {
  return !reads_of(reader.definition, node.key).empty();
}

// The element that `read` reads, by the stage's own formula.
Expr value_at(const Node& node, const Expr& read) {
  return ir::substitute(node.definition.body[read->integer],
                        ir::zipped(node.definition.axes, read->args));
}

// Why `node` cannot be computed at that loop; empty if it can. Later stages are known to be legal.
std::string obstacle(const Graph& graph, const Node& node, const Node& host, std::size_t position) {
  if (&host <= &node) return host.name() + " does not depend on it";
  for (std::size_t i = 0; i <= position; ++i) {
    if (host.loops[i].is_vectorized()) return host.loops[i].var.name() + " is vectorized";
  }
  bool read_here = false;
  for (const Node& reader : graph.stages) {
    if (!reads(reader, node)) continue;
    // Other kernels read an output from memory.
    if (node.output && &root_of(graph, reader) > &root_of(graph, host)) continue;
    read_here = true;
    const Node* inner = &reader;
    while (inner != &host && inner->host && inner->host != host.key)
      inner = graph.find(inner->host);
    const bool inside =
        inner == &host ? !host.definition.reduction || position < first_accumulating_loop(host) ||
                             !reads_outside_accumulation(host, node.key)
                       : inner->host && host.position_of(inner->host_axis) >= position;
    if (!inside) return reader.name() + " reads it outside that loop";
  }
  return read_here ? "" : "nothing in that loop reads it";
}

// Whether a reduction's operands include each element of `output`, once and unconditionally.
bool reduces_all_of(const tensor::Definition& reader, const Node& output) {
  const auto& reduction = reader.reduction;
  const std::vector<Expr> reads = reads_of(reader, output.key);
  if (!reader.is_reduce() || reduction->axes.empty() || !ir::is_true(reduction->where) ||
      reads.empty()) {
    return false;
  }
  AxisMap extents = ir::zipped(reader.axes, reader.shape);
  for (const auto& axis : reduction->axes) {
    if (!ir::is_constant(axis.begin, 0)) return false;
    extents[axis.var] = axis.extent;
  }
  const std::vector<Expr>& indices = reads[0]->args;
  for (std::size_t d = 0; d < indices.size(); ++d) {
    const auto axis = extents.extract(indices[d]);
    if (!axis || !arith::proves(axis.mapped() == output.definition.shape[d], {})) return false;
  }
  bool always = false;
  for (const Expr& value : reduction->values) {
    rewrite_guarded(value, true, [&](const Expr& e, const Expr& guard) {
      always = always || (is_read_of(e, output.key) && ir::is_true(guard));
      return e;
    });
  }
  const auto is_alike = [&](const Expr& read) {
    return std::ranges::equal(read->args, indices, ir::ExprEqual());
  };
  return always && extents.empty() && std::ranges::all_of(reads, is_alike);
}

// The same, also if `node` holds the partial results of such a reduction. Such a stage was added by
// a rewrite, so its reader's original definition does not read it.
bool reduces_all_of(const Graph& graph, const Node& node, const Node& output) {
  if (reduces_all_of(node.definition, output) || reduces_all_of(*node.key, output)) return true;
  const auto whole =
      std::ranges::find_if(graph.stages, [&](const Node& n) { return reads(n, node); });
  return node.definition.reduction && whole != graph.stages.end() &&
         reads_of(*whole->key, node.key).empty() && !reads(*whole, output) &&
         reduces_all_of(graph, *whole, output);
}

void check_host(const Graph& graph, const Node& node) {
  const Node& host = *graph.find(node.host);
  const std::string reason = obstacle(graph, node, host, *host.position_of(node.host_axis));
  if (reason.empty()) return;
  std::vector<std::string> places;
  for (const Node& other : graph.stages) {
    for (std::size_t i = 0; i < other.loops.size(); ++i) {
      if (obstacle(graph, node, other, i).empty()) {
        places.push_back(other.name() + "." + other.loops[i].var.name());
      }
    }
  }
  refuse("compute " + node.name() + " at", host, node.host_axis, reason,
         places.empty() ? "Leave it as a kernel of its own, or first move its readers into one loop"
                        : fmt::format("Compute it at one of: {}", fmt::join(places, ", ")));
}

void check_partner(const Graph& graph, const Node& node) {
  const Node* previous = nullptr;
  for (const Node* other = graph.stages.data(); other != &node; ++other) {
    if (other->host == node.host && ir::equal(other->host_axis, node.host_axis)) previous = other;
  }
  if (node.host && previous != nullptr && previous->key == node.partner) return;
  refuse("share the loops of " + node.partner->name + " with", node,
         node.loops.empty() ? Var() : node.loops[0].var,
         "that is not the stage computed just before it at the same loop",
         "Compute both at one loop, with no stage between them");
}

void check_loops(const Node& node, const ir::TargetInfo* target) {
  const bool binds =
      std::ranges::any_of(node.loops, [](const Loop& l) { return l.index.has_value(); });
  const Loop* vector = nullptr;
  for (const Loop& loop : node.loops) {
    if (loop.index && target != nullptr && !target->gpu) {
      refuse("bind", node, loop.var, target->name + " has no GPU threads or blocks",
             "Use parallel and vectorize, or compile for a GPU");
    }
    if (loop.parallel && (target != nullptr ? target->gpu : binds)) {
      refuse("parallelise", node, loop.var, "a GPU kernel has no CPU threads",
             "Bind the loop to block_x");
    }
    if (loop.index == all_threads && node.definition.is_scatter()) {
      refuse("bind", node, loop.var, "a scatter has no other stages to give the block its threads",
             "Split the loop, and bind the inner one to thread_x");
    }
    if (loop.on_blocks() && node.host) {
      refuse("spread", node, loop.var,
             "the stage is computed inside " + node.host->name + ", in one block or CPU thread",
             "Spread a loop of the outermost stage, and call compute_at before tile_like");
    }
    if (vector != nullptr && !loop.is_spread()) {
      refuse("vectorize", node, vector->var, "the loop " + loop.var.name() + " is inside it",
             "Reorder the loops so that the vectorized one is innermost");
    }
    if (loop.is_vectorized()) vector = &loop;
    if (loop.on_threads() && (!loop.combines || node.is_scan()) && node.host &&
        node.memory == local && !node.storage.empty()) {
      refuse("bind", node, loop.var,
             "local storage that is spread over threads follows the loops, but has a layout",
             "Drop the storage layout, or store the stage in shared memory");
    }
  }
  check_order(node);
}

}  // namespace

const Node& root_of(const Graph& graph, const Node& node) {
  const Node* outer = &node;
  while (outer->host) outer = graph.find(outer->host);
  return *outer;
}

void inline_into(Node& reader, const Node& node) {
  replace_reads(reader.definition, node.key,
                [&](const Expr& read) { return value_at(node, read); });
}

void inline_stages(Graph& graph) {
  std::unordered_map<const void*, const Node*> inlined;
  for (Node& node : graph.stages) {
    if (node.host && graph.find(node.host)->inlined) {
      refuse("compute " + node.name() + " at", *graph.find(node.host), node.host_axis,
             "the stage is inlined, so it has no loops", "Compute it at a loop of a later stage");
    }
    replace_reads(node.definition, nullptr, [&](const Expr& read) {
      const auto source = inlined.find(read->source.get());
      return source == inlined.end() ? read : value_at(*source->second, read);
    });
    if (node.inlined) inlined[node.key.get()] = &node;
  }
  std::unordered_set<const void*> needed;
  for (const Node& node : std::views::reverse(graph.stages)) {
    if (node.output) needed.insert(node.key.get());
    if (!needed.contains(node.key.get())) continue;
    for (const Expr& read : reads_of(node.definition)) needed.insert(read->source.get());
  }
  std::erase_if(graph.stages, [&](const Node& node) { return !needed.contains(node.key.get()); });
  for (Node& node : graph.stages) {
    if (!needed.contains(node.host.get())) node.host = nullptr;
  }
}

std::size_t first_accumulating_loop(const Node& node) {
  return std::ranges::find_if(node.loops,
                              [](const Loop& l) { return l.combines || l.is_vectorized(); }) -
         node.loops.begin();
}

bool reads_outside_accumulation(const Node& reader, const Key& tensor) {
  tensor::Definition rest = reader.definition;
  if (rest.reduction) {
    rest.reduction->values.clear();
    rest.reduction->where = true;
  }
  return !reads_of(rest, tensor).empty();
}

Expr covering_read(const Node& output, const Node& root) {
  const tensor::Definition& reader = root.definition;
  const auto covers = [&](const Expr& read) {
    std::size_t matched = 0;
    for (std::size_t i = 0; i < reader.axes.size(); ++i) {
      const auto is_axis = [&](const Expr& index) { return ir::equal(index, reader.axes[i]); };
      const auto index = std::ranges::find_if(read->args, is_axis);
      const bool used = index != read->args.end();
      const Expr needed =
          used ? output.definition.shape[index - read->args.begin()] == reader.shape[i]
               : reader.shape[i] > 0;
      if (!arith::proves(needed, {})) return false;
      matched += used ? 1 : 0;
    }
    return matched == read->args.size();
  };
  for (const Expr& read : reads_of({.body = reader.body}, output.key)) {
    if (covers(read)) return read;
  }
  return {};
}

Expr sibling_read(const Node& output, const Node& root) {
  const std::vector<Var>& axes = root.definition.axes;
  const auto rank = std::ssize(output.definition.axes);
  if (rank > std::ssize(axes) || covering_read(output, root).defined()) return {};
  Node reader = root;
  reader.definition.body = {Tensor(output.key, 0)({axes.begin(), axes.begin() + rank})};
  return covering_read(output, reader);
}

void tie_outputs(Graph& graph) {
  for (const Node& node : graph.stages) {
    if (!node.host || !node.output || graph.find(node.host)->host) continue;
    Node& root = graph.at({node.host, 0});
    if (const Expr read = sibling_read(node, root); read.defined() && &root > &node) {
      root.definition.body.push_back(read);
    }
  }
}

void check_placement(const Graph& graph, const ir::TargetInfo* target) {
  for (const Node& node : std::views::reverse(graph.stages)) {
    check_loops(node, target);
    if (node.host) check_host(graph, node);
    if (node.host && node.output && !covering_read(node, root_of(graph, node)).defined() &&
        !(reads(root_of(graph, node), node) && reduces_all_of(graph, root_of(graph, node), node))) {
      refuse("compute " + node.name() + " at", *graph.find(node.host), node.host_axis,
             "it is an output, and " + root_of(graph, node).name() +
                 " does not read all of it by its own axes",
             "Leave it as a kernel of its own");
    }
    if (node.partner) check_partner(graph, node);
    if (node.pipeline_depth > 0) check_pipeline(graph, node);
    if (node.is_swizzled() && !(node.host && node.memory == shared)) {
      refuse("swizzle", node, {}, "it is not in shared memory",
             "Compute it at a loop, and store it in shared memory");
    }
  }
}

}  // namespace warpfold::scheduling
