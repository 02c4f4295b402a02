#include "scheduling/reads.h"

#include "arith/bounds.h"
#include "arith/simplify.h"

namespace warpfold::scheduling {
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
    for (const GuardedRewriter* scope = this; scope != nullptr; scope = scope->outer) {
      if (const auto found = scope->done.find(e); found != scope->done.end()) return found->second;
    }
    std::vector<Expr> args;
    for (const Expr& arg : e->args) {
      if (e->op != Op::select || args.empty()) {
        args.push_back((*this)(arg));
        continue;
      }
      const Expr taken = args.size() == 1 ? args[0] : !args[0];
      args.push_back(GuardedRewriter{rule, arith::both(guard, taken), this}(arg));
    }
    return done[e] = rule(ir::with_args(e, std::move(args)), guard);
  }
};

constexpr const char* out_of_range = "out_of_range";

// An update whose index is out of range is reported, and dropped.
void check_destinations(tensor::Definition& scatter, const arith::Facts& facts) {
  Expr in_range = true;
  for (const auto& [axis, index] : scatter.reduction->destinations) {
    for (std::size_t d = 0; d < scatter.axes.size(); ++d) {
      if (!ir::equal(axis, scatter.axes[d])) continue;
      for (const Expr& limit : {0 <= index, index < scatter.shape[d]}) {
        if (!arith::proves(limit, facts)) in_range = arith::both(in_range, limit);
      }
    }
  }
  if (ir::is_true(in_range)) return;
  const Expr accepted = ir::make(Op::select, {in_range, true, ir::call(out_of_range, boolean, {})});
  Expr& where = scatter.reduction->where;
  where = ir::is_true(where) ? accepted : ir::make(Op::select, {where, accepted, false});
}

}  // namespace

Expr rewrite_guarded(const Expr& e, const Expr& guard,
                     const std::function<Expr(const Expr&, const Expr&)>& rule) {
  return GuardedRewriter{rule, guard}(e);
}

void check_reads(tensor::Definition& definition) {
  arith::Facts facts;
  arith::Varying axes;
  const auto bind = [&](const Var& axis, const Expr& begin, const Expr& end) {
    facts.bind(axis, begin, end);
    axes[axis] = {begin, end - 1};
  };
  for (std::size_t i = 0; i < definition.axes.size(); ++i) {
    facts.assume(definition.shape[i] > 0);
    bind(definition.axes[i], 0, definition.shape[i]);
  }
  if (definition.reduction) {
    for (const auto& axis : definition.reduction->axes) {
      bind(axis.var, axis.begin, axis.begin + axis.extent);
    }
  }
  const auto check = [&](const Expr& node, const Expr& guard) {
    if (node->op != Op::read) return node;
    arith::Facts here = facts;
    here.assume(guard);
    // Proofs simplify first, so they meet the guard in that form.
    here.assume(arith::simplify(guard, facts));
    Expr in_range = true;
    const Key source = tensor::tensor_of(node).definition();
    const Shape& shape = source->shape;
    for (std::size_t i = 0; i < shape.size(); ++i) {
      const Expr& index = node->args[i];
      if (!arith::proves(0 <= index, here)) in_range = arith::both(in_range, 0 <= index);
      if (arith::proves(index < shape[i], here)) continue;
      // Intervals see through the product of an axis and a run-time size, which proofs do not.
      if (source->is_input()) here.assume(0 <= shape[i]);
      const auto reach = arith::bounds(index, axes, here);
      if (!reach || !arith::proves(reach->high < shape[i], here)) {
        in_range = arith::both(in_range, index < shape[i]);
      }
    }
    if (ir::is_true(in_range)) return node;
    return ir::make(Op::select, {in_range, node, ir::call(out_of_range, node->type, {})});
  };
  const std::optional<tensor::Reduction> unchecked = definition.reduction;
  tensor::update_exprs(definition, [&](const Expr& e) { return rewrite_guarded(e, true, check); });
  if (definition.has_inner_stages()) {
    // These only name tensors.
    definition.reduction->initial = unchecked->initial;
    definition.reduction->values = unchecked->values;
  }
  if (definition.is_scatter()) check_destinations(definition, facts);
}

bool is_out_of_range(const Expr& e) { return e->op == Op::call && e->name == out_of_range; }

bool is_read_of(const Expr& e, const Key& tensor) {
  return e->op == Op::read && (!tensor || e->source == tensor);
}

std::vector<Expr> reads_of(const tensor::Definition& definition, const Key& tensor) {
  std::vector<Expr> reads;
  ir::ExprSet seen;
  tensor::for_each_expr(definition, [&](const Expr& e) {
    ir::visit(e, [&](const Expr& node) {
      if (is_read_of(node, tensor) && seen.insert(node).second) reads.push_back(node);
    });
  });
  return reads;
}

void replace_reads(tensor::Definition& definition, const Key& tensor,
                   const std::function<Expr(const Expr&)>& replacement) {
  tensor::update_exprs(definition, [&](const Expr& e) {
    return ir::rewrite(
        e, [&](const Expr& node) { return is_read_of(node, tensor) ? replacement(node) : node; });
  });
}

}  // namespace warpfold::scheduling
