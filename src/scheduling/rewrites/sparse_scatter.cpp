#include "scheduling/rewrites/sparse_scatter.h"

#include <algorithm>

#include "arith/simplify.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/partial_results.h"
#include "scheduling/rewrites/scatter.h"
#include "tensor/index.h"
#include "tensor/shapes.h"

namespace warpfold::scheduling {
namespace {

using ir::Op;
using tensor::Definition;
using tensor::Reduction;

// Without the additions of zero, and the casts to a wider type and back.
Expr without_no_ops(const Expr& e) {
  return ir::rewrite(arith::simplify(e), [](const Expr& node) {
    const auto is_zero = [](const Expr& x) {
      return x->op == Op::constant && x->integer == 0 && x->real == 0;
    };
    if ((node->op == Op::add || node->op == Op::sub) && is_zero(node->args[1]))
      return node->args[0];
    if (node->op == Op::add && is_zero(node->args[0])) return node->args[1];
    if (node->op != Op::cast || node->args[0]->op != Op::cast) return node;
    const DType between = node->args[0]->type;
    const Expr& original = node->args[0]->args[0];
    const bool is_exact =
        between.bits > node->type.bits && between.is_float() == node->type.is_float();
    return is_exact && original->type == node->type ? original : node;
  });
}

const Tuple& start_of(const Reduction& reduction) {
  return reduction.initial.empty() ? reduction.combiner->identity : reduction.initial;
}

// The stage's values, if its reduction gives `results`.
Tuple values_given(const Definition& definition, const Tuple& results) {
  return ir::substitute_all(definition.body, ir::zipped(definition.reduction->results, results));
}

// Whether `index` is `axis` plus something that is the same for all the updates.
bool follows(const Expr& index, const Var& axis, const std::vector<Var>& updates) {
  if (ir::equal(index, axis)) return true;
  if (index->type.bits < index_type.bits || index->type.is_float()) return false;
  if (index->op == Op::cast) return follows(index->args[0], axis, updates);
  if (index->op != Op::add && index->op != Op::sub) return false;
  const auto with_offset = [&](const Expr& moving, const Expr& offset) {
    return follows(moving, axis, updates) &&
           std::ranges::none_of(updates, [&](const Var& other) { return ir::uses(offset, other); });
  };
  return with_offset(index->args[0], index->args[1]) || with_offset(index->args[1], index->args[0]);
}

// The axes that tell one update's indices from another's.
std::vector<Var> axes_of_indices(const Node& scatter) {
  std::vector<Var> axes = steering_axes(scatter);
  std::ranges::copy(combined_axes(scatter), std::back_inserter(axes));
  return axes;
}

// Whether the loops give each update to threads of its own, and have no use for the scattered axes.
bool spreads_updates(const Graph& graph, const Node& node) {
  const auto loop_of = [&](const Var& axis) { return node.loops[*node.position_of(axis)]; };
  const std::vector<Var> scattered = scattered_axes(node);
  const bool is_elementwise = has_distinct_indices(node) || last_update_wins(node);
  const auto obstructs = [&](const Node& other) {
    return other.host == node.key && (!is_elementwise || ir::is_among(other.host_axis, scattered));
  };
  const auto is_idle = [&](const Var& axis) {
    return node.position_of(axis) && loop_of(axis).is_plain();
  };
  return std::ranges::any_of(node.loops,
                             [](const Loop& l) { return l.combines && l.is_spread(); }) &&
         std::ranges::all_of(scattered, is_idle) && std::ranges::none_of(graph.stages, obstructs) &&
         std::ranges::none_of(loops_from(node, axes_of_indices(node)),
                              [&](const Var& axis) { return loop_of(axis).is_vectorized(); });
}

// Turns a scatter into a stage that has an element for each update, and that stores it where the
// update goes. Of the updates to one element, one leads: it does the work of all, and stores.
class UpdateStage {
 public:
  UpdateStage(Graph& graph, const Key& key, const ir::TargetInfo* target)
      : graph_(graph), key_(key), target_(target), scatter_(from_zero(graph.at({key, 0}))) {
    const Definition& definition = scatter_.definition;
    AxisMap sizes = ir::zipped(definition.axes, definition.shape);
    for (const auto& axis : reduction().axes) {
      updates_.add(axis.var, 0, axis.extent);
      sizes[axis.var] = updates_.axes.back().extent;
    }
    for (const Var& axis : axes_of_indices(scatter_)) all_updates_.add(axis, 0, sizes.at(axis));
    result_ = {
        .name = definition.name, .types = definition.types, .axes = unscattered_axes(scatter_)};
    std::ranges::copy(combined_axes(scatter_), std::back_inserter(result_.axes));
    for (const Var& axis : result_.axes) result_.shape.push_back(sizes.at(axis));

    for (const Var& axis : loops_from(scatter_, axes_of_indices(scatter_))) {
      const std::size_t position = *scatter_.position_of(axis);
      const Loop& loop = scatter_.loops[position];
      host_loop_ = std::max(host_loop_, position);
      if (loop.on_blocks()) block_loop_ = std::max(block_loop_.value_or(0), position);
      is_block_wide_ = is_block_wide_ && (!loop.on_threads() || loop.index == thread_z);
      takes_several_ = takes_several_ || !loop.on_blocks();
    }
    is_block_wide_ = is_block_wide_ && block_loop_;
  }

