// Emits a scatter that runs in place, in three passes over its loops: to initialize the elements,
// to apply the updates, and for the epilogue. The second pass leaves out the loops of the scattered
// axes, whose values follow from each update's indices. In a sparse scatter the other two do so
// too.
#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "arith/simplify.h"
#include "scheduling/emit/accumulation.h"
#include "scheduling/emit/emit.h"
#include "scheduling/emit/stage_emitter.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/scatter.h"

namespace warpfold::scheduling {
namespace {

using arith::both;
using ir::Block;
using ir::guarded;

// A CPU thread that owns a part of the output filters this many updates, and then applies its own.
constexpr int batch = 256;
// How many updates' indices are loaded ahead into registers: to be applied, and to be filtered.
constexpr int updates_at_once = 8;
constexpr int filtered_at_once = 4;

// For a sparse scatter: whether value i is just result i, and starts as the output's own element.
// The updates can then be applied to the outputs, with no pass before or after.
bool updates_outputs(const Node& node) {
  const tensor::Definition& definition = node.definition;
  const tensor::Reduction& reduction = *definition.reduction;
  const std::vector<bool> needed =
      carried_values(*reduction.combiner, reduction.results, definition.body);
  if (reduction.initial.size() < definition.body.size()) return false;
  for (int i = 0; i < std::ssize(needed); ++i) {
    if (needed[i] != (i < std::ssize(definition.body))) return false;
    if (!needed[i]) continue;
    const Expr own = Tensor(node.key, i)({definition.axes.begin(), definition.axes.end()});
    if (!ir::equal(definition.body[i], reduction.results[i]) ||
        !ir::equal(reduction.initial[i], own))
      return false;
  }
  return true;
}

// For each result, the tensor that it accumulates in: one of the stage's own where the types allow,
// or else a temporary. None for a result that is not needed.
std::vector<Tensor> accumulators(const Node& node, bool sparse, Globals& globals) {
  const tensor::Definition& definition = node.definition;
  std::vector<Tensor> unused;
  for (int i = 0; i < std::ssize(definition.types); ++i) unused.emplace_back(node.key, i);
  for (const Expr& read : reads_of({.body = definition.body})) {
    std::erase(unused, globals.find(tensor::tensor_of(read))->overwriter);
  }
  if (sparse && !updates_outputs(node)) unused.clear();
  const std::vector<bool> needed = carried_values(*definition.reduction->combiner,
                                                  definition.reduction->results, definition.body);
  std::vector<Tensor> sums(needed.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (!needed[i]) continue;
    const DType type = definition.reduction->results[i]->type;
    if (const auto own = std::ranges::find(unused, type, &Tensor::type); own != unused.end()) {
      sums[i] = *own;
      unused.erase(own);
      continue;
    }
    sums[i] = placeholder(node.name() + "_sum", definition.shape, type);
    globals.add_temporary(sums[i]);
  }
  return sums;
}

// A buffer cannot have an index type.
Tuple as_data(Tuple values) {
  for (Expr& value : values) value = value->type.is_index() ? cast(i64, value) : value;
  return values;
}

// The update that the loops are at.
struct Update {
  // With the first of `values` as its indices.
  Block applied(const Tuple& values) const {
    Block out;
    for (std::size_t i = 0; i < names.size(); ++i) {
      out.emplace_back(ir::Let{names[i], cast(index_type, values[i])});
    }
    ir::append(out, step);
    return ir::instantiate(std::move(out), {});
  }

  Block alone() const {
    Block out = test;
    ir::append(out, guarded(taken, applied(indices)));
    return out;
  }

