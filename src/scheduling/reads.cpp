#include "scheduling/reads.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "arith/bounds.h"
#include "arith/simplify.h"

namespace warpfold::scheduling {
namespace {

using ir::Op;

constexpr const char* out_of_range = "out_of_range";

// An update whose index is out of range is reported, and dropped.
void check_destinations(tensor::Definition& scatter, const arith::Facts& facts) {
  Expr in_range = true;
  for (const auto& [axis, index] : scatter.reduction->destinations()) {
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

Expr either(const Expr& a, const Expr& b) {
  if (ir::is_true(a) || ir::is_false(b)) return a;
  return ir::is_true(b) || ir::is_false(a) ? b : a || b;
}

// The condition under which evaluating `values` meets a node that passes the test.
Expr reaches(const Tuple& values, const std::function<bool(const Expr&)>& test) {
  std::unordered_map<const ir::Node*, Expr> reached;
  const auto note = [&](const Expr& e) {
    const auto of = [&](const Expr& arg) { return reached.at(arg.node()); };
    Expr any = test(e);
    if (e->op == Op::select && ir::is_false(of(e->args[0])) &&
        !ir::equal(of(e->args[1]), of(e->args[2]))) {
      any = ir::make(Op::select, {e->args[0], of(e->args[1]), of(e->args[2])});
    } else {
      for (const Expr& arg : e->args) any = either(any, of(arg));
    }
    reached[e.node()] = any;
  };
  Expr any = false;
  for (const Expr& value : values) {
    ir::visit(value, note);
    any = either(any, reached.at(value.node()));
  }
  return any;
}

// Makes a read that is out of range count only where the condition holds. It still gives zero.
Expr reported_if(const Expr& condition, const Expr& e) {
  return ir::rewrite(e, [&](const Expr& node) {
    if (!is_out_of_range(node)) return node;
    const Expr zero = ir::constant(node->type, 0);
    return ir::is_false(condition) ? zero : ir::make(Op::select, {condition, node, zero});
  });
}

// An element of a scan needs the reads of earlier ones, whichever branch those took. So the scan
// carries a further value, which says whether any so far was out of range.
void carry_reports(tensor::Definition& definition) {
  tensor::Reduction& scan = *definition.reduction;
  const Expr fails = reaches(scan.values, is_out_of_range);
  if (ir::is_false(fails)) return;
  const Var failed("failed", boolean);
  ir::ExprMap<Expr> checked;
  for (const Var& result : scan.results) {
    checked[result] =
        ir::make(Op::select, {failed, ir::call(out_of_range, result->type, {}), result});
  }
  for (Expr& value : definition.body) value = ir::substitute(value, checked);
  ir::Combiner combiner = *scan.combiner;
  combiner.identity.emplace_back(false);
  combiner.result.push_back(combiner.earlier.emplace_back("a_failed", boolean) ||
                            combiner.later.emplace_back("b_failed", boolean));
  scan.combiner = std::make_shared<const ir::Combiner>(std::move(combiner));
  scan.values.push_back(fails);
  for (Expr& value : scan.values) value = reported_if(false, value);
  scan.results.push_back(failed);
}

// A reduction is computed before the body, whichever branches that takes. So its reads report an
// index out of range only under the condition that the body uses the result.
void guard_reduction(tensor::Definition& definition) {
  tensor::Reduction& reduction = *definition.reduction;
  const ir::ExprSet results(reduction.results.begin(), reduction.results.end());
  const auto is_result = [&](const Expr& e) { return results.contains(e); };
  const Expr needed = reaches(definition.body, is_result);
  if (ir::is_true(needed)) return;
  if (definition.scan() != nullptr && ir::uses(needed, definition.scan()->axis)) {
    return carry_reports(definition);
  }
  // A scatter's update is needed only if its destination is. Its `where` and its indices are read
  // before the destination is known.
  ir::ExprMap<Expr> destination;
  for (const Destination& to : reduction.destinations()) destination[to.axis] = to.index;
  if (const Expr wanted = ir::substitute(needed, destination); !ir::equal(wanted, needed)) {
    for (Expr& value : reduction.values) value = reported_if(wanted, value);
    for (Expr& value : reduction.initial) value = reported_if(needed, value);
    return;
  }
  Tuple body = std::exchange(definition.body, {});
  tensor::update_exprs(definition, [&](const Expr& e) { return reported_if(needed, e); });
  definition.body = std::move(body);
}

}  // namespace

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
  if (definition.reduction && !definition.has_inner_stages()) guard_reduction(definition);
}

bool is_out_of_range(const Expr& e) { return e->op == Op::call && e->name == out_of_range; }

}  // namespace warpfold::scheduling