  void rewrite() {
    const bool distinct = has_distinct_indices(scatter_);
    const bool is_elementwise = distinct || last_update_wins(scatter_);
    find_places();
    Group group{.leads = taken_};
    if (!distinct) group = is_few() ? compared(is_elementwise) : sorted(is_elementwise);

    // Only the leader reads the element, since it also overwrites it.
    const auto in_leader = [&](Tuple values) {
      for (Expr& value : values) value = only_if(group.leads, ir::substitute(value, place_));
      return values;
    };
    if (is_elementwise) {
      Tuple values = reduction().values;
      for (Expr& value : values) value = only_if(taken_, value);
      // Every update's values are read, so that an index out of range in any of them is reported.
      const Tuple start = last_update_wins(scatter_) ? reduction().combiner->identity
                                                     : in_leader(start_of(reduction()));
      result_.body = with_own_reads(
          values_given(scatter_.definition, (*reduction().combiner)(start, values)), group.leads);
    } else {
      Reduction& own = result_.reduction.emplace(reduction());
      own.kind = tensor::Reduce{};
      own.axes = {{member_, group.begin, select(group.leads, group.end - group.begin, 0)}};
      own.where = group.includes;
      own.values = ir::substitute_all(own.values, updates_.point(group.number));
      own.initial = in_leader(own.initial);
      result_.body = with_own_reads(scatter_.definition.body, group.leads);
    }
    const std::vector<Var>& axes = scatter_.definition.axes;
    result_.moved_to =
        stored_at(ir::substitute_all({axes.begin(), axes.end()}, place_), group.leads);
    replace_stage();
  }

 private:
  // The updates to the same element as this one. They are among the values of `member_` from
  // `begin` to `end - 1`.
  struct Group {
    Expr leads;
    Expr begin;
    Expr end;
    Expr includes = true;
    Expr number;  // Of that member among the updates.
  };

  static Node from_zero(Node& node) {
    AxisMap shifted;
    for (auto& axis : node.definition.reduction->axes) {
      shifted[axis.var] = axis.var + std::exchange(axis.begin, 0);
    }
    tensor::update_exprs(node.definition,
                         [&](const Expr& e) { return ir::substitute(e, shifted); });
    return node;
  }

  static Expr only_if(const Expr& condition, const Expr& value) {
    if (!ir::contains(value, Op::read)) return value;
    return ir::make(Op::select, {condition, value, ir::constant(value->type, 0)});
  }

  const Reduction& reduction() const { return *scatter_.definition.reduction; }

