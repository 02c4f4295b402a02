// A scatter that runs in place. Its loops are passed three times: to start the elements, to apply
// the updates, and to finish the elements. The second pass leaves out the loops of the scattered
// axes, whose values follow from each update's indices.
#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "scheduling/cells.h"
#include "scheduling/reads.h"
#include "scheduling/scatter.h"

namespace warpfold::scheduling {
namespace {

using arith::both;
using ir::Block;
using Positions = std::vector<std::size_t>;

constexpr int workspace_alignment = 256;
// How many updates a CPU thread looks through for its own before it applies those.
constexpr int batch = 512;

Block guarded(const Expr& condition, Block body) { return {ir::If{condition, std::move(body)}}; }

// The results that the body needs, and those that they are combined from.
std::vector<bool> needed_results(const tensor::Definition& definition) {
  const ir::Combiner& combiner = *definition.reduction->combiner;
  std::vector<bool> needed;
  for (const Var& result : definition.reduction->results) {
    needed.push_back(
        std::ranges::any_of(definition.body, [&](const Expr& e) { return ir::uses(e, result); }));
  }
  for (std::size_t round = 1; round < needed.size(); ++round) {
    for (std::size_t i = 0; i < needed.size(); ++i) {
      for (std::size_t j = 0; j < needed.size() && needed[i]; ++j) {
        needed[j] = needed[j] || ir::uses(combiner.result[i], combiner.earlier[j]);
      }
    }
  }
  return needed;
}

// For each result, the tensor that it accumulates in: one of the stage's own where the types allow,
// or else a temporary. None for a result that is not needed.
std::vector<Tensor> accumulators(const Node& node, Globals& globals,
                                 std::vector<ir::Buffer>& temporaries) {
  const tensor::Definition& definition = node.definition;
  std::vector<Tensor> unused;
  for (int i = 0; i < std::ssize(definition.types); ++i) unused.emplace_back(node.key, i);
  for (const Expr& read : reads_of({.body = definition.body})) {
    std::erase(unused, globals.find(tensor::tensor_of(read))->overwriter);
  }
  const std::vector<bool> needed = needed_results(definition);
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
    const Expr size = flat_size(global_place(definition.shape, definition.shape, {}));
    temporaries.push_back(ir::make_buffer({sums[i].name(), type, {}, size, workspace_alignment}));
    globals.tensors[{sums[i].definition(), 0}] = {temporaries.back()};
  }
  return sums;
}

class ScatterEmitter {
 public:
  // CPU threads share out the loop at `shared_out`, if there is one, by `part`.
  ScatterEmitter(const KernelNests& kernel, KernelMemory& memory, const Globals& globals,
                 std::vector<Tensor> sums, std::optional<std::size_t> shared_out, Expr part)
      : nest_(kernel.nests.front()),
        node_(nest_.node),
        reduction_(*node_.definition.reduction),
        memory_(memory),
        globals_(globals),
        sums_(std::move(sums)),
        shared_out_(shared_out),
        part_(std::move(part)),
        elements_(nest_.elements(nest_.offsets)) {}

  Block emit() {
    const std::vector<Var> scattered = loops_from(node_, scattered_axes(node_));
    const ir::ExprSet is_scattered(scattered.begin(), scattered.end());
    Positions outer;
    Positions of_elements;
    Positions of_updates;
    for (std::size_t i = 0; i < node_.loops.size(); ++i) {
      const Loop& loop = node_.loops[i];
      if (loop.is_spread()) continue;
      if (!loop.combines && !is_scattered.contains(loop.var) && of_updates.empty()) {
        outer.push_back(i);
        continue;
      }
      if (!loop.combines) of_elements.push_back(i);
      if (!is_scattered.contains(loop.var)) of_updates.push_back(i);
    }
    const Expr live = tail_guard(node_, node_.definition.axes, nest_.offsets, nest_.extents);
    Block body = over(of_elements, guarded(live, start(live)));
    ir::append(body, apply(of_updates));
    ir::append(body, over(of_elements, guarded(live, finish(live))));
    return over(outer, std::move(body));
  }

 private:
  Var variable(std::size_t position) const {
    return Var(nest_.offsets.at(node_.loops[position].var));
  }

  // This thread's first iteration of a loop or, with `next`, the one after its last.
  Expr limit(std::size_t position, int next) const {
    const Expr& trips = nest_.trip_counts[position];
    if (position != shared_out_) return trips * next;
    return min(ceil_div(trips, ir::cpu_threads()) * (part_ + next), trips);
  }

  Block over(const Positions& positions, Block body) const {
    for (const std::size_t i : std::views::reverse(positions)) {
      body = {ir::For{variable(i), arith::simplify(limit(i, 0)), arith::simplify(limit(i, 1)),
                      node_.loops[i].kind, std::move(body)}};
    }
    return ir::instantiate(std::move(body), {});
  }

  Tuple lower(const Tuple& values, const Expr& guard, Block& out) {
    Tuple lowered;
    for (const Expr& value : values) lowered.push_back(memory_.lower(nest_, value, guard, out));
    return lowered;
  }

