#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "ir/text.h"
#include "passes/passes.h"
#include "warpfold/error.h"

namespace warpfold::passes {
namespace {

using ir::Block;

// The shared buffers that some statements touch.
struct Accesses {
  void add(const ir::Stmt& stmt) {
    ir::for_each_expr(stmt, [&](const Expr& root) {
      ir::visit(root, [&](const Expr& e) {
        if (e->op == ir::Op::load && e->buffer->scope == ir::Scope::shared) read.insert(e->buffer);
      });
    });
    const auto* store = stmt.as<ir::Store>();
    if (store != nullptr && store->buffer->scope == ir::Scope::shared)
      (store->async ? filled : written).insert(store->buffer);
    if (const auto* copy = stmt.as<ir::TileCopy>()) filled.insert(copy->buffer);
    for (const Block* body : ir::bodies(stmt)) {
      for (const ir::Stmt& inner : *body) add(inner);
    }
  }

  void add(const Accesses& other) {
    read.insert(other.read.begin(), other.read.end());
    written.insert(other.written.begin(), other.written.end());
    filled.insert(other.filled.begin(), other.filled.end());
  }

  bool conflicts_with(const Accesses& later) const {
    const auto meet = [](const auto& a, const auto& b) {
      return std::ranges::any_of(a, [&](const ir::Buffer& buffer) { return b.contains(buffer); });
    };
    return meet(written, later.read) || meet(read, later.written) || meet(read, later.filled);
  }

  std::set<ir::Buffer> read;
  std::set<ir::Buffer> written;
  std::set<ir::Buffer> filled;  // By async copies, whose readers have a wait of their own.
};

// The shared buffers of which each iteration uses another part than the one before.
std::set<ir::Buffer> pipelined_buffers(const ir::For& loop) {
  std::set<ir::Buffer> buffers;
  for (const ir::Stmt& stmt : loop.body) {
    const auto* stage = stmt.as<ir::PipelineStage>();
    if (stage != nullptr && ir::equal(stage->iteration, loop.var)) buffers.insert(stage->buffer);
  }
  return buffers;
}

class BarrierPlacer {
 public:
  explicit BarrierPlacer(const ir::Function& function) : name_(function.name) {
    for (int d = 0; d < 3; ++d) {
      if (function.threads[d] > 1) divergent_.insert(ir::thread_index(d));
    }
  }

  // `pending` holds the accesses since the last barrier, on entry and on return.
  Block run(Block block, Accesses& pending, bool uniform) {
    Block out;
    for (ir::Stmt& stmt : block) {
      Accesses own;
      own.add(stmt);
      // A loop that conflicts with itself gets barriers inside, which serve on entry too.
      const bool has_own = stmt.as<ir::For>() != nullptr && own.conflicts_with(own);
      if (pending.conflicts_with(own) && !has_own) {
        if (!uniform) refuse(stmt);
        out.emplace_back(ir::Barrier{});
        pending = {};
      }
      if (stmt.as<ir::Barrier>() != nullptr) pending = {};
      const bool agreed = note_divergence(stmt);
      Accesses after = pending;
      if (ir::bodies(stmt).empty()) after.add(own);
      for (Block* body : ir::bodies(stmt)) {
        Accesses inside = pending;
        inside.add(head_of(stmt));
        const auto* loop = stmt.as<ir::For>();
        *body = loop != nullptr ? run_loop(*loop, inside, uniform && agreed)
                                : run(std::move(*body), inside, uniform && agreed);
        after.add(inside);
      }
      pending = std::move(after);
      out.push_back(std::move(stmt));
    }
    return out;
  }

 private:
  // Reads of one stage of a buffer may stay pending while the next iteration writes another, so
  // long as that iteration has a barrier.
  Block run_loop(const ir::For& loop, Accesses& pending, bool uniform) {
    const Accesses carried = after_last_barrier(loop.body);
    if (const std::set<ir::Buffer> staged = pipelined_buffers(loop); !staged.empty()) {
      Accesses fewer = carried;
      std::erase_if(fewer.read, [&](const ir::Buffer& buffer) { return staged.contains(buffer); });
      fewer.add(pending);
      Block body = run(loop.body, fewer, uniform);
      if (std::ranges::any_of(body,
                              [](const ir::Stmt& s) { return s.as<ir::Barrier>() != nullptr; })) {
        pending = std::move(fewer);
        return body;
      }
    }
    pending.add(carried);
    return run(loop.body, pending, uniform);
  }

  // What a loop's bounds or a branch's condition read.
  static Accesses head_of(const ir::Stmt& stmt) {
    Accesses head;
    ir::for_each_expr(stmt, [&](const Expr& e) { head.add(ir::Let{{}, e}); });
    return head;
  }

  // What one iteration may leave pending for the next.
  static Accesses after_last_barrier(const Block& body) {
    Accesses tail;
    for (auto stmt = body.rbegin(); stmt != body.rend() && stmt->as<ir::Barrier>() == nullptr;
         ++stmt) {
      tail.add(*stmt);
    }
    return tail;
  }

  // Returns whether all threads agree on the statement's expressions.
  bool note_divergence(const ir::Stmt& stmt) {
    bool differs = false;
    ir::for_each_expr(stmt, [&](const Expr& root) {
      differs = differs || ir::contains(root, [&](const Expr& e) {
                  return divergent_.contains(e) ||
                         (e->op == ir::Op::load && e->buffer->scope == ir::Scope::local);
                });
    });
    if (const auto* collective = stmt.as<ir::Collective>()) {
      divergent_.insert(collective->totals.begin(), collective->totals.end());
      divergent_.insert(collective->prefixes.begin(), collective->prefixes.end());
    }
    if (const auto* let = stmt.as<ir::Let>(); let != nullptr && differs)
      divergent_.insert(let->var);
    if (const auto* loop = stmt.as<ir::For>(); loop != nullptr && differs)
      divergent_.insert(loop->var);
    return !differs;
  }

  [[noreturn]] void refuse(const ir::Stmt& stmt) const {
    throw InputError(
        fmt::format("kernel {} needs a barrier before `{}`, which only some threads reach.\n"
                    "Put the write and the read of shared memory in separate branches or loops.",
                    name_, ir::to_text(stmt)));
  }

  std::string name_;
  ir::ExprSet divergent_;
};

}  // namespace

ir::Function place_barriers(ir::Function function, const Context& /*context*/) {
  if (function.threads != std::array{1, 1, 1}) {
    Accesses pending;
    function.body = BarrierPlacer(function).run(std::move(function.body), pending, true);
  }
  function.body = ir::expand(std::move(function.body), [](ir::Stmt stmt, Block& out) {
    if (stmt.as<ir::PipelineStage>() == nullptr) out.push_back(std::move(stmt));
  });
  return function;
}

}  // namespace warpfold::passes