  Block test;  // Reports any index out of range.
  Expr taken;
  Tuple indices;
  std::vector<Var> names;  // For the indices, in `step`.
  Block step;
  Block hints;  // Prefetches, which a few updates share.
  int at_once = 1;
};

// Loads several updates' indices before it applies any, as a processor may hold a load back until
// it knows the address of every earlier store. If all of them are taken, one branch serves them
// all.
Block in_rounds(const Var& own, const Expr& trips, const Update& update) {
  const Var round("round");
  const Expr first = round * update.at_once;
  const auto one_by_one = [&](const Expr& begin, const Expr& end) {
    return ir::instantiate({ir::For{own, begin, end, {}, update.alone()}}, {});
  };
  Expr is_usual = update.taken;
  for (const ir::Stmt& report : update.test)
    is_usual = is_usual && !report.as<ir::Store>()->predicate;

  Block body = ir::substitute(update.hints, {{own, first}});
  Expr all_usual = true;
  Block together;
  Block steps;
  for (int lane = 0; lane < update.at_once; ++lane) {
    const ir::ExprMap<Expr> here{{own, first + lane}};
    const Tuple indices = ir::substitute_all(update.indices, here);
    all_usual = both(all_usual, ir::substitute(is_usual, here));
    ir::append(steps, ir::substitute(update.applied(held(as_data(indices), together)), here));
  }
  ir::append(together, std::move(steps));
  body.emplace_back(
      ir::If{all_usual, std::move(together), one_by_one(first, first + update.at_once)});
  const Expr rounds = trips / update.at_once;
  Block out{ir::For{round, 0, rounds, {}, std::move(body)}};
  ir::append(out, one_by_one(rounds * update.at_once, trips));
  return out;
}

// A loop that evaluates `values` for `count` iterations before it passes any of them to `use`.
Block ahead(KernelMemory& memory, const Nest& nest, const Var& counter, const Expr& begin,
            const Expr& end, int count, Block hints, Block test, const Tuple& values,
            const std::function<Block(Tuple)>& use) {
  const Var round("round");
  const Var lane("lane");
  const Expr iteration = begin + round * count + lane;
  const Cells waiting(memory, nest, "_ahead", as_data(values), {{lane, count, count}});
  Block body = ir::substitute(std::move(hints), {{counter, begin + round * count}});
  for (Block pass : {waiting.store(as_data(values), std::move(test)), use(waiting.load())}) {
    pass = guarded(iteration < end, ir::substitute(std::move(pass), {{counter, iteration}}));
    ir::append(body, ir::instantiate({ir::For{lane, 0, count, ir::LoopKind::unrolled, pass}}, {}));
  }
  return {ir::For{round, 0, ceil_div(end - begin, count), {}, std::move(body)}};
}

// Lists the updates of a batch that are taken, with no branch, and then applies those.
Block filtered(const Var& own, const Expr& trips, const Update& update, KernelMemory& memory,
               const Nest& nest) {
  Tuple found = update.indices;
  const Var group("group");
  const Var entry("entry");
  const Var listed("listed");
  const Cells count(memory, nest, "_count", as_data({listed}), {});
  const Expr end = cast(index_type, count.load()[0]);
  found.push_back(own);
  const Cells list(memory, nest, "_own", as_data(found), {{end, batch, batch}});
  Tuple tested = found;
  tested.push_back(update.taken);
  Block body = count.store({ir::constant(i64, 0)});
  ir::append(body, ahead(memory, nest, own, group * batch, min((group + 1) * batch, trips),
                         filtered_at_once, update.hints, update.test, tested, [&](Tuple held) {
                           const Expr more = count.load()[0] + cast(i64, held.back());
                           held.pop_back();
                           return count.store({more}, list.store(as_data(held)));
                         }));
  body.emplace_back(ir::Let{listed, end});
  ir::append(body, ahead(memory, nest, entry, 0, listed, std::min(update.at_once, filtered_at_once),
                         {}, {}, list.at(entry).load(), [&](const Tuple& held) {
                           return ir::substitute(update.applied(held),
                                                 {{own, cast(index_type, held.back())}});
                         }));
  return {ir::For{group, 0, ceil_div(trips, batch), {}, std::move(body)}};
}

class ScatterEmitter {
 public:
  // Each CPU thread takes one run of the loop at `shared_out`, if any. This one takes run `part`.
  ScatterEmitter(const KernelNests& kernel, KernelMemory& memory, const Globals& globals,
                 std::vector<Tensor> sums, std::optional<std::size_t> shared_out, Expr part,
                 bool gpu)
      : nest_(kernel.nests.front()),
        node_(nest_.node),
        reduction_(*node_.definition.reduction),
        memory_(memory),
        globals_(globals),
        sums_(std::move(sums)),
        shared_out_(shared_out),
        part_(std::move(part)),
        gpu_(gpu),
        elements_(nest_.elements(nest_.offsets)) {}