  // `values` at the update's element, with those outside its reduction read only by the leader.
  Tuple with_own_reads(Tuple values, const Expr& leads) const {
    AxisMap outside;
    for (const Expr& read : reads_of({.body = scatter_.definition.body})) {
      outside[read] = only_if(leads, ir::substitute(read, place_));
    }
    for (Expr& value : values) {
      value = ir::rewrite(value,
                          [&](const Expr& e) { return outside.contains(e) ? outside.at(e) : e; });
      value = ir::substitute(value, place_);
    }
    return values;
  }

  bool is_few() const {
    arith::Facts facts;
    for (const Expr& condition : graph_.assumptions) facts.assume(condition);
    return arith::proves(updates_.size() <= most_compared_updates(scatter_), facts);
  }

  // The block's other stages may need the rest of its shared memory.
  bool has_room_for_copy() const {
    const std::int64_t most = updates_.size().constant().value_or(most_compared_updates(scatter_));
    return target_ != nullptr && 3 * most * i64.bytes() <= 2 * target_->shared_bytes;
  }

  // Adds a stage with an element for each update, which a block or a thread computes for its own.
  // Returns its values.
  Tuple add_guest(Definition definition) {
    for (const auto& axis : all_updates_.axes) {
      definition.axes.push_back(axis.var);
      definition.shape.push_back(axis.extent);
    }
    Node guest = make_node(std::move(definition));
    guest.host = key_;
    guest.host_axis = scatter_.loops[host_loop_].var;
    guest.memory = is_block_wide_ ? shared : local;
    if (is_block_wide_ && guest.definition.reduction &&
        std::ranges::any_of(scatter_.loops, &Loop::on_threads)) {
      guest.loops.back().index = all_threads;
    }
    Tuple values = read_all(guest.key, guest.definition.axes);
    graph_.insert_before(key_, std::move(guest));
    return values;
  }

  void find_places() {
    Definition places{.name = "places", .body = {reduction().where}};
    for (const Destination& to : reduction().destinations()) {
      places.body.push_back(select(reduction().where, cast(i64, to.index), 0));
    }
    const Tuple values = add_guest(std::move(places));
    taken_ = values[0];
    for (std::size_t i = 1; i < values.size(); ++i) {
      place_[reduction().destinations()[i - 1].axis] = cast(index_type, values[i]);
    }
  }

  // Whether the update of that number is not dropped. This reports no index out of range.
  Expr is_wanted(const Expr& number) const {
    const Expr wanted = ir::rewrite(reduction().where, [](const Expr& e) -> Expr {
      const bool checks =
          e->op == Op::select && ir::is_true(e->args[1]) && is_out_of_range(e->args[2]);
      return checks ? true : e;
    });
    return ir::substitute(wanted, updates_.point(number));
  }

  // Whether it goes to the same element as this one, which is taken. Its indices need no check, as
  // they are in range if they match.
  Expr meets(const Expr& number) const {
    const AxisMap other = updates_.point(number);
    Expr same = true;
    for (const Destination& to : reduction().destinations()) {
      same = arith::both(same, ir::substitute(to.index, other) == place_.at(to.axis));
    }
    const Expr wanted = is_wanted(number);
    return ir::is_true(wanted) ? same : select(wanted, same, false);
  }

  // The same, from a copy of the indices that a block loads once for all its updates.
  Expr meets_in_copy(const Expr& number) {
    const Destination& to = reduction().destinations()[0];
    const Var other("other");
    const Expr index = cast(i64, ir::substitute(to.index, updates_.point(other)));
    Definition copy{.name = "indices", .body = {select(is_wanted(other), index, -1)}};
    for (const auto& axis : all_updates_.axes) {
      if (ir::is_among(axis.var, combined_axes(scatter_))) continue;
      copy.axes.push_back(axis.var);
      copy.shape.push_back(axis.extent);
    }
    const Index element = joined({copy.axes.begin(), copy.axes.end()}, {number});
    copy.axes.push_back(other);
    copy.shape.push_back(updates_.size());
    Node guest = make_node(std::move(copy));
    guest.host = key_;
    guest.host_axis = scatter_.loops[*block_loop_].var;
    guest.memory = shared;
    guest.loops.back().index = all_threads;
    const Expr read = Tensor(guest.key, 0)(element);
    graph_.insert_before(key_, std::move(guest));
    return read == place_.at(to.axis);
  }

