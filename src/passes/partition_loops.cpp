#include <algorithm>

#include "arith/bounds.h"
#include "arith/simplify.h"
#include "arith/statements.h"
#include "passes/passes.h"

namespace warpfold::passes {
namespace {

using arith::Facts;
using arith::Polynomial;
using ir::Block;
using ir::Op;

// Each cut copies the body, so only so many loops of a nest are cut.
constexpr int most_nested_cuts = 3;

// A comparison that holds throughout one run of a body if `slack` is not negative.
struct Guard {
  Expr comparison;
  Polynomial slack;
};

bool has_collective(const Block& block) {
  bool found = false;
  ir::walk(block, [&](const ir::Stmt& stmt) {
    found = found || stmt.as<ir::Collective>() != nullptr || stmt.as<ir::Barrier>() != nullptr ||
            stmt.as<ir::MatrixProduct>() != nullptr;
  });
  return found;
}

// The guards in `body` that do not depend on any serial loop inside it.
std::vector<Guard> guards_of(const Block& body, const ir::Function& function, const Facts& facts) {
  arith::Varying varying;
  for (int d = 0; d < 3; ++d) varying[ir::thread_index(d)] = {0, function.threads[d] - 1};
  ir::walk(body, [&](const ir::Stmt& stmt) {
    if (const auto* let = stmt.as<ir::Let>()) varying[let->var] = std::nullopt;
    if (const auto* product = stmt.as<ir::MatrixProduct>()) {
      for (const Var& var : {product->row, product->column, product->step})
        varying[var] = std::nullopt;
    }
    if (const auto* loop = stmt.as<ir::For>()) {
      varying[loop->var] = {loop->begin, loop->end - 1};
      if (loop->kind == ir::LoopKind::serial) varying[loop->var] = std::nullopt;
    }
  });
  std::vector<Guard> guards;
  ir::ExprSet seen;
  ir::visit(body, [&](const Expr& e) {
    if ((e->op != Op::lt && e->op != Op::le) || e->args[0]->type != index_type || e->lanes != 1 ||
        !seen.insert(e).second) {
      return;
    }
    const bool undecided = ir::contains(e, [&](const Expr& part) {
      const auto found = varying.find(part);
      return found != varying.end() && !found->second;
    });
    const Expr slack = e->args[1] - e->args[0] - (e->op == Op::lt ? 1 : 0);
    if (const auto least = undecided ? std::nullopt : arith::bounds(slack, varying, facts)) {
      guards.push_back({e, Polynomial::of(least->low)});
    }
  });
  return guards;
}

Block without(const ir::ExprSet& guards, Block body) {
  return ir::rewrite(std::move(body),
                     [&](const Expr& e) { return guards.contains(e) ? Expr(true) : e; });
}

class Partitioner {
 public:
  explicit Partitioner(const ir::Function& function) : function_(function) {}

  Block run(Block block, const Facts& facts, int cuts) const {
    Block out;
    for (ir::Stmt& stmt : block) {
      auto* loop = stmt.as<ir::For>();
      if (loop == nullptr) {
        for (Block* body : ir::bodies(stmt)) *body = run(std::move(*body), facts, cuts);
        out.push_back(std::move(stmt));
        continue;
      }
      Block pieces = cuts < most_nested_cuts ? cut(*loop, facts) : Block{};
      const int deeper = cuts + (pieces.empty() ? 0 : 1);
      if (pieces.empty()) pieces.push_back(std::move(stmt));
      for (ir::Stmt& piece : pieces) {
        auto& part = *piece.as<ir::For>();
        part.body = run(std::move(part.body), arith::inside(part, facts), deeper);
      }
      ir::append(out, std::move(pieces));
    }
    return out;
  }

 private:
  // Nothing, if the loop decides no guard.
  Block cut(const ir::For& loop, const Facts& facts) const {
    if (loop.kind != ir::LoopKind::serial || has_collective(loop.body) ||
        arith::is_volatile(loop.begin + loop.end)) {
      return {};
    }
    Expr begin = loop.begin;
    Expr end = loop.end;
    ir::ExprSet decided;
    for (const auto& [comparison, slack] : guards_of(loop.body, function_, facts)) {
      const auto line = arith::as_linear(slack, loop.var);
      if (!line || !line->stride.terms.empty() || line->stride.constant == 0) continue;
      const std::int64_t stride = line->stride.constant;
      const Expr base = line->base.to_expr();
      if (stride > 0) begin = max(begin, -(base / stride));
      if (stride < 0) end = min(end, base / -Expr(stride) + 1);
      decided.insert(comparison);
    }
    begin = arith::simplify(min(begin, max(loop.begin, loop.end)), facts);
    end = arith::simplify(max(begin, end), facts);
    if (decided.empty() || arith::proves(end <= begin, facts)) return {};

    Block pieces;
    const auto add = [&](const Expr& from, const Expr& to, Block body) {
      if (arith::proves(to <= from, facts)) return;
      ir::append(pieces,
                 ir::instantiate({ir::For{loop.var, from, to, loop.kind, std::move(body)}}, {}));
    };
    add(loop.begin, begin, loop.body);
    add(begin, end, without(decided, loop.body));
    add(end, loop.end, loop.body);
    return pieces;
  }

  const ir::Function& function_;
};

}  // namespace

ir::Function partition_loops(ir::Function function, const Context& context) {
  const Facts facts = arith::facts_of(context.program, function);
  if (!context.target.gpu) {
    Expr whole = true;
    ir::ExprSet decided;
    for (const auto& [comparison, slack] : guards_of(function.body, function, facts)) {
      const Expr holds = arith::simplify(slack.to_expr() >= 0, facts);
      // A guard that is the same in all blocks is part of the computation, not a tail.
      if (ir::is_false(holds) || std::ranges::none_of(std::array{0, 1, 2}, [&](int d) {
            return ir::uses(comparison, ir::block_index(d));
          })) {
        continue;
      }
      whole = arith::both(whole, holds);
      decided.insert(comparison);
    }
    if (!decided.empty()) {
      Block unguarded = ir::instantiate(without(decided, function.body), {});
      function.body = {ir::If{whole, std::move(unguarded), std::move(function.body)}};
    }
  }
  function.body = Partitioner(function).run(std::move(function.body), facts, 0);
  return function;
}

}  // namespace warpfold::passes
