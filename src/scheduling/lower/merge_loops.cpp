#include "scheduling/lower/merge_loops.h"

#include <algorithm>
#include <map>

#include "arith/bounds.h"
#include "arith/simplify.h"
#include "arith/statements.h"

namespace warpfold::scheduling {
namespace {

using ir::Block;

// What a block touches, with the variables that it defines itself.
struct Footprint {
  explicit Footprint(const Block& block) {
    ir::visit(block, [&](const Expr& e) {
      if (e->op == ir::Op::load) reads.emplace(e->buffer, e->args[0]);
    });
    ir::walk(block, [&](const ir::Stmt& stmt) {
      if (const auto* store = stmt.as<ir::Store>()) writes.emplace(store->buffer, store->index);
      if (const auto* loop = stmt.as<ir::For>()) inner[loop->var] = {loop->begin, loop->end - 1};
      if (const auto* let = stmt.as<ir::Let>()) inner[let->var] = std::nullopt;
    });
  }

  std::multimap<ir::Buffer, Expr> reads;
  std::multimap<ir::Buffer, Expr> writes;
  arith::Varying inner;
};

// Whether no iteration of `consumer` reads what a later iteration of `producer` writes. A stage
// writes only its own buffers, so no other order matters.
bool reads_trail_writes(const ir::For& producer, const Block& consumer, const arith::Facts& facts) {
  const Footprint written(producer.body);
  const Footprint read(consumer);
  for (const auto& [buffer, index] : read.reads) {
    for (auto [write, end] = written.writes.equal_range(buffer); write != end; ++write) {
      const auto target = arith::bounds(write->second, written.inner, facts);
      const auto source = arith::bounds(index, read.inner, facts);
      if (!target || !source || buffer->scope == ir::Scope::shared) return false;
      const auto start = arith::as_linear(arith::Polynomial::of(target->low), producer.var);
      if (!start || !facts.proves_nonnegative(start->stride) ||
          !arith::proves(source->high < target->low + start->stride.to_expr(), facts)) {
        return false;
      }
    }
  }
  return true;
}

bool is_mergeable(const ir::Stmt& stmt) {
  const auto* loop = stmt.as<ir::For>();
  return loop != nullptr && loop->kind != ir::LoopKind::vectorized;
}

// How many loops that could be merged are nested here.
int depth_of(const ir::Stmt& stmt) {
  if (!is_mergeable(stmt)) return 0;
  int depth = 0;
  for (const ir::Stmt& inner : stmt.as<ir::For>()->body) depth = std::max(depth, depth_of(inner));
  return depth + 1;
}

bool needs(const Block& reader, const Block& writer) {
  const Footprint written(writer);
  return std::ranges::any_of(Footprint(reader).reads,
                             [&](const auto& read) { return written.writes.contains(read.first); });
}

// Fuses the main loops of two blocks, if that is legal. The first block's epilogue moves after the
// fused loop, and the second's prologue before it.
Block merge(Block first, Block second, const arith::Facts& facts) {
  const auto apart = [&] {
    ir::append(first, std::move(second));
    return std::move(first);
  };
  if (first.empty() || second.empty()) return apart();
  const auto needs_last = [&](const ir::Stmt& stmt) { return needs({stmt}, {first.back()}); };
  auto early = first.end() - 1;
  auto late = std::ranges::find_if(second, needs_last);
  if (late == second.end()) {
    early = std::ranges::max_element(first.rbegin(), first.rend(), {}, depth_of).base() - 1;
    late = std::ranges::max_element(second, {}, depth_of);
  }
  if (!is_mergeable(*early) || !is_mergeable(*late) ||
      needs({second.begin(), late}, {early, first.end()}) ||
      needs({*late}, {early + 1, first.end()})) {
    return apart();
  }
  ir::For& producer = *early->as<ir::For>();
  const ir::For& consumer = *late->as<ir::For>();
  if (consumer.kind != producer.kind || !ir::equal(consumer.begin, producer.begin) ||
      !ir::equal(consumer.end, producer.end)) {
    return apart();
  }
  Block body = ir::substitute(consumer.body, {{consumer.var, producer.var}});
  const arith::Facts here = arith::inside(producer, facts);
  if (!reads_trail_writes(producer, body, here)) return apart();
  producer.body = merge(std::move(producer.body), std::move(body), here);
  first.insert(early, second.begin(), late);
  second.erase(second.begin(), late + 1);
  return apart();
}

}  // namespace

Block merge_loops(Block first, Block second, const arith::Facts& facts) {
  return merge(arith::simplify(std::move(first), facts), arith::simplify(std::move(second), facts),
               facts);
}

}  // namespace warpfold::scheduling
