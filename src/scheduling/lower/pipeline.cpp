#include "scheduling/lower/pipeline.h"

#include <algorithm>

#include "arith/statements.h"
#include "scheduling/reads.h"

namespace warpfold::scheduling {
namespace {

using ir::Block;

std::int64_t threads_of(const KernelNests& kernel) {
  return std::int64_t{kernel.threads[0]} * kernel.threads[1] * kernel.threads[2];
}

// Whether a block runs the loop at most once. The rounds of a signal are counted from the start.
bool runs_once(const Nest* nest, std::size_t position) {
  for (; nest != nullptr; position = nest->position + 1, nest = nest->host) {
    for (std::size_t i = 0; i < position; ++i) {
      if (!nest->node.loops[i].is_spread() && !ir::is_constant(nest->trip_counts[i], 1))
        return false;
    }
  }
  return true;
}

}  // namespace

void check_pipeline(const Graph& graph, const Node& node) {
  const std::string action = node.pipeline_depth == 2 ? "double-buffer" : "pipeline";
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
           "Use a cache_read of an input");
  }
}

void limit_pipelines(Graph& graph, const ir::TargetInfo* target) {
  if (target != nullptr && target->copies_async) return;
  for (Node& node : graph.stages) node.pipeline_depth = std::min(node.pipeline_depth, 2);
}

bool overlaps_products(const KernelNests& kernel, const Nest& nest, std::size_t position,
                       const ir::TargetInfo* target) {
  const std::vector<Loop>& loops = nest.node.loops;
  const Loop* const depth = nest.node.matrix_depth();
  if (depth == nullptr || target == nullptr || target->group_warps == 1 ||
      kernel.threads[2] % target->group_warps != 0 || !loops[position].combines ||
      !loops[position].is_plain() ||
      !std::all_of(&loops[position] + 1, depth, std::mem_fn(&Loop::is_spread))) {
    return false;
  }
  // With two buffers, the next copy could not start until this product's wait.
  int deepest = 0;
  for (const Nest& guest : kernel.nests) {
    if (guest.host != &nest || guest.position < position) continue;
    if (!guest.is_shared() || guest.node.pipeline_depth < 2) return false;
    deepest = std::max(deepest, guest.node.pipeline_depth);
  }
  return deepest > 2;
}

Pipeline::Pipeline(const KernelNests& kernel, const Nest& host, std::size_t position, Expr trips,
                   KernelMemory& memory, const ir::TargetInfo* target)
    : kernel_(kernel),
      host_(host),
      position_(position),
      counter_(host.offsets.at(host.node.loops[position].var)),
      trips_(std::move(trips)),
      memory_(memory),
      target_(target),
      overlaps_(overlaps_products(kernel, host, position, target)) {}

void Pipeline::add(const Nest& stage, Block code) {
  const int depth = stage.node.pipeline_depth;
  // In a cluster, a store to shared memory has to reach every block, which a copy does not.
  if (target_ != nullptr && target_->copies_async && stage.is_shared() && depth > 1 &&
      threads_of(kernel_) <= target_->max_threads) {
    const bool as_tile = target_->copies_tiles && runs_once(&host_, position_) &&
                         threads_of(kernel_) >= target_->warp_size;
    auto tile = as_tile ? as_tile_copy(stage, memory_, kernel_.facts) : std::nullopt;
    const auto stores = tile ? std::nullopt : as_async_stores(code, kernel_.facts);
    if (tile) {
      const bool joins = !tiles_.empty() && ir::is_constant(tiles_.back().signals->size, depth);
      tile->signals = joins ? tiles_.back().signals
                            : memory_.add(ir::make_buffer(
                                  {stage.node.name() + "_signals", u64, ir::Scope::shared, depth}));
      tile->slot = counter_ % depth;
      tiles_.push_back(*tile);
    }
    if (stores) ir::append(async_stores_, *stores);
    if (tile || stores) {
      distance_ = std::min(distance_.value_or(depth), depth - 1);
      return;
    }
  }
  ir::append(to_registers_, load_into_registers(stage, code, memory_, kernel_.facts));
  for (const ir::Buffer& buffer : memory_.buffers_of(stage)) {
    // The buffer of an empty stage has one element, which nothing touches.
    if (buffer->scope != ir::Scope::shared || depth == 1 || ir::is_constant(buffer->size, 1))
      continue;
    from_registers_.emplace_back(ir::PipelineStage{buffer, counter_, depth});
  }
  ir::append(from_registers_, std::move(code));
}

Block Pipeline::start(const Expr& iteration) const {
  Block copies(tiles_.begin(), tiles_.end());
  ir::append(copies, async_stores_);
  Block out{
      ir::If{iteration < trips_, ir::instantiate(std::move(copies), {{counter_, iteration}})}};
  // Past the last iteration a group is empty, so that each Wait has as many to count.
  if (!async_stores_.empty()) out.emplace_back(ir::Commit{});
  return out;
}

Block Pipeline::before_loop() const {
  Block out;
  for (int i = 0; i < distance_.value_or(0); ++i) ir::append(out, start(i));
  if (!to_registers_.empty()) {
    out.emplace_back(ir::If{0 < trips_, ir::instantiate(to_registers_, {{counter_, 0}})});
  }
  return out;
}

// The buffer that is filled in an iteration is the one that the iteration before read. So a copy
// starts after a barrier which every thread reaches once it has finished with that buffer.
Block Pipeline::iteration(Block rest) const {
  // All the stores come before any load, or a store would wait for the loads just issued.
  Block out = from_registers_;
  if (!to_registers_.empty()) {
    // Not `<`, which would let partition_loops peel the last iteration. LLVM then sinks that
    // iteration's arithmetic into the guarded stores after the loop, and spills registers.
    arith::Facts facts = kernel_.facts;
    facts.assume(0 <= counter_ && counter_ + 1 < trips_);
    const Block next = ir::instantiate(to_registers_, {{counter_, counter_ + 1}});
    out.emplace_back(ir::If{counter_ + 1 != trips_, arith::simplify(next, facts)});
  }
  const Block refill = distance_ ? start(counter_ + *distance_) : Block();
  if (!async_stores_.empty()) out.emplace_back(ir::Wait{ir::Wait::For::copies, *distance_ - 1});
  if (!async_stores_.empty() || (distance_ && !overlaps_)) out.emplace_back(ir::Barrier{});
  if (!overlaps_) ir::append(out, refill);
  ir::Buffer awaited;
  for (const ir::TileCopy& tile : tiles_) {
    if (std::exchange(awaited, tile.signals) == tile.signals) continue;
    out.emplace_back(ir::TileWait{tile.signals, tile.slot, counter_ / tile.signals->size});
  }
  ir::append(out, std::move(rest));
  if (overlaps_) {
    ir::append(out, {ir::Wait{ir::Wait::For::products, 1}, ir::Barrier{}});
    ir::append(out, refill);
  }
  return out;
}

Block Pipeline::after_loop() const {
  return overlaps_ ? Block{ir::Wait{ir::Wait::For::products, 0}} : Block();
}

}  // namespace warpfold::scheduling
