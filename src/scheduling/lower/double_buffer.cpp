#include "scheduling/lower/double_buffer.h"

#include <algorithm>

#include "arith/simplify.h"
#include "scheduling/reads.h"

namespace warpfold::scheduling {
namespace {

using ir::Block;

// Moves a stage's loads into copies to registers. Their uses stay behind, as they would stall.
class LoadExtractor {
 public:
  LoadExtractor(const Nest& nest, KernelMemory& memory, const arith::Facts& facts)
      : nest_(nest), memory_(memory), facts_(facts) {}

  // Returns the statements that fill the registers which `block` now reads.
  Block run(Block& block, const Place& place) {
    Block loads;
    for (ir::Stmt& stmt : block) {
      if (auto* loop = stmt.as<ir::For>()) {
        Place inner = place;
        inner.push_back(dimension(loop->var, loop->end, facts_));
        loads.emplace_back(
            ir::For{loop->var, loop->begin, loop->end, loop->kind, run(loop->body, inner)});
      } else if (auto* branch = stmt.as<ir::If>()) {
        loads.emplace_back(ir::If{branch->condition, run(branch->then_body, place)});
      } else {
        ir::ExprMap<Expr> done;
        ir::update_exprs(stmt, [&](const Expr& e) { return extract(e, place, done, loads); });
      }
    }
    return loads;
  }

 private:
  Expr extract(const Expr& e, const Place& place, ir::ExprMap<Expr>& done, Block& loads) {
    if (const auto found = done.find(e); found != done.end()) return found->second;
    if (e->op == ir::Op::load) {
      const ir::Buffer cells =
          memory_.allocate(nest_, "_ahead", {e->type}, ir::Scope::local, place)[0];
      loads.emplace_back(
          ir::Store{.buffer = cells, .index = flat_index(place), .value = e, .ahead = true});
      return done[e] = ir::load(cells, flat_index(place));
    }
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back(extract(arg, place, done, loads));
    return done[e] = ir::with_args(e, std::move(args));
  }

  const Nest& nest_;
  KernelMemory& memory_;
  const arith::Facts& facts_;
};

}  // namespace

void check_double_buffer(const Graph& graph, const Node& node) {
  const std::string action = "double-buffer";
  const Node* host = node.host ? graph.find(node.host) : nullptr;
  const std::string remedy = "Compute it at a serial or unrolled loop of its reader";
  if (host == nullptr) refuse(action, node, {}, "it is not computed at a loop", remedy);
  if (host->loops[*host->position_of(node.host_axis)].is_spread()) {
    refuse(action, node, {},
           "it is computed at " + node.host_axis->name + ", whose iterations do not run in turn",
           remedy);
  }
  const auto is_inside = [&](const Expr& read) {
    const Node* source = graph.find(tensor::tensor_of(read).definition());
    return source != nullptr && source->host;
  };
  const auto is_partner = [&](const Node& other) { return other.partner == node.key; };
  if (node.definition.reduction || node.partner || std::ranges::any_of(graph.stages, is_partner) ||
      std::ranges::any_of(reads_of(node.definition), is_inside)) {
    refuse(action, node, {}, "it is not an elementwise stage of its own that reads global memory",
           "Double-buffer a cache_read of an input");
  }
}

Block load_ahead(const Nest& nest, Block stage, const Expr& trips, KernelMemory& memory,
                 const arith::Facts& facts, Block& before) {
  const Expr& iteration = nest.host->offsets.at(nest.node.host_axis);
  const Block loads = LoadExtractor(nest, memory, facts).run(stage, {});
  before.emplace_back(ir::If{0 < trips, ir::instantiate(loads, {{iteration, 0}})});
  // Not `<`, which would let partition_loops peel the last iteration. LLVM then sinks that
  // iteration's arithmetic into the guarded stores after the loop, and spills registers.
  stage.emplace_back(
      ir::If{iteration + 1 != trips, ir::instantiate(loads, {{iteration, iteration + 1}})});
  for (const ir::Buffer& buffer : memory.buffers_of(nest)) {
    // The buffer of an empty stage has one element, which nothing touches.
    if (buffer->scope != ir::Scope::shared || ir::is_constant(buffer->size, 1)) continue;
    stage.insert(stage.begin(), ir::PipelineStage{buffer, iteration, double_buffer_stages});
  }
  return stage;
}

}  // namespace warpfold::scheduling