  Block emit(bool sparse) {
    const std::vector<Var> scattered = loops_from(node_, scattered_axes(node_));
    Positions outer;
    Positions of_elements;
    Positions of_updates;
    for (std::size_t i = 0; i < node_.loops.size(); ++i) {
      const Loop& loop = node_.loops[i];
      if (loop.is_spread()) continue;
      const bool is_scattered = ir::is_among(loop.var, scattered);
      if (!loop.combines && !is_scattered && of_updates.empty()) {
        outer.push_back(i);
        continue;
      }
      if (is_scattered) of_destinations_.push_back(i);
      if (!loop.combines) of_elements.push_back(i);
      if (!is_scattered) of_updates.push_back(i);
    }
    Block body = apply(of_updates, &ScatterEmitter::combine);
    const auto between = [&](Block before, Block after) {
      ir::append(before, std::move(body));
      ir::append(before, std::move(after));
      body = std::move(before);
    };
    if (!sparse) {
      const Expr live = tail_guard(node_, node_.definition.axes, nest_.offsets, nest_.extents);
      between(over(of_elements, guarded(live, start(live))),
              over(of_elements, guarded(live, finish(live))));
    } else if (!updates_outputs(node_)) {
      between(apply(of_updates, &ScatterEmitter::start_at),
              apply(of_updates, &ScatterEmitter::finish_at));
    }
    return over(outer, std::move(body));
  }

 private:
  // This thread's first iteration of a loop or, with `next`, the one after its last.
  Expr limit(std::size_t position, int next) const {
    const Expr& trips = nest_.trip_counts[position];
    if (position != shared_out_) return trips * next;
    return min(ceil_div(trips, ir::cpu_threads()) * (part_ + next), trips);
  }

  Block over(const Positions& positions, Block body) const {
    for (const std::size_t i : std::views::reverse(positions)) {
      body = {ir::For{nest_.variable(i), arith::simplify(limit(i, 0)), arith::simplify(limit(i, 1)),
                      node_.loops[i].kind, std::move(body)}};
    }
    return ir::instantiate(std::move(body), {});
  }

  Expr place(const Tensor& sum, const AxisMap& element) const {
    const std::vector<Var>& axes = node_.definition.axes;
    return globals_.index(sum, ir::substitute_all({axes.begin(), axes.end()}, element));
  }

  Tuple load(const AxisMap& element) const {
    Tuple values = reduction_.combiner->identity;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!sums_[i].definition()) continue;
      values[i] = ir::load(globals_.find(sums_[i])->buffer, place(sums_[i], element));
    }
    return values;
  }

