#include "tensor/reads.h"

#include <algorithm>

#include "arith/simplify.h"

namespace warpfold::tensor {
namespace {

using ir::Op;

// A node that was already evaluated under a weaker guard is reused, so that
// `select(x(i) > 0, x(i), 0)` reads x once.
struct GuardedRewriter {
  const std::function<Expr(const Expr&, const Expr&)>& rule;
  Expr guard;
  const GuardedRewriter* outer = nullptr;
  ir::ExprMap<Expr> done;

  Expr operator()(const Expr& e) {
    if (const Expr* known = find(e)) return *known;
    std::vector<Expr> args;
    for (const Expr& arg : e->args) {
      if (e->op != Op::select || args.empty()) {
        args.push_back((*this)(arg));
        if (e->op == Op::select) share(e->args[1], e->args[2]);
        continue;
      }
      const Expr taken = args.size() == 1 ? args[0] : !args[0];
      args.push_back(GuardedRewriter{rule, arith::both(guard, taken), this}(arg));
    }
    return done[e] = rule(ir::with_args(e, std::move(args)), guard);
  }

  const Expr* find(const Expr& e) const {
    for (const GuardedRewriter* scope = this; scope != nullptr; scope = scope->outer) {
      if (const auto found = scope->done.find(e); found != scope->done.end()) return &found->second;
    }
    return nullptr;
  }

  // A select that both branches evaluate is evaluated ahead of them. Otherwise each link of a chain
  // such as `y = select(c, y * 2, y + 1)` would double the work.
  void share(const Expr& if_true, const Expr& if_false) {
    const std::vector<Expr> first = selects_always_in(if_true);
    if (first.empty()) return;
    for (const Expr& e : selects_always_in(if_false)) {
      if (std::ranges::any_of(first, [&](const Expr& other) { return ir::equal(e, other); })) {
        (*this)(e);
      }
    }
  }

  std::vector<Expr> selects_always_in(const Expr& root) const {
    std::vector<Expr> selects;
    ir::ExprSet seen;
    for (std::vector<Expr> pending{root}; !pending.empty();) {
      const Expr e = std::move(pending.back());
      pending.pop_back();
      if (e->args.empty() || !seen.insert(e).second || find(e) != nullptr) continue;
      if (e->op == Op::select) selects.push_back(e);
      pending.insert(pending.end(), e->args.begin(), e->args.end() - (e->op == Op::select ? 2 : 0));
    }
    return selects;
  }
};

}  // namespace

Expr rewrite_guarded(const Expr& e, const Expr& guard,
                     const std::function<Expr(const Expr&, const Expr&)>& rule) {
  return GuardedRewriter{rule, guard}(e);
}

bool is_gather(const Expr& read) {
  return std::ranges::any_of(read->args, [](const Expr& i) { return ir::contains(i, Op::read); });
}

bool is_ragged(const Definition& stage) {
  const auto varies = [&](const Expr& e) {
    return e->op == Op::read || ir::is_among(e, stage.axes);
  };
  return stage.reduction && std::ranges::any_of(stage.reduction->axes, [&](const ReduceAxis& axis) {
           return ir::contains(axis.begin + axis.extent, varies);
         });
}

bool is_empty(const Definition& stage) {
  const auto is_none = [](const Expr& size) {
    return arith::simplify(size).constant().value_or(1) <= 0;
  };
  return std::ranges::any_of(stage.shape, is_none) ||
         (stage.reduction &&
          std::ranges::any_of(stage.reduction->axes, is_none, &ReduceAxis::extent));
}

bool reduces_a_box(const Definition& stage) {
  const auto uses_results = [&](const Expr& value) {
    return std::ranges::any_of(stage.reduction->results,
                               [&](const Var& result) { return ir::uses(value, result); });
  };
  return stage.is_reduce() && !stage.reduction->axes.empty() &&
         ir::is_true(stage.reduction->where) && !is_ragged(stage) && !is_empty(stage) &&
         std::ranges::any_of(stage.body, uses_results);
}

bool is_read_of(const Expr& e, const std::shared_ptr<const Definition>& tensor) {
  return e->op == Op::read && (!tensor || e->source == tensor);
}

std::vector<Expr> reads_of(const Definition& definition,
                           const std::shared_ptr<const Definition>& tensor) {
  std::vector<Expr> reads;
  ir::ExprSet seen;
  for_each_expr(definition, [&](const Expr& e) {
    ir::visit(e, [&](const Expr& node) {
      if (is_read_of(node, tensor) && seen.insert(node).second) reads.push_back(node);
    });
  });
  return reads;
}

void replace_reads(Definition& definition, const std::shared_ptr<const Definition>& tensor,
                   const std::function<Expr(const Expr&)>& replacement) {
  update_exprs(definition, [&](const Expr& e) {
    return ir::rewrite(
        e, [&](const Expr& node) { return is_read_of(node, tensor) ? replacement(node) : node; });
  });
}

}  // namespace warpfold::tensor
