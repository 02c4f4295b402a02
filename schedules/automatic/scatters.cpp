#include "schedules/automatic/scatters.h"

#include <algorithm>
#include <bit>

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
// Up to this many destinations, comparing every update with each costs no more than a sort.
constexpr std::int64_t most_bins = 1024;
constexpr int bin_threads = 256;
// The most updates that a block keeps in shared memory to compare.
constexpr int updates_per_tile = 1024;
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

// Makes a scatter an ordinary reduction, in which each element looks at every update. Returns the
// stage that it reads them from: each one's destination, or -1, and its values that are not
// constant.
Tensor compare_with_each(Schedule& schedule, const Tensor& tensor) {
  const Node& node = *schedule.graph().find(tensor.definition());
  tensor::Definition formula = node.definition;
  tensor::Reduction& reduction = *formula.reduction;
  tensor::Definition listed{.name = node.name() + "_updates"};
  scheduling::Box bins;
  for (std::size_t d = 0; d < formula.axes.size(); ++d) {
    if (ir::is_among(formula.axes[d], scheduling::scattered_axes(node))) {
      bins.add(formula.axes[d], 0, formula.shape[d]);
    } else {
      listed.axes.push_back(formula.axes[d]);
      listed.shape.push_back(formula.shape[d]);
    }
  }
  const scheduling::Box updates = scheduling::updates_of(node);
  const Var update = listed.axes.emplace_back("update");
  listed.shape.push_back(updates.size());
  const auto list = [&](const Expr& value, int otherwise) {
    const Expr entry =
        ir::make(ir::Op::select, {reduction.where, value, ir::constant(value->type, otherwise)});
    listed.body.push_back(ir::substitute(entry, updates.point(update)));
    listed.types.push_back(value->type);
  };
  ir::ExprMap<Expr> indices;
  for (const Destination& to : reduction.destinations()) indices[to.axis] = to.index;
  list(cast(i32, ir::substitute(bins.number(), indices)), -1);
  for (const Expr& value : reduction.values) {
    if (value->op != ir::Op::constant) list(value, 0);
  }

  const Index place(listed.axes.begin(), listed.axes.end());
  Tensor stage = tensor::stage_of(std::move(listed));
  int component = 0;
  for (Expr& value : reduction.values) {
    if (value->op != ir::Op::constant) value = Tensor(stage.definition(), ++component)(place);
  }
  reduction.where = stage(place) == cast(i32, bins.number());
  reduction.axes = {{update, 0, updates.size()}};
  reduction.kind = tensor::Reduce{};
  schedule.redefine(tensor, tensor::stage_of(std::move(formula)));
  return stage;
}

// A block has a thread for each destination, or several, and takes a tile of updates. If there are
// many tiles, a second kernel combines their results.
void histogram_on_gpu(Schedule& schedule, const Tensor& tensor, const Scatter& scatter,
                      const Target& target) {
  const Tensor listed = compare_with_each(schedule, tensor);
  const int threads = std::min(bin_threads, target.max_threads());
  const int bins = std::clamp(static_cast<int>(std::bit_ceil<std::uint64_t>(*scatter.places)),
                              scatter.ordered ? target.warp_size() : 1, threads);
  const int lanes = scatter.ordered ? 1 : threads / bins;
  std::int64_t bytes = 0;
  for (const DType type : listed.definition()->types) bytes += type.bytes();
  // Half of shared memory is left for the allreduce.
  const auto fitting = std::bit_floor<std::uint64_t>(target.cache_bytes() / 2 / bytes);
  const int tile = std::clamp(static_cast<int>(fitting), lanes, updates_per_tile);

  Stage stage = schedule[tensor];
  const auto [part, step, lane] = stage.split(stage.reduce_axis(), tile / lanes, lanes);
  std::vector<Var> blocks = scatter.rows;
  const bool one_kernel = scatter.count && *scatter.count / lanes <= few_steps;
  if (!one_kernel) {
    Stage total = stage;
    stage = schedule[schedule.rfactor(tensor, part)];
    spread_on_gpu(total, tensor.shape(), scatter.count ? *scatter.count / tile : tile, target);
    blocks.push_back(part);
  }
  stage.reorder(joined({blocks, scatter.scattered}));
  const auto [group, bin] = stage.split(stage.fuse(scatter.scattered), bins);
  blocks.push_back(group);
  const Var block = stage.fuse(blocks);
  stage.bind(block, block_x).bind(bin, thread_x);
  if (lanes > 1) stage.bind(lane, thread_y);
  Stage copy = schedule[listed].compute_at(stage, one_kernel ? part : block).store_in(shared);
  copy.bind(copy.axis(-1), all_threads);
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
  if (scatter.places.value_or(most_bins + 1) <= most_bins && !scatter.has_columns) {
    return histogram_on_gpu(schedule, tensor, scatter, target);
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