  // Finds the group by looking at every other update.
  Group compared(bool last_leads) {
    const Var other("other");
    const Expr own = cast(i32, updates_.number());
    const Reducer ends(
        {highest(i32), lowest(i32)},
        [](const Tuple& a, const Tuple& b) { return Tuple{min(a[0], b[0]), max(a[1], b[1])}; },
        Symmetry::bitwise);
    const Var first("first", i32);
    const Var last("last", i32);
    const bool copies = last_leads && is_block_wide_ && takes_several_ &&
                        reduction().destinations().size() == 1 && has_room_for_copy();
    // The bounds show that the copy need not hold the earlier updates.
    const Expr later = min(max(other, updates_.number() + 1), updates_.size() - 1);
    Definition group{.name = "group",
                     .reduction = Reduction{
                         .combiner = ends.combiner(),
                         .values = {cast(i32, other), cast(i32, other)},
                         .where = select(last_leads ? taken_ && other > updates_.number() : taken_,
                                         copies ? meets_in_copy(later) : meets(other), false),
                         .axes = {{other, 0, updates_.size()}},
                         .results = {first, last}}};
    group.body = last_leads ? Tuple{taken_ && last < own} : Tuple{first == own, last};
    const Tuple found = add_guest(std::move(group));
    if (last_leads) return {.leads = found[0]};
    return {found[0], updates_.number(), cast(index_type, found[1]) + 1, meets(member_), member_};
  }

  // Finds it as a run among the updates in the order of their elements.
  Group sorted(bool last_leads) {
    const SortedRuns runs = sort_into_runs(graph_, key_, target_);
    const Expr own = all_updates_.number();
    const Expr begin = cast(index_type, runs.begins(own));
    const Expr end = cast(index_type, runs.ends(own));
    const Expr leader = cast(index_type, runs.numbers(last_leads ? end - 1 : begin));
    const Expr leads = add_guest({.name = "group", .body = {taken_ && leader == own}})[0];
    return {leads, begin, end, true, cast(index_type, runs.numbers(member_)) % updates_.size()};
  }

  void replace_stage() {
    Node& node = graph_.at({key_, 0});
    const std::vector<Var> scattered = scattered_axes(node);
    std::erase_if(node.loops, [&](const Loop& loop) { return ir::is_among(loop.var, scattered); });
    for (Loop& loop : node.loops) loop.combines = false;
    if (result_.reduction) node.loops.push_back({member_, true});
    node.definition = std::move(result_);
    node.prefetches.clear();
    node.move_vector_last();
  }