  void store(const AxisMap& element, const Tuple& tuple, Block& out) const {
    const Tuple values = held(tuple, out);
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!sums_[i].definition()) continue;
      out.emplace_back(
          ir::Store{globals_.find(sums_[i])->buffer, place(sums_[i], element), values[i]});
    }
  }

  // The prefetches that move with any of these loops, and with none of `inner`.
  Block prefetches(const Positions& loops, const Positions& inner = {}) const {
    Block out;
    memory_.prefetch(nest_, {}, out);
    std::erase_if(out, [&](const ir::Stmt& hint) {
      const auto moves = [&](std::size_t i) {
        return ir::uses(hint.as<ir::Prefetch>()->index, nest_.variable(i));
      };
      return std::ranges::none_of(loops, moves) || std::ranges::any_of(inner, moves);
    });
    return out;
  }

  Block start(const Expr& live) {
    Block out;
    const Tuple initial = memory_.lower(nest_, reduction_.initial, live, out);
    store(elements_, initial.empty() ? reduction_.combiner->identity : initial, out);
    return out;
  }

  Block finish(const Expr& live) {
    const Tuple& body = node_.definition.body;
    bool done = true;
    for (int i = 0; i < std::ssize(body); ++i) {
      const std::size_t sum = std::ranges::find(sums_, Tensor(node_.key, i)) - sums_.begin();
      done = done && sum < sums_.size() && ir::equal(body[i], reduction_.results[sum]);
    }
    if (done) return {};
    Block out;
    const Tuple sums = load(elements_);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      out.emplace_back(ir::Let{reduction_.results[i], sums[i]});
    }
    memory_.store(nest_, held(memory_.lower(nest_, body, live, out), out), live, out);
    return out;
  }

  // What a pass does for an update. `to` has the index of each scattered axis.
  using Step = void (ScatterEmitter::*)(const AxisMap& to, Block& out);

  AxisMap element_at(AxisMap to) const {
    to.insert(elements_.begin(), elements_.end());
    return to;
  }

  void combine(const AxisMap& to, Block& out) {
    const AxisMap element = element_at(to);
    const Tuple values = memory_.lower(nest_, reduction_.values, true, out);
    store(element, (*reduction_.combiner)(load(element), values), out);
  }

  void start_at(const AxisMap& to, Block& out) {
    const Tuple initial =
        memory_.lower(nest_, ir::substitute_all(reduction_.initial, to), true, out);
    store(element_at(to), initial.empty() ? reduction_.combiner->identity : initial, out);
  }

  // It starts the element afresh, so that finishing it again for a repeated index changes nothing.
  void finish_at(const AxisMap& to, Block& out) {
    const AxisMap element = element_at(to);
    const Tuple sums = load(element);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      out.emplace_back(ir::Let{reduction_.results[i], sums[i]});
    }
    const Tuple values =
        held(memory_.lower(nest_, ir::substitute_all(node_.definition.body, to), true, out), out);
    for (int i = 0; i < std::ssize(values); ++i) {
      const Tensor output(node_.key, i);
      out.emplace_back(ir::Store{globals_.find(output)->buffer, place(output, element), values[i]});
    }
    start_at(to, out);
  }

  // An update's indices are read once, outside the loops that they do not depend on.
  Block apply(Positions outer, Step step) {
    Tuple indices;
    for (const Destination& to : reduction_.destinations()) indices.push_back(to.index);
    const auto decides = [&](std::size_t position) {
      const auto uses_loop = [&](const Expr& e) {
        return ir::uses(ir::substitute(e, elements_), nest_.variable(position));
      };
      return uses_loop(reduction_.where) || std::ranges::any_of(indices, uses_loop);
    };
    Positions inner;
    for (; !outer.empty() && !decides(outer.back()); outer.pop_back()) {
      inner.insert(inner.begin(), outer.back());
    }

    std::vector<Var> axes = unscattered_axes(node_);
    std::ranges::copy(combined_axes(node_), std::back_inserter(axes));
    const Expr live = tail_guard(node_, axes, nest_.offsets, nest_.extents);
    Expr present = true;
    for (const Expr& part : arith::conjuncts(live)) {
      const auto varies = [&](std::size_t i) { return ir::uses(part, nest_.variable(i)); };
      if (std::ranges::none_of(inner, varies)) present = both(present, part);
    }

    Update update;
    update.taken = both(present, memory_.lower(nest_, {reduction_.where}, present, update.test)[0]);
    update.indices = memory_.lower(nest_, indices, update.taken, update.test);
    update.at_once = inner.empty() && !gpu_ ? updates_at_once : 1;
    AxisMap names;
    AxisMap destination;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const Expr& axis = reduction_.destinations()[i].axis;
      names[axis] = update.names.emplace_back("index");
      destination[axis] = update.indices[i];
    }
    Positions unavailable = of_destinations_;
    Block work = prefetches(inner, unavailable);
    std::ranges::copy(inner, std::back_inserter(unavailable));
    update.hints = prefetches(outer, unavailable);
    (this->*step)(names, work);
    update.step = over(inner, guarded(live, std::move(work)));

    Block body = each_taken(outer, update, false);
    if (shared_out_) {
      const Expr iteration =
          coordinates_of(node_, destination, nest_.extents).at(node_.loops[*shared_out_].var);
      update.taken =
          update.taken && limit(*shared_out_, 0) <= iteration && iteration < limit(*shared_out_, 1);
      body = {ir::If{ir::cpu_threads() == 1, std::move(body), each_taken(outer, update, true)}};
    }
    // Reads were proved in range for a stage that has elements and updates.
    Expr any = true;
    for (const Var& axis : node_.definition.axes) any = both(any, nest_.extents.at(axis) > 0);
    for (const Var& axis : combined_axes(node_)) any = both(any, nest_.extents.at(axis) > 0);
    return guarded(any, std::move(body));
  }

  // `filters` says that a branch on whether an update is taken would often be mispredicted.
  Block each_taken(Positions loops, const Update& update, bool filters) {
    if (loops.empty() || !node_.loops[loops.back()].is_plain() ||
        (!filters && update.at_once == 1)) {
      Block body = update.hints;
      ir::append(body, update.alone());
      return over(loops, std::move(body));
    }
    const Var own = nest_.variable(loops.back());
    const Expr trips = nest_.trip_counts[loops.back()];
    loops.pop_back();
    return over(loops, filters ? filtered(own, trips, update, memory_, nest_)
                               : in_rounds(own, trips, update));
  }

  const Nest& nest_;
  const Node& node_;
  const tensor::Reduction& reduction_;
  KernelMemory& memory_;
  const Globals& globals_;
  std::vector<Tensor> sums_;
  std::optional<std::size_t> shared_out_;
  Expr part_;
  bool gpu_;
  AxisMap elements_;
  Positions of_destinations_;  // The loops of the scattered axes.
};

}  // namespace