  Expr place(const Tensor& sum, const AxisMap& element) const {
    std::vector<Expr> indices;
    for (const Var& axis : node_.definition.axes) indices.push_back(element.at(axis));
    return globals_.index(sum, indices);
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

  Block start(const Expr& live) {
    Block out;
    const Tuple initial = lower(reduction_.initial, live, out);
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
    memory_.store(nest_, held(lower(body, live, out), out), live, out);
    return out;
  }

  // An update's indices are read once, outside the loops that they do not depend on.
  Block apply(Positions outer) {
    Tuple indices;
    for (const Destination& to : reduction_.destinations) indices.push_back(to.index);
    const auto decides = [&](std::size_t position) {
      const auto uses_loop = [&](const Expr& e) {
        return ir::uses(ir::substitute(e, elements_), variable(position));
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
      const auto varies = [&](std::size_t i) { return ir::uses(part, variable(i)); };
      if (std::ranges::none_of(inner, varies)) present = both(present, part);
    }

    Block test;
    Expr taken = both(present, lower({reduction_.where}, present, test)[0]);
    Block step;
    indices = lower(indices, true, step);
    indices = held(std::move(indices), step);
    AxisMap element = elements_;
    AxisMap destination;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      element[reduction_.destinations[i].axis] = indices[i];
      destination[reduction_.destinations[i].axis] = indices[i];
    }
    Block combine;
    const Tuple values = lower(reduction_.values, true, combine);
    store(element, (*reduction_.combiner)(load(element), values), combine);
    ir::append(step, over(inner, guarded(live, std::move(combine))));

    Block every = test;
    ir::append(every, guarded(taken, step));
    Block body = over(outer, std::move(every));
    if (shared_out_) {
      for (const Destination& to : reduction_.destinations) {
        destination[to.axis] = lower({to.index}, taken, test)[0];
      }
      const Expr iteration =
          coordinates_of(node_, destination, nest_.extents).at(node_.loops[*shared_out_].var);
      taken = taken && limit(*shared_out_, 0) <= iteration && iteration < limit(*shared_out_, 1);
      body = {ir::If{ir::cpu_threads() == 1, std::move(body),
                     only_where(taken, outer, std::move(test), std::move(step))}};
    }
    // Reads were proved in range for a stage that has elements and updates.
    Expr any = true;
    for (const Var& axis : node_.definition.axes) any = both(any, nest_.extents.at(axis) > 0);
    for (const Var& axis : combined_axes(node_)) any = both(any, nest_.extents.at(axis) > 0);
    return guarded(any, std::move(body));
  }

  // Whose an update is cannot be predicted, so a thread lists its own with no branch.
  Block only_where(const Expr& taken, Positions loops, Block test, Block step) {
    if (loops.empty() || !node_.loops[loops.back()].is_plain()) {
      ir::append(test, guarded(taken, std::move(step)));
      return over(loops, std::move(test));
    }
    const Var own = variable(loops.back());
    const Expr trips = nest_.trip_counts[loops.back()];
    loops.pop_back();
    const auto cells = [&](const std::string& name, int size) {
      return memory_.allocate(nest_, name, {i64}, ir::Scope::local, {{0, size, size}})[0];
    };
    const ir::Buffer list = cells("_own", batch);
    const ir::Buffer count = cells("_count", 1);
    const Expr listed = ir::load(count, 0);
    test.emplace_back(ir::Store{list, cast(index_type, listed), cast(i64, own)});
    test.emplace_back(ir::Store{count, 0, listed + cast(i64, taken)});
    const Var group("group");
    const Var entry("entry");
    step.insert(step.begin(), ir::Let{own, cast(index_type, ir::load(list, entry))});
    Block body{ir::Store{count, 0, ir::constant(i64, 0)}};
    const Expr end = min((group + 1) * batch, trips);
    ir::append(body, ir::instantiate({ir::For{own, group * batch, end, {}, std::move(test)}}, {}));
    body.emplace_back(ir::For{entry, 0, cast(index_type, listed), {}, std::move(step)});
    return over(loops, {ir::For{group, 0, ceil_div(trips, batch), {}, std::move(body)}});
  }

  const Nest& nest_;
  const Node& node_;
  const tensor::Reduction& reduction_;
  KernelMemory& memory_;
  const Globals& globals_;
  std::vector<Tensor> sums_;
  std::optional<std::size_t> shared_out_;
  Expr part_;
  AxisMap elements_;
};

}  // namespace

ir::Function emit_scatter(Node node, const arith::Facts& facts, const ir::ExprSet& scalars,
                          Globals& globals, std::vector<ir::Buffer>& temporaries,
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
  std::vector<Tensor> sums = accumulators(node, globals, temporaries);
  KernelMemory memory(kernel, globals, target);
  Block body = ScatterEmitter(kernel, memory, globals, std::move(sums), shared_out,
                              shared_out ? ir::block_index(dimension) : Var())
                   .emit();
  return {node.name(), kernel.grid, kernel.threads, std::move(memory).allocations(),
          std::move(body)};
}

}  // namespace warpfold::scheduling
