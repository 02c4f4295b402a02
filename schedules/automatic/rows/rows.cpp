#include "schedules/automatic/rows/rows.h"

#include <algorithm>

#include "arith/simplify.h"
#include "schedules/automatic/transposes.h"
#include "schedules/tiling/loops.h"
#include "scheduling/reads.h"
#include "tensor/one_pass.h"

namespace warpfold::ops {
namespace {

using scheduling::Node;
using scheduling::reads_of;
using tensor::Definition;

bool tile(const Context& context, const Fusion& fusion) {
  if (fusion.sizes.empty()) return true;
  if (fusion.members.size() == 1 && !fusion.combines() &&
      try_tile_transpose(context.schedule, fusion.root(), context.target, context.choices)) {
    return true;
  }
  return (context.target.is_gpu() ? tile_for_gpu : tile_for_cpu)({context, fusion});
}

// For a stage that has a new formula, and so is not among the Stages.
void tile_alone(const Context& context, const Tensor& stage) {
  const std::vector<Node> nodes{*context.schedule.graph().find(stage.definition())};
  tile(context, fuse(nodes[0], nodes, [](const Node&) { return false; }));
}

// Makes `node` a copy of the values of `stage`, from value `first` on.
Stage read_from(Schedule schedule, const Node& node, const Tensor& stage, int first) {
  const Tensor own(node.key, 0);
  schedule.redefine(own, compute(node.name(), stage.shape(), [&](const Index& row) {
                      Tuple values;
                      for (int i = 0; i < std::ssize(node.key->types); ++i) {
                        values.push_back(Tensor(stage.definition(), first + i)(row));
                      }
                      return values;
                    })[0]);
  return schedule[own];
}

// A CPU keeps the state of strided rows in memory, where a large one costs more than a pass.
bool cpu_prefers_two_passes(const Context& context, const Fusion& alone, const Definition& form) {
  if (!reduces_long_rows(form)) return true;
  const LoopOrder order(alone, context.target);
  return form.reduction->values.size() > 2 && !order.contiguous &&
         context.choices.holds(order.length <= longest_strided_mean);
}

// For a reduction that has a kernel to itself, and needs an earlier one over the same rows. Returns
// whether one kernel now does the work of both.
bool try_one_pass(const Context& context, Stages& stages, const Fusion& alone) {
  const Node& second = *alone.root().node;
  const std::vector<Node>& nodes = stages.nodes();
  for (const Expr& read : reads_of(second.definition)) {
    const auto first = std::ranges::find(nodes, tensor::tensor_of(read).definition(), &Node::key);
    if (first == nodes.end() || !stages.needs_kernel(*first)) continue;
    auto form = tensor::one_pass_form(*first->key, first->definition, second.definition);
    if (!form) continue;
    if (!context.target.is_gpu() && cpu_prefers_two_passes(context, alone, *form)) continue;
    const bool replaces_both = form->body.size() > 1;
    const bool is_shared = first->output || std::ranges::any_of(nodes, [&](const Node& other) {
                             return !other.inlined && &other != &second &&
                                    !reads_of(other.definition, first->key).empty();
                           });
    Tensor merged(replaces_both ? second.key : first->key, 0);
    if (!replaces_both || !is_shared) {
      if (replaces_both) form->body.erase(form->body.begin());
      form->types = merged.definition()->types;
      context.schedule.redefine(merged, stage_of(*form));
    } else if (!first->output && !second.output) {
      merged = stage_of(*form);
      read_from(context.schedule, *first, merged, 0).compute_inline();
      read_from(context.schedule, second, merged, 1).compute_inline();
    } else {
      continue;
    }
    tile_alone(context, merged);
    stages.place(*first);
    return replaces_both;
  }
  return false;
}

}  // namespace

void add_row_kernel(const Context& context, Stages& stages, const Node& root) {
  if (const auto beside = stages.fuse_with_column_sums(root); beside && tile(context, *beside)) {
    return stages.place(*beside);
  }
  const Fusion fusion = stages.fuse_into(root);
  if (fusion.members.size() > 1 && tile(context, fusion)) return stages.place(fusion);

  Fusion alone = stages.dissolve(fusion);
  // A GPU still takes the root by rows, so that a thread loads a row's statistics only once.
  if (context.target.is_gpu() && fusion.combines() && fusion.root().is_whole() && !fusion.groups) {
    alone.along = fusion.along;
  }
  if (!try_one_pass(context, stages, alone)) tile(context, alone);
  stages.place(alone);
}

RowKernel::RowKernel(const Context& context, const Fusion& stages)
    : Context(context),
      fusion(stages),
      // A tuned tile would hold for one batch size alone.
      knobs(target.is_batch_invariant() ? Knobs()
                                        : Knobs("automatic", {fusion.root().tensor}, target)),
      order(fusion, target) {}

bool RowKernel::is_feasible() const {
  if (!fusion.groups && !fusion.column_sums) return true;
  if (!order.contiguous) return false;
  if (!fusion.groups)
    return !is_in_place(fusion.root().tensor) && !is_in_place(fusion.column_sums->tensor);
  // A fused loop's quotient and remainder cancel only if they cannot divide by zero.
  Choices::Conditions conditions{fusion.groups->whole % fusion.groups->count == 0};
  for (std::size_t axis = 0; axis < fusion.sizes.size(); ++axis) {
    if (fusion.along[axis]) conditions.push_back(fusion.sizes[axis] > 0);
  }
  return choices.choose({conditions, {}}) == 0;
}

void RowKernel::read_directly() const {
  const scheduling::Graph& graph = schedule.graph();
  const auto is_inlined = [&](const Expr& read) {
    const Node* source = graph.find(tensor::tensor_of(read).definition());
    return source != nullptr && source->inlined;
  };
  std::vector<Member> members = fusion.members;
  if (fusion.column_sums) members.push_back(*fusion.column_sums);
  for (const Member& member : members) {
    const Definition& own = graph.find(member.node->key)->definition;
    if (own.has_inner_stages() || std::ranges::none_of(reads_of(own), is_inlined)) continue;
    schedule.redefine(member.tensor, stage_of(member.node->definition));
  }
}

Member RowKernel::cache(const Stream& stream, Memory memory) const {
  Member copy{schedule.cache_read(stream.tensor, memory, stream.stages)};
  copy.axes.resize(fusion.sizes.size());
  for (std::size_t d = 0; d < stream.axes.size(); ++d) {
    copy.axes[stream.axes[d]] = schedule[copy.tensor].axis(static_cast<int>(d));
  }
  return copy;
}

bool reduces_long_rows(const Definition& stage) {
  constexpr int long_row = 1024;
  if (!stage.reduction) return false;
  Expr length = 1;
  for (const auto& axis : stage.reduction->axes) length = length * axis.extent;
  return !arith::proves(length < long_row, {});
}

ColumnSums ColumnSums::cut(const RowKernel& kernel, std::int64_t rows, int columns) {
  Schedule& schedule = kernel.schedule;
  const Member& member = *kernel.fusion.column_sums;
  // An output may be computed inside a reduction only if that is defined to read all of it. Adding
  // -0 changes no sum, so this read costs nothing.
  Definition formula = schedule.graph().find(member.node->key)->definition;
  Expr& term = formula.reduction->values[0];
  const Expr element = kernel.fusion.root().tensor({member.axes.begin(), member.axes.end()});
  const Expr nothing = ir::real_constant(term->type, -0.0);
  term = term + ir::make(ir::Op::select, {is_nan(element), nothing, nothing});
  const Tensor sums = stage_of(std::move(formula));
  Stage result = read_from(schedule, *member.node, sums, 0);

  Stage total = schedule[sums];
  const std::vector<Var> loops = total.loops();
  const auto reduced = loops.begin() + sums.rank();
  const auto [part, row] = total.split(total.fuse({reduced, loops.end()}), rows);
  Stage partial = schedule[schedule.rfactor(sums, part)];
  const Var along = partial.fuse({loops.begin(), reduced});
  partial.reorder_storage(last_first(sums.rank() + 1)).reorder({part, row, along});

  const Var column = result.split(result.axis(-1), columns)[1];
  std::vector<Var> tasks = result.loops();
  tasks.pop_back();
  return {partial, part, row, along, total, result, result.fuse(tasks), column};
}

}  // namespace warpfold::ops
