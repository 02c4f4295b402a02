#include "schedules/automatic/scatters.h"

#include <algorithm>

#include "arith/simplify.h"
#include "schedules/automatic/fusion.h"
#include "schedules/tiling/loops.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/scatter.h"
#include "tensor/shapes.h"

namespace warpfold::ops {
namespace {

using scheduling::Node;

// One GPU thread takes this many steps in about the time that a sort's launches would take.
constexpr std::int64_t few_steps = 512;
// Private copies of the destination pay if each takes this many updates an element.
constexpr std::int64_t updates_per_copy = 16;
constexpr std::int64_t most_cpu_copies = 16;
constexpr std::int64_t fewest_cpu_updates = 1 << 14;
// Columns that each have their own indices are taken this many at a time.
constexpr int columns_per_task = 128;
// What it costs a thread to test whether an update is in its part of the output.
constexpr int cost_of_filtering = 8;

// What the schedules need to know of a scatter.
struct Scatter {
  explicit Scatter(const Node& node)
      : scattered(scheduling::scattered_axes(node)),
        rows(scheduling::unscattered_axes(node)),
        updates(scheduling::combined_axes(node)),
        ordered(node.is_ordered()),
        is_costly(cost_of(node) > cost_of_filtering) {
    const tensor::Definition& definition = node.definition;
    const tensor::Reduction& reduction = *definition.reduction;
    Shape destinations;
    for (std::size_t d = 0; d < definition.axes.size(); ++d) {
      (ir::is_among(definition.axes[d], rows) ? row_shape : destinations)
          .push_back(definition.shape[d]);
    }
    Shape extents;
    for (const auto& axis : reduction.axes) extents.push_back(axis.extent);
    places = tensor::element_count(destinations).constant();
    count = tensor::element_count(extents).constant();
    const Var& last = definition.axes.back();
    has_columns = ir::is_among(last, rows);
    const auto uses_last = [&](const Destination& to) { return ir::uses(to.index, last); };
    whole_slices = has_columns && !ir::uses(reduction.where, last) &&
                   std::ranges::none_of(reduction.destinations(), uses_last);
    type = reduction.results[0]->type;
  }

  // How many private copies of the destination would pay.
  std::int64_t copies() const {
    const bool known = places && count && updates.size() == 1;
    return known ? *count / (updates_per_copy * std::max<std::int64_t>(*places, 1)) : 0;
  }

