#include "tensor/inlining.h"

#include <algorithm>

#include "tensor/reads.h"

namespace warpfold::tensor {
namespace {

using ir::Op;

// Of a transcendental function or a division; any other operation costs 1.
constexpr int cost_of_a_function = 16;
constexpr int most_repeated_cost = 2 * cost_of_a_function;
// Inlining a stage of several reads into several places multiplies them, along a whole chain.
constexpr std::size_t most_repeated_reads = 12;
// Compiling one kernel takes more than linear time, so a long chain of stages is cut into several.
constexpr int most_inlined_stages = 64;
constexpr int most_inlined_cost = 4096;

// A load under a condition on data is a masked one, which costs far more than a plain load.
bool has_masked_load(const Definition& stage) {
  const auto is_read = [](const Expr& e) { return e->op == Op::read; };
  bool found = false;
  for (const Expr& value : stage.body) {
    rewrite_guarded(value, true, [&](const Expr& e, const Expr& guard) {
      found = found || (is_read(e) && ir::contains(guard, is_read));
      return e;
    });
  }
  return found;
}

}  // namespace

int cost_of(const Definition& stage) {
  const auto& reduction = stage.reduction;
  Tuple values = reduction ? reduction->values : stage.body;
  if (reduction) std::ranges::copy(reduction->combiner->result, std::back_inserter(values));
  int cost = 0;
  ir::ExprSet seen;
  for (const Expr& value : values) {
    ir::visit(value, [&](const Expr& e) {
      if (e->args.empty() || e->type.is_index() || !seen.insert(e).second) return;
      cost += ir::is_costly(e) ? cost_of_a_function : 1;
    });
  }
  return cost;
}

bool is_cheap(const Definition& stage) {
  const auto has_function = [](const Expr& value) { return ir::contains(value, ir::is_costly); };
  return std::ranges::none_of(stage.body, has_function) && cost_of(stage) <= most_repeated_cost;
}

bool is_repeated(const Definition& reader, const Expr& read) {
  const auto misses = [&](const Expr& axis, const Expr& length) {
    return !ir::is_constant(length, 1) && !ir::uses(read, axis);
  };
  for (std::size_t d = 0; d < reader.axes.size(); ++d) {
    // A scatter has no loop over an axis that its updates are sent along.
    const auto is_axis = [&](const Destination& to) { return ir::equal(to.axis, reader.axes[d]); };
    if (std::ranges::any_of(reader.destinations(), is_axis)) continue;
    if (misses(reader.axes[d], reader.shape[d])) return true;
  }
  return reader.reduction && std::ranges::any_of(reader.reduction->axes, [&](const auto& axis) {
           return misses(axis.var, axis.extent);
         });
}

bool stands_alone(const Definition& stage) {
  return stage.is_scatter() || stage.is_fold() || stage.is_reverse_scan();
}

Inliner::Inliner(std::vector<Stage> stages) : stages_(std::move(stages)), growth_(stages_.size()) {}

std::set<std::size_t> Inliner::readers_of(std::size_t stage) const {
  std::set<std::size_t> readers;
  for (const Tensor& result : stages_[stage].results) {
    const auto found = readers_.find(result.definition().get());
    if (found != readers_.end()) readers.insert(found->second.begin(), found->second.end());
  }
  return readers;
}

Inlining Inliner::judge(std::size_t stage) const {
  const Definition& definition = *stages_[stage].definition;
  const std::size_t reads = reads_of(definition).size();
  const bool cheap = is_cheap(definition);
  const bool is_view =
      reads == 1 && definition.body.size() == 1 && definition.body[0]->op == Op::read;
  if (cheap && (is_view || reads == 0)) return Inlining::free;

  // The values of a tuple that are read at one index share their work.
  std::size_t places = 0;
  bool repeated = false;
  for (const std::size_t position : readers_of(stage)) {
    const Definition& reader = *stages_[position].definition;
    ir::ExprSet elements;
    for (const Expr& read : reads_of(reader)) {
      if (value_read(stage, read) < 0) continue;
      elements.insert(stages_[stage].results[0](read->args));
      repeated = repeated || is_repeated(reader, read);
    }
    places += elements.size();
  }
  if (places <= 1 && !repeated) return Inlining::moves_work;
  const bool few_reads = places <= 1 || reads <= 1 ||
                         (places * reads <= most_repeated_reads && !has_masked_load(definition));
  return cheap && few_reads ? Inlining::repeats_cheap_work : Inlining::repeats_costly_work;
}

bool Inliner::fits(std::size_t stage) const {
  return std::ranges::all_of(readers_of(stage), [&](std::size_t reader) {
    const Growth growth = growth_with(stage, reader);
    return growth.stages <= most_inlined_stages && growth.cost <= most_inlined_cost;
  });
}

void Inliner::keep(std::size_t stage) {
  for_each_expr(*stages_[stage].definition, [&](const Expr& e) { note_reads(e, stage); });
}

void Inliner::substitute(std::size_t stage, const Simplify& simplify) {
  const Definition& definition = *stages_[stage].definition;
  for (const std::size_t position : readers_of(stage)) {
    Definition& reader = *stages_[position].definition;
    growth_[position] = growth_with(stage, position);
    replace_reads(reader, nullptr, [&](const Expr& read) {
      const int component = value_read(stage, read);
      if (component < 0) return read;
      ir::ExprMap<Expr> index;
      for (std::size_t d = 0; d < read->args.size(); ++d) index[definition.axes[d]] = read->args[d];
      Expr value = ir::substitute(definition.body[component], index);
      if (simplify) value = simplify(value, reader);
      note_reads(value, position);
      return value;
    });
  }
}

int Inliner::value_read(std::size_t stage, const Expr& e) const {
  if (e->op != Op::read) return -1;
  const std::vector<Tensor>& results = stages_[stage].results;
  const auto found = std::ranges::find(results, tensor_of(e));
  return found == results.end() ? -1 : static_cast<int>(found - results.begin());
}

// Lowering repeats a stage for each place that reads it, and under each guard of that place.
Inliner::Growth Inliner::growth_with(std::size_t stage, std::size_t reader) const {
  int copies = 0;
  for_each_expr(*stages_[reader].definition, [&](const Expr& value) {
    rewrite_guarded(value, true, [&](const Expr& e, const Expr&) {
      copies += value_read(stage, e) >= 0 ? 1 : 0;
      return e;
    });
  });
  const Growth& before = growth_[reader];
  return {before.stages + 1, before.cost + copies * cost_of(*stages_[stage].definition)};
}

void Inliner::note_reads(const Expr& e, std::size_t reader) {
  ir::visit(e, [&](const Expr& part) {
    if (part->op == Op::read) readers_[part->source.get()].insert(reader);
  });
}

}  // namespace warpfold::tensor
