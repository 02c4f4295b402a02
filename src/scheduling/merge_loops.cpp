#include "scheduling/merge_loops.h"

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

Block merge(Block first, Block second, const arith::Facts& facts) {
  auto* producer =
      first.empty() || !is_mergeable(first.back()) ? nullptr : first.back().as<ir::For>();
  for (auto place = second.begin(); producer != nullptr && place != second.end(); ++place) {
    const Footprint written(producer->body);
    if (std::ranges::none_of(Footprint({*place}).reads, [&](const auto& read) {
          return written.writes.contains(read.first);
        })) {
      continue;
    }
    // This is the first statement to need the producer, so those before it may go ahead of it.
    const auto* consumer = place->as<ir::For>();
    if (!is_mergeable(*place) || consumer->kind != producer->kind ||
        !ir::equal(consumer->begin, producer->begin) || !ir::equal(consumer->end, producer->end)) {
      break;
    }
    Block body = ir::substitute(consumer->body, {{consumer->var, producer->var}});
    const arith::Facts here = arith::inside(*producer, facts);
    if (!reads_trail_writes(*producer, body, here)) break;
    producer->body = merge(std::move(producer->body), std::move(body), here);
    first.insert(first.end() - 1, second.begin(), place);
    second.erase(second.begin(), place + 1);
    break;
  }
  ir::append(first, std::move(second));
  return first;
}

}  // namespace

Block merge_loops(Block first, Block second, const arith::Facts& facts) {
  return merge(arith::simplify(std::move(first), facts), arith::simplify(std::move(second), facts),
               facts);
}

}  // namespace warpfold::scheduling