ir::Function emit_scatter(Node node, bool sparse, const arith::Facts& facts,
                          const ir::ExprSet& scalars, Globals& globals,
                          const ir::TargetInfo* target) {
  // A parallel loop of a scattered axis is cut into one run for each thread.
  node.move_vector_last();
  std::optional<std::size_t> shared_out;
  for (const Var& loop : loops_from(node, scattered_axes(node))) {
    const std::size_t position = *node.position_of(loop);
    if (std::exchange(node.loops[position].parallel, false)) shared_out = position;
  }
  const auto dimension = static_cast<int>(std::ranges::count_if(node.loops, &Loop::parallel));
  const Graph alone{{node}};
  KernelNests kernel = infer_nests(alone, alone.stages[0], facts, scalars, target);
  if (shared_out) kernel.grid[dimension] = ir::cpu_threads();
  std::vector<Tensor> sums = accumulators(node, sparse, globals);
  KernelMemory memory(kernel, globals, target);
  Block body = ScatterEmitter(kernel, memory, globals, std::move(sums), shared_out,
                              shared_out ? ir::block_index(dimension) : Var(),
                              target != nullptr && target->gpu)
                   .emit(sparse);
  return {node.name(), kernel.grid, kernel.threads, std::move(memory).allocations(),
          std::move(body)};
}

}  // namespace warpfold::scheduling