  Graph& graph_;
  Key key_;
  const ir::TargetInfo* target_;
  Node scatter_;
  Box updates_;      // The reduction's axes.
  Box all_updates_;  // The steering axes, and then those.
  std::size_t host_loop_ = 0;
  std::optional<std::size_t> block_loop_;  // The last of the indices' loops that is on blocks.
  bool is_block_wide_ = true;   // Whether all the threads along x and y work on the same update.
  bool takes_several_ = false;  // Whether a block has more than one update.
  Var member_{"member"};
  Expr taken_;     // Whether the update is neither dropped nor out of range.
  AxisMap place_;  // Its index along each scattered axis.
  Definition result_;
};

bool has_many_updates(const Node& scatter) {
  const Definition& definition = scatter.definition;
  const AxisMap sizes = ir::zipped(definition.axes, definition.shape);
  Shape places;
  for (const Var& axis : scattered_axes(scatter)) places.push_back(sizes.at(axis));
  return arith::proves(updates_of(scatter).size() >= tensor::element_count(places), {});
}

}  // namespace

std::vector<Tensor> kept_inputs(const Node& scatter, const std::vector<Parameter>& parameters) {
  const Definition& definition = scatter.definition;
  if (!definition.is_scatter() || definition.body.size() != definition.types.size()) return {};
  const Index element(definition.axes.begin(), definition.axes.end());
  const Tuple untouched = values_given(definition, start_of(*definition.reduction));
  Definition updates = definition;
  updates.body.clear();
  updates.reduction->initial.clear();
  std::vector<Tensor> inputs;
  for (int i = 0; i < std::ssize(untouched); ++i) {
    const auto output = std::ranges::find(parameters, Tensor(scatter.key, i), &Parameter::tensor);
    if (output == parameters.end() || !output->overwritten.definition()) return {};
    const Tensor& input = inputs.emplace_back(output->overwritten);
    if (!arith::same_shape(input.shape(), definition.shape)) return {};
    const auto is_own = [&](const Expr& read) { return ir::equal(read, input(element)); };
    if (!is_own(without_no_ops(untouched[i])) || !reads_of(updates, input.definition()).empty() ||
        !std::ranges::all_of(reads_of(definition, input.definition()), is_own)) {
      return {};
    }
  }
  return inputs;
}

bool has_distinct_indices(const Node& scatter) {
  const Reduction& reduction = *scatter.definition.reduction;
  const std::vector<Var> updates = combined_axes(scatter);
  return std::ranges::all_of(reduction.axes, [&](const tensor::ReduceAxis& axis) {
    return ir::is_constant(axis.extent, 1) ||
           std::ranges::any_of(reduction.destinations(), [&](const Destination& to) {
             return follows(to.index, axis.var, updates);
           });
  });
}

bool last_update_wins(const Node& scatter) {
  const Reduction& reduction = *scatter.definition.reduction;
  const ir::Combiner& combiner = *reduction.combiner;
  Tuple update = reduction.values;
  for (std::size_t i = 0; i < update.size(); ++i) {
    if (update[i]->op != Op::constant) update[i] = combiner.later[i];
  }
  const Tuple before(combiner.earlier.begin(), combiner.earlier.end());
  return std::ranges::none_of(
      values_given(scatter.definition, combiner(before, update)), [&](const Expr& value) {
        return ir::contains(arith::simplify(value),
                            [&](const Expr& e) { return ir::is_among(e, combiner.earlier); });
      });
}

// Unless the last update wins, each element of a slice goes through the updates between a group's
// first and last.
std::int64_t most_compared_updates(const Node& scatter) {
  return last_update_wins(scatter) ? 4096 : 512;
}

std::map<Key, std::vector<Tensor>> make_scatters_sparse(Graph& graph,
                                                        const std::vector<Parameter>& parameters,
                                                        const ir::TargetInfo* target) {
  std::map<Key, std::vector<Tensor>> kept;
  std::vector<Key> spread;
  for (Node& node : graph.stages) {
    const std::vector<Tensor> inputs = kept_inputs(node, parameters);
    if (inputs.empty() || node.host || !node.clamped.empty() || combined_axes(node).empty())
      continue;
    const auto guest_reads = [&](const Tensor& input) {
      return std::ranges::any_of(graph.stages, [&](const Node& other) {
        return other.host && &root_of(graph, other) == &node &&
               !reads_of(other.definition, input.definition()).empty();
      });
    };
    if (std::ranges::any_of(inputs, guest_reads)) continue;
    if (spreads_updates(graph, node)) {
      spread.push_back(node.key);
    } else if (!runs_in_place(graph, node) || has_many_updates(node)) {
      continue;
    }
    for (int i = 0; i < std::ssize(inputs); ++i) {
      replace_reads(node.definition, inputs[i].definition(),
                    [&](const Expr& read) { return Tensor(node.key, i)(read->args); });
    }
    kept[node.key] = inputs;
  }
  for (const Key& key : spread) UpdateStage(graph, key, target).rewrite();
  return kept;
}

}  // namespace warpfold::scheduling
