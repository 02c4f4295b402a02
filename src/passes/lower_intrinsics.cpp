#include <algorithm>
#include <bit>
#include <set>

#include "passes/fragments.h"
#include "passes/passes.h"

namespace warpfold::passes {
namespace {

using ir::Block;

bool is_asynchronous(const ir::Stmt& stmt) {
  return stmt.as<ir::Commit>() != nullptr || stmt.as<ir::Wait>() != nullptr ||
         stmt.as<ir::TileWait>() != nullptr;
}

bool stores_shared(const ir::Stmt& stmt) {
  const auto* store = stmt.as<ir::Store>();
  return store != nullptr && store->buffer->scope == ir::Scope::shared;
}

// One thread makes the signals ready before any other uses them.
Block reset_signals(const Block& body, const ir::IntrinsicRules& rules) {
  std::set<ir::Buffer> seen;
  Block resets;
  ir::walk(body, [&](const ir::Stmt& stmt) {
    const auto* copy = stmt.as<ir::TileCopy>();
    if (copy != nullptr && seen.insert(copy->signals).second) {
      ir::append(resets, rules.reset_signals(copy->signals));
    }
  });
  if (resets.empty()) return {};
  return {ir::If{ir::thread_index(0) == 0, std::move(resets)}, ir::Barrier{}};
}

// The block's first warp starts them.
void lower_tile_copies(Block& block, const Var& warp, const ir::IntrinsicRules& rules) {
  Block out;
  std::vector<ir::TileCopy> round;
  const auto finish_round = [&] {
    if (!round.empty())
      out.emplace_back(ir::If{warp == 0, rules.copy_tiles(std::exchange(round, {}))});
  };
  for (ir::Stmt& stmt : block) {
    const auto* copy = stmt.as<ir::TileCopy>();
    if (copy == nullptr || round.empty() || copy->signals != round[0].signals ||
        !ir::equal(copy->slot, round[0].slot)) {
      finish_round();
    }
    if (auto* loop = stmt.as<ir::For>()) lower_tile_copies(loop->body, warp, rules);
    if (auto* branch = stmt.as<ir::If>()) {
      lower_tile_copies(branch->then_body, warp, rules);
      lower_tile_copies(branch->else_body, warp, rules);
    }
    if (copy != nullptr) {
      round.push_back(*copy);
    } else {
      out.push_back(std::move(stmt));
    }
  }
  finish_round();
  block = std::move(out);
}

Expr add_bytes(const Expr& address, const Expr& elements, int bytes) {
  const bool widens = elements->op == ir::Op::cast && elements->args[0]->type.is_index();
  if (widens) return add_bytes(address, elements->args[0], bytes);
  if (elements->op != ir::Op::add) return address + cast(u32, elements) * bytes;
  return add_bytes(add_bytes(address, elements->args[0], bytes), elements->args[1], bytes);
}

// Each term is scaled on its own, so that a loop has only to add the one that it changes.
Expr in_bytes(const Expr& e) {
  if (e->op != ir::Op::address || e->buffer->scope != ir::Scope::shared) return e;
  return add_bytes(ir::address(e->buffer, 0), e->args[0], e->buffer->type.bytes());
}

// A block's shared memory exists only from its start to its exit, and other blocks store to it.
void keep_cluster_together(Block& body) {
  const auto stores = [](const ir::Stmt& outer) {
    bool found = false;
    ir::walk({outer}, [&](const ir::Stmt& stmt) { found = found || stores_shared(stmt); });
    return found;
  };
  const auto is_barrier = [](const ir::Stmt& stmt) { return stmt.as<ir::Barrier>() != nullptr; };
  const auto last = std::find_if(body.rbegin(), body.rend(), stores);
  if (last == body.rend()) return;
  if (std::none_of(body.rbegin(), last, is_barrier)) body.emplace_back(ir::Barrier{});
  body.emplace(std::ranges::find_if(body, stores), ir::Barrier{});
}

}  // namespace

ir::Function lower_intrinsics(ir::Function function, const Context& context) {
  const ir::IntrinsicRules& rules = context.rules;
  const bool clustered = function.cluster > 1;
  if (clustered) keep_cluster_together(function.body);
  Block body = reset_signals(function.body, rules);
  const Var warp("warp", u32);
  if (!body.empty())
    body.emplace_back(ir::Let{
        warp,
        same_in_warp(ir::thread_index(0) >> std::countr_zero<unsigned>(context.target.warp_size))});
  ir::append(body, std::move(function.body));
  lower_tile_copies(body, warp, rules);
  function.body = ir::expand(std::move(body), [&](ir::Stmt stmt, Block& out) {
    auto* const store = stmt.as<ir::Store>();
    if (stmt.as<ir::Barrier>() != nullptr) {
      ir::append(out, ir::instantiate(clustered ? rules.cluster_barrier : rules.barrier, {}));
    } else if (clustered && stores_shared(stmt)) {
      for (int rank = 0; rank < function.cluster; ++rank) {
        ir::append(out, rules.store_in_block(*store, rank));
      }
    } else if (rules.asynchronous &&
               (is_asynchronous(stmt) || (store != nullptr && store->async))) {
      ir::append(out, rules.asynchronous(stmt));
    } else if (!is_asynchronous(stmt)) {
      if (store != nullptr) store->async = false;
      out.push_back(std::move(stmt));
    }
  });
  if (rules.asynchronous) function.body = ir::rewrite(std::move(function.body), in_bytes);
  if (rules.expression) function.body = ir::rewrite(std::move(function.body), rules.expression);
  return function;
}

}  // namespace warpfold::passes
