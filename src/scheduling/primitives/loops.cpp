// The primitives that change one stage's loops, place or storage.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "scheduling/axes.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/lanes.h"
#include "scheduling/rewrites/scatter.h"
#include "warpfold/error.h"

namespace warpfold {
namespace {

using scheduling::Graph;
using scheduling::Loop;
using scheduling::loop_position;
using scheduling::Node;
using scheduling::refuse;
using scheduling::StorageStep;

constexpr std::int64_t largest_factor = std::int64_t{1} << 30;
constexpr int deepest_pipeline = 16;

// The position of a loop that has not yet been bound, vectorized or unrolled.
std::size_t plain_loop(const Node& node, const Var& axis, const std::string& action) {
  const std::size_t position = loop_position(node, axis, action);
  if (!node.loops[position].is_plain()) {
    refuse(action, node, axis, "it is already bound, vectorized, unrolled or parallel",
           "Split and fuse a loop first, and then mark it once");
  }
  return position;
}

// Whether two loops of one stage would both take some thread index.
bool compete(GpuIndex a, GpuIndex b) {
  const auto takes = [](GpuIndex wide, GpuIndex other) {
    if (wide == all_threads) return other <= thread_z || other >= matrix_rows;
    return (wide == matrix_rows || wide == matrix_columns) && other <= thread_y;
  };
  return a == b || takes(a, b) || takes(b, a);
}

Var pick(const Node& node, const std::vector<Var>& axes, int position, const std::string& kind) {
  const auto count = static_cast<int>(axes.size());
  if (position < -count || position >= count) {
    refuse(fmt::format("find {} {} of", kind, position), node, {}, fmt::format("it has {}", count),
           "Count from 0, or back from -1. axis counts those of the result, and reduce_axis those "
           "that are reduced");
  }
  return axes[position < 0 ? position + count : position];
}

void add_storage_step(Node& node, const std::string& action, StorageStep step) {
  if (node.is_swizzled()) {
    refuse(action, node, {}, "it is already swizzled", "Call swizzle once, and last");
  }
  const auto rank = static_cast<int>(
      node.definition.axes.size() +
      std::ranges::count(node.storage, StorageStep::Kind::split, &StorageStep::kind));
  std::vector<int> all(rank);
  std::iota(all.begin(), all.end(), 0);
  const bool valid = step.kind == StorageStep::Kind::reorder
                         ? std::ranges::is_permutation(step.dimensions, all)
                         : step.dimensions[0] >= 0 && step.dimensions[0] < rank;
  if (!valid) {
    refuse(action, node, {}, fmt::format("its storage has {} dimensions", rank),
           "Count them from 0, and name each once when reordering");
  }
  if (step.amount < (step.kind == StorageStep::Kind::split ? 1 : 0) ||
      step.amount > largest_factor) {
    refuse(action, node, {}, fmt::format("the amount {} is out of range", step.amount),
           "Use a positive amount up to 2^30");
  }
  if (node.output) {
    refuse(action, node, {}, "it is an output, whose layout is the caller's",
           "Lay out a cache_write of it");
  }
  node.storage.push_back(std::move(step));
}

}  // namespace

Var Stage::axis(int position) const {
  const Node& node = graph_->at(tensor_);
  return pick(node, node.definition.axes, position, "axis");
}

Var Stage::reduce_axis(int position) const {
  const Node& node = graph_->at(tensor_);
  return pick(node, node.is_scan() ? std::vector<Var>() : combined_axes(node), position,
              "reduction axis");
}

std::vector<Var> Stage::loops() const {
  std::vector<Var> axes;
  for (const Loop& loop : graph_->at(tensor_).loops) axes.push_back(loop.var);
  return axes;
}

void Stage::split_into(const Var& axis, const std::vector<std::int64_t>& factors, Var* result) {
  Node& node = graph_->at(tensor_);
  std::size_t position = plain_loop(node, axis, "split");
  std::int64_t size = 1;
  for (const std::int64_t factor : factors) {
    if (factor < 1 || factor > largest_factor / size) {
      refuse("split", node, axis, fmt::format("the factor {} is out of range", factor),
             "Use positive factors whose product is at most 2^30");
    }
    size *= factor;
  }
  Var rest = axis;
  for (std::size_t i = 0; i < factors.size(); size /= factors[i++]) {
    result[i] = Var(fmt::format("{}_{}", axis.name(), i));
    const Var inner(fmt::format("{}_{}", axis.name(), i + 1));
    scheduling::split_loop(node, position++, size, result[i], inner);
    rest = inner;
  }
  result[factors.size()] = rest;
  move_guests(*graph_, node, axis, rest);
}

std::array<Var, 2> Stage::divide(const Var& axis, std::int64_t parts) {
  std::array<Var, 2> loops = split(axis, parts);
  graph_->at(tensor_).relations.back().counts_parts = true;
  return loops;
}

Var Stage::fuse(const std::vector<Var>& axes) {
  Node& node = graph_->at(tensor_);
  if (axes.empty()) refuse("fuse", node, {}, "no loop was given", "Name at least one");
  const std::size_t first = plain_loop(node, axes[0], "fuse");
  for (std::size_t i = 1; i < axes.size(); ++i) {
    if (plain_loop(node, axes[i], "fuse") != first + i) {
      refuse("fuse", node, axes[i], "it is not just inside " + axes[i - 1].name(),
             "Reorder the loops so that they are adjacent, and name the outermost first");
    }
    if (node.loops[first + i].combines != node.loops[first].combines) {
      refuse("fuse", node, axes[i],
             "of it and " + axes[i - 1].name() + ", only one is a reduction or scan axis",
             "Fuse loops of one kind, or rfactor the reduction axis first");
    }
  }
  for (std::size_t i = 1; i < axes.size(); ++i) {
    const Var outer = node.loops[first].var;
    const Var whole(outer.name() + "_" + axes[i].name());
    node.relations.push_back({whole, outer, axes[i]});
    node.loops[first].var = whole;
    node.loops.erase(node.loops.begin() + first + 1);
    for (const Var& part : {outer, axes[i]}) move_guests(*graph_, node, part, whole);
  }
  return node.loops[first].var;
}

Stage Stage::reorder(const std::vector<Var>& axes) {
  Node& node = graph_->at(tensor_);
  std::vector<std::size_t> places;
  std::vector<Loop> moved;
  for (const Var& axis : axes) {
    const std::size_t position = loop_position(node, axis, "reorder");
    if (std::ranges::count(places, position) != 0) {
      refuse("reorder", node, axis, "it is named twice", "Name each loop once");
    }
    places.push_back(position);
    moved.push_back(node.loops[position]);
  }
  std::ranges::sort(places);
  for (std::size_t i = 0; i < places.size(); ++i) node.loops[places[i]] = moved[i];
  return *this;
}

Stage Stage::bind(const Var& axis, GpuIndex index) {
  Node& node = graph_->at(tensor_);
  const std::size_t position = plain_loop(node, axis, "bind");
  for (const Loop& other : node.loops) {
    if (other.index && compete(*other.index, index)) {
      refuse("bind", node, axis, other.var.name() + " is already bound to that index",
             "Fuse the two loops, or use another index");
    }
  }
  node.loops[position].index = index;
  return *this;
}

Stage Stage::vectorize(const Var& axis) {
  Node& node = graph_->at(tensor_);
  Loop& loop = node.loops[plain_loop(node, axis, "vectorize")];
  if (loop.combines && !node.is_scan() && node.is_ordered()) {
    refuse("vectorize", node, axis,
           axis.name() + " is a reduction axis, and its reducer is not commutative",
           "Unroll it and vectorize a spatial axis, or declare the reducer commutative");
  }
  if (const auto other = std::ranges::find_if(node.loops, &Loop::is_vectorized);
      other != node.loops.end()) {
    refuse("vectorize", node, axis, other->var.name() + " is already vectorized",
           "Fuse the two loops first, or unroll one of them");
  }
  loop.kind = ir::LoopKind::vectorized;
  return *this;
}

Stage Stage::unroll(const Var& axis) {
  Node& node = graph_->at(tensor_);
  node.loops[plain_loop(node, axis, "unroll")].kind = ir::LoopKind::unrolled;
  return *this;
}

Stage Stage::tensorize(const Var& rows, const Var& columns, const Var& depth) {
  Node& node = graph_->at(tensor_);
  scheduling::check_sum_of_products(node, depth);
  for (const Var* axis : {&rows, &columns, &depth}) {
    if (node.loops[plain_loop(node, *axis, "tensorize")].combines == (axis == &depth)) continue;
    refuse("tensorize", node, *axis,
           axis == &depth ? "it is not a reduction loop" : "it is a reduction loop",
           "Give the rows, the columns, and then the loop that is summed over");
  }
  const Node before = node;
  try {
    bind(rows, matrix_rows).bind(columns, matrix_columns);
  } catch (const ScheduleError&) {
    node = before;
    throw;
  }
  node.loops[*node.position_of(depth)].in_matrix_unit = true;
  return *this;
}

Stage Stage::parallel(const Var& axis) {
  Node& node = graph_->at(tensor_);
  const std::size_t position = plain_loop(node, axis, "parallelise");
  if (std::ranges::count_if(node.loops, &Loop::parallel) == 3) {
    refuse("parallelise", node, axis, "three loops are parallel already", "Fuse them first");
  }
  node.loops[position].parallel = true;
  return *this;
}

Stage Stage::compute_at(const Stage& host, const Var& axis) {
  Node& node = graph_->at(tensor_);
  const std::string action = "compute " + node.name() + " at";
  const Node& outer = host.graph_->at(host.tensor_);
  if (host.graph_ != graph_) {
    refuse(action, outer, axis, "the two stages are in different schedules",
           "Take both from the same schedule");
  }
  loop_position(outer, axis, action);
  node.inlined = false;
  node.host = outer.key;
  node.host_axis = axis;
  return *this;
}

Stage Stage::compute_inline() {
  Node& node = graph_->at(tensor_);
  if (node.definition.is_scatter()) {
    inline_scatter(*graph_, node);
    return *this;
  }
  if (node.definition.reduction) {
    const auto loop = std::ranges::find_if(node.loops, &Loop::combines);
    refuse("inline", node, loop == node.loops.end() ? Var() : loop->var,
           "the stage is a reduction or a scan", "Use compute_at on its reader's innermost loop");
  }
  if (node.output) {
    refuse("inline", node, {}, "it is an output, which must be stored", "Use compute_at");
  }
  node.inlined = true;
  node.host = nullptr;
  return *this;
}

Stage Stage::compute_with(const Stage& earlier) {
  graph_->at(tensor_).partner = graph_->at(earlier.tensor_).key;
  return *this;
}

Stage Stage::clamp(const Var& axis) {
  Node& node = graph_->at(tensor_);
  if (node.is_scan() || !ir::is_among(axis, node.definition.axes)) {
    refuse("clamp", node, axis,
           node.is_scan() ? "the stage is a scan" : "it is not one of the definition's own axes",
           "Clamp an axis(position) of a stage that maps or reduces");
  }
  node.clamped.push_back(axis);
  return *this;
}

Stage Stage::pipeline(int depth) {
  Node& node = graph_->at(tensor_);
  if (depth < 1 || depth > deepest_pipeline) {
    refuse("pipeline", node, {}, fmt::format("the depth {} is out of range", depth),
           fmt::format("Use 1 to {} buffers", deepest_pipeline));
  }
  node.pipeline_depth = depth;
  return *this;
}

Stage Stage::prefetch(const Expr& element, const Var& loop) {
  Node& node = graph_->at(tensor_);
  if (loop.defined()) loop_position(node, loop, "prefetch at");
  if (!element.defined() || element->op != ir::Op::read || scheduling::is_gather(element)) {
    refuse("prefetch in", node, {}, element.to_string() + " is not a direct tensor read",
           "Pass a read such as x(i + 1, j), over the stage's own axes");
  }
  node.prefetches.push_back({element, loop});
  return *this;
}

Stage Stage::stream_stores() {
  graph_->at(tensor_).streaming = true;
  return *this;
}

Stage Stage::store_in(Memory memory) {
  graph_->at(tensor_).memory = memory;
  return *this;
}

Stage Stage::split_storage(int dimension, std::int64_t factor) {
  add_storage_step(graph_->at(tensor_), "split the storage of",
                   {StorageStep::Kind::split, {dimension}, factor});
  return *this;
}

Stage Stage::reorder_storage(const std::vector<int>& dimensions) {
  add_storage_step(graph_->at(tensor_), "reorder the storage of",
                   {StorageStep::Kind::reorder, dimensions});
  return *this;
}

Stage Stage::pad_storage(int dimension, std::int64_t elements) {
  add_storage_step(graph_->at(tensor_), "pad the storage of",
                   {StorageStep::Kind::pad, {dimension}, elements});
  return *this;
}

Stage Stage::swizzle() {
  Node& node = graph_->at(tensor_);
  const std::vector<DType>& types = node.key->types;
  if (node.definition.axes.size() < 2 || types.size() > 1 || types[0].is_complex()) {
    refuse("swizzle", node, {}, "it is not a matrix of single real values",
           "Use pad_storage to avoid bank conflicts");
  }
  add_storage_step(node, "swizzle", {StorageStep::Kind::swizzle, {0}, types[0].bytes()});
  return *this;
}

}  // namespace warpfold