  std::vector<Var> scattered;
  std::vector<Var> rows;  // The other axes.
  std::vector<Var> updates;
  Shape row_shape;
  std::optional<std::int64_t> places;  // Along the scattered axes.
  std::optional<std::int64_t> count;   // Of the updates to one row.
  bool ordered;
  bool is_costly;
  bool has_columns;   // Whether the last axis is not scattered.
  bool whole_slices;  // Whether its elements also share their indices.
  DType type;
};

std::vector<Var> joined(std::initializer_list<std::vector<Var>> parts) {
  std::vector<Var> all;
  for (const auto& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

void scatter_on_gpu(Schedule& schedule, const Tensor& tensor, const Scatter& scatter,
                    const Target& target) {
  Stage stage = schedule[tensor];
  const std::int64_t rows = tensor::element_count(scatter.row_shape).constant().value_or(1);
  const bool known = scatter.places && scatter.count;
  const std::int64_t enough = enough_threads(target);
  if (rows >= enough || (known && *scatter.places + *scatter.count <= few_steps)) {
    stage.reorder(joined({scatter.rows, scatter.updates, scatter.scattered}));
    return one_thread_each(stage, scatter.rows, target);
  }
  const std::int64_t copies = std::min(scatter.copies(), enough);
  if (copies > 1 && (rows * copies >= enough || *scatter.count / copies <= few_steps)) {
    // Neighbouring threads take neighbouring updates, if the order allows.
    const auto [outer, inner] =
        stage.split(scatter.updates[0], scatter.ordered ? *scatter.count / copies : copies);
    const std::vector<Var> threads = joined({scatter.rows, {scatter.ordered ? outer : inner}});
    Stage partial = schedule[schedule.rfactor(tensor, threads.back())];
    partial.reorder(joined({threads, {scatter.ordered ? inner : outer}, scatter.scattered}));
    one_thread_each(partial, threads, target);
    return spread_on_gpu(stage, tensor.shape(), copies, target);
  }
  spread_on_gpu(stage, tensor.shape(),
                known ? *scatter.count / std::max<std::int64_t>(*scatter.places, 1) : 1, target);
}

// Stores to data-dependent addresses limit how far a processor loads ahead by itself.
void prefetch_inputs(Stage stage, const Node& node, const Target& target) {
  const auto is_axis = [](const Expr& index) { return index->op == ir::Op::variable; };
  for (const Expr& read : scheduling::reads_of(node.definition)) {
    if (tensor::tensor_of(read).definition()->is_input() && !read->args.empty() &&
        std::ranges::all_of(read->args, is_axis)) {
      prefetch_past(stage, read, target);
    }
  }
}

void scatter_on_cpu(Schedule& schedule, const Tensor& tensor, Scatter scatter,
                    const Target& target) {
  Stage stage = schedule[tensor];
  const Expr& width = tensor.shape().back();
  // The hardware's prefetcher is enough for long slices.
  const int long_slice = prefetch_distance / scatter.type.bytes();
  if (!scatter.whole_slices || width.constant().value_or(long_slice) < long_slice) {
    prefetch_inputs(stage, *schedule.graph().find(tensor.definition()), target);
  }
  std::vector<Var> tasks = scatter.rows;
  Shape task_shape = scatter.row_shape;
  if (scatter.has_columns) {
    tasks.pop_back();
    task_shape.pop_back();
  }
  const bool slabs = scatter.has_columns && !scatter.whole_slices;
  const bool alone =
      tensor::element_count(task_shape).constant() == 1 &&
      (!slabs || width.constant().value_or(columns_per_task + 1) <= columns_per_task);

  const std::int64_t copies = std::min(scatter.copies(), most_cpu_copies);
  const bool copied = alone && copies > 1 && *scatter.count >= fewest_cpu_updates;
  if (copied) {
    const auto [part, update] =
        stage.split(scatter.updates[0], (*scatter.count + copies - 1) / copies);
    Stage total = stage;
    stage = schedule[schedule.rfactor(tensor, part)];
    std::vector<Var> axes;
    for (int d = 0; d < tensor.rank(); ++d) axes.push_back(total.axis(d));
    stage.reorder_storage(last_first(tensor.rank() + 1));
    total.reorder(joined({axes, {part}}));
    const Var lanes = vectorize_on_cpu(total, axes.back(), width, scatter.type, target)[1];
    total.reorder({part, lanes}).parallel(total.loops()[0]);
    tasks.push_back(part);
    scatter.updates = {update};
  }

  std::vector<Var> columns;
  if (slabs) {
    const auto [slab, column] = stage.split(scatter.rows.back(), columns_per_task);
    tasks.push_back(slab);
    columns = {column};
  } else if (scatter.has_columns) {
    columns = {scatter.rows.back()};
  }
  stage.reorder(joined({tasks, scatter.updates, scatter.scattered, columns}));
  if (!tasks.empty()) stage.parallel(stage.fuse(tasks));
  if (!slabs) vectorize_on_cpu(stage, stage.loops().back(), width, scatter.type, target);
  // Threads that share out the destinations each filter all the updates. That pays only if applying
  // an update costs more than testing it.
  if (alone && !copied && (scatter.has_columns || scatter.is_costly))
    stage.parallel(stage.loops()[(tasks.empty() ? 0 : 1) + scatter.updates.size()]);
}

}  // namespace

void absorb_scatters(Schedule& schedule) {
  for (const Node& node : schedule.graph().stages) {
    if (node.definition.is_scatter() &&
        scheduling::elementwise_reader(schedule.graph(), node) != nullptr) {
      schedule[Tensor(node.key, 0)].compute_inline();
    }
  }
}

bool try_scatter(Schedule& schedule, const Tensor& tensor, const Target& target) {
  const Node& node = *schedule.graph().find(tensor.definition());
  if (node.definition.is_scatter()) {
    const Scatter scatter(node);
    (target.is_gpu() ? scatter_on_gpu(schedule, tensor, scatter, target)
                     : scatter_on_cpu(schedule, tensor, scatter, target));
    return true;
  }
  if (!node.definition.is_fold()) return false;
  // One thread runs a whole fold: for one element, or for all that share the inner stages.
  Stage stage = schedule[tensor];
  std::vector<Var> axes = stage.loops();
  const auto is_step = [&](const Var& loop) { return ir::equal(loop, stage.reduce_axis()); };
  axes.erase(std::ranges::find_if(axes, is_step), axes.end());
  if (target.is_gpu()) {
    one_thread_each(stage, axes, target);
  } else if (!axes.empty()) {
    stage.parallel(stage.fuse(axes));
  }
  return true;
}

}  // namespace warpfold::ops
