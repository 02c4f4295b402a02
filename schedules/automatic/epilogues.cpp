#include "schedules/automatic/epilogues.h"

#include <algorithm>
#include <map>
#include <set>

#include "arith/simplify.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using scheduling::Key;
using scheduling::Node;
using tensor::Definition;
using Readers = std::map<Key, std::set<const Node*>>;

// An epilogue is repeated for each register of a tile, so a long one is slow to compile.
constexpr std::size_t most_stages = 32;

// A stage, written over the axes of the reduction that it follows.
struct Follower {
  Tuple axes;  // The reduction's for each of its own. One of size 1 may have a 0 instead.
  Tuple values;
};
using Followers = std::map<Key, Follower>;

bool is_unit(const Expr& size) { return size.constant() == 1; }

// Nothing, unless each element of `stage` reads one element of the reduction, and no two the same.
std::optional<Follower> follow(Definition stage, const Followers& earlier) {
  ir::ExprMap<Expr> renamed;
  for (const Expr& read : scheduling::reads_of(stage)) {
    const Tensor source = tensor::tensor_of(read);
    const auto known = earlier.find(source.definition());
    if (known == earlier.end()) continue;
    if (source.rank() - std::ranges::count_if(source.shape(), is_unit) !=
        std::ssize(stage.shape) - std::ranges::count_if(stage.shape, is_unit)) {
      return std::nullopt;
    }
    for (int d = 0; d < source.rank(); ++d) {
      const Expr& size = source.shape()[d];
      const Expr& wanted = known->second.axes[d];
      const auto axis = std::ranges::find_if(
          stage.axes, [&](const Var& own) { return ir::equal(own, read->args[d]); });
      const bool matches = axis != stage.axes.end() &&
                           arith::proves(stage.shape[axis - stage.axes.begin()] == size, {}) &&
                           ir::equal(renamed.emplace(*axis, wanted).first->second, wanted);
      if (!matches && !is_unit(size)) return std::nullopt;
    }
  }
  Follower follower;
  for (const Var& axis : stage.axes)
    follower.axes.push_back(renamed.emplace(axis, 0).first->second);
  for (const Expr& value : stage.body) {
    follower.values.push_back(ir::rewrite(ir::substitute(value, renamed), [&](const Expr& e) {
      if (e->op != ir::Op::read) return e;
      const auto known = earlier.find(tensor::tensor_of(e).definition());
      return known == earlier.end() ? e : known->second.values[e->integer];
    }));
  }
  return follower;
}

// A reduction that only one branch of a select needs would report bad indices only in that branch.
bool hides_bad_indices(const Definition& reduction, const Tuple& body) {
  bool checks = false;
  tensor::for_each_expr(reduction, [&](const Expr& e) {
    checks = checks || ir::contains(e, scheduling::is_out_of_range);
  });
  bool always_needed = false;
  for (const Expr& value : checks ? body : Tuple()) {
    scheduling::rewrite_guarded(value, true, [&](const Expr& e, const Expr& guard) {
      always_needed |= ir::is_true(guard) && ir::equal(e, reduction.reduction->results[0]);
      return e;
    });
  }
  return checks && !always_needed;
}

// The formula of `last` with the reduction inside it.
Tensor fused(Definition reduction, const Node& last, const Follower& follower) {
  ir::ExprMap<Expr> renamed;
  for (const Var& axis : reduction.axes) renamed[axis] = 0;
  for (std::size_t d = 0; d < follower.axes.size(); ++d) {
    renamed[follower.axes[d]] = last.definition.axes[d];
  }
  reduction.body = follower.values;
  tensor::update_exprs(reduction, [&](const Expr& e) { return ir::substitute(e, renamed); });
  Definition whole = last.definition;
  whole.reduction = std::move(reduction.reduction);
  whole.body = std::move(reduction.body);
  return stage_of(std::move(whole));
}

void absorb(Schedule& schedule, const Node& reduction, Readers& readers) {
  const Definition& definition = reduction.definition;
  Followers followers{
      {reduction.key, {{definition.axes.begin(), definition.axes.end()}, definition.body}}};
  std::set<const Node*> pending;
  const Node* last = nullptr;
  for (const Node* stage = &reduction; !stage->output && followers.size() <= most_stages;) {
    pending.insert(readers[stage->key].begin(), readers[stage->key].end());
    if (pending.empty()) break;
    stage = pending.extract(pending.begin()).value();
    if (stage->definition.reduction || stage->host) break;
    const std::optional<Follower> follower = follow(stage->definition, followers);
    if (!follower) break;
    followers[stage->key] = *follower;
    if (pending.empty() && !hides_bad_indices(definition, follower->values)) last = stage;
  }
  if (last == nullptr) return;
  schedule.redefine({last->key, 0}, fused(definition, *last, followers.at(last->key)));
}

}  // namespace

void absorb_epilogues(Schedule& schedule, const std::vector<Key>& reductions) {
  if (reductions.empty()) return;
  // These redefinitions add no stage, so the nodes stay where they are.
  Readers readers;
  for (const Node& node : schedule.graph().stages) {
    for (const Expr& read : scheduling::reads_of(node.definition)) {
      readers[tensor::tensor_of(read).definition()].insert(&node);
    }
  }
  for (const Key& key : reductions) absorb(schedule, *schedule.graph().find(key), readers);
}

}  // namespace warpfold::ops
