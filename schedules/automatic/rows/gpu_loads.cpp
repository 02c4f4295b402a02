// How a GPU kernel of rows gets its inputs on chip, so that it reads each from memory once.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "schedules/automatic/rows/gpu.h"
#include "schedules/tiling/rows.h"
#include "scheduling/lower/placement.h"

namespace warpfold::ops {
namespace {

using ir::Op;

// A GPU cannot mask part of a load. So a stage `select(j < length(row), inside, outside)` first
// tests the last element of each vector, and masks elements only where that fails. Returns whether
// the stage is of that form.
bool try_load_whole_vectors(const RowKernel& kernel, const Member& member, int vector) {
  tensor::Definition formula = member.node->definition;
  if (formula.reduction || !member.is_whole() || !kernel.order.lone_axis_along()) return false;
  const Var& j = member.axes[*kernel.order.lone_axis_along()];
  Expr& body = formula.body[0];
  if (body->op != Op::select || body->args[0]->op != Op::lt) return false;
  const Expr limit = body->args[0]->args[1];
  if (!ir::equal(body->args[0]->args[0], j) || ir::uses(limit, j)) return false;
  body = select(j / vector * vector + (vector - 1) < limit, body->args[1], body);
  kernel.schedule.redefine(member.tensor, stage_of(std::move(formula)));
  return true;
}

// A copy in registers is read from memory once, and with all its loads in flight together.
bool is_worth_copying(const RowKernel& kernel, const Stream& stream, const GpuTile& tile) {
  const LoopOrder& order = kernel.order;
  const scheduling::Node& root = *kernel.fusion.root().node;
  if (root.is_scan() &&
      (root.definition.is_reverse_scan() || (!tile.holds_row && tile.shares_row))) {
    return false;
  }
  if (role_of(root) != Along::maps && !(tile.holds_row && order.has_across()) &&
      scheduling::reads_outside_accumulation(root, stream.tensor.definition())) {
    return false;
  }
  // A thread's elements must form a box. Without a loop over rows, only a constant length shows
  // that they are the whole row.
  const bool whole = tile.holds_row && (order.has_across() || order.length.constant());
  if (!whole && !order.lone_axis_along()) return false;
  if (kernel.is_alone()) return order.contiguous || order.lone_axis_across();
  // The larger a block is, the fewer registers each of its threads may have.
  return stream.stages.size() > 1 || tile.lanes <= kernel.target.max_threads() / 4;
}

// One thread loads a row's scalars. They reach the others as the result of a reduction of one term.
std::optional<Member> load_scalars(const RowKernel& kernel) {
  const std::vector<Stream>& scalars = kernel.fusion.scalars;
  std::vector<std::pair<Tensor, Tensor>> copies;
  std::optional<Member> once;
  for (const Stream& scalar : scalars) {
    const DType type = scalar.tensor.type();
    if (scalar.axes != scalars[0].axes || type.is_bool() || type.is_complex()) continue;
    once = kernel.cache(scalar);
    copies.emplace_back(once->tensor, scalar.tensor);
  }
  if (!once) return once;
  const Var one = reduce_axis("once", 1);
  const std::vector<Tensor> bits = compute("scalars", once->tensor.shape(), [&](const Index& row) {
    Tuple values;
    for (const auto& [copy, source] : copies) {
      values.push_back(bitcast({DType::Kind::uint, source.type().bits}, source(row)));
    }
    return sum_each(values, one);
  });
  // The new stage joins the schedule ahead of the first copy to be redefined.
  std::vector<int> order(copies.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(
      order, {}, [&](int i) { return kernel.schedule.graph().find(copies[i].first.definition()); });
  for (const int i : order) {
    const Tensor& copy = copies[i].first;
    kernel.schedule.redefine(copy, compute(copy.name(), copy.shape(), [&](const Index& row) {
                               return bitcast(copy.type(), bits[i](row));
                             }));
    kernel.schedule[copy].compute_inline();
  }
  once->tensor = bits[0];
  for (std::size_t d = 0; d < scalars[0].axes.size(); ++d) {
    once->axes[scalars[0].axes[d]] = bits[0].definition()->axes[d];
  }
  once->axes[*kernel.order.last_axis(/*along=*/true)] = one;
  return once;
}

}  // namespace

std::vector<Member> add_loads(const RowKernel& kernel, const GpuTile& tile) {
  const Fusion& fusion = kernel.fusion;
  kernel.read_directly();
  std::vector<Tensor> masked;
  for (const Member& guest : fusion.members | std::views::drop(1)) {
    if (kernel.order.contiguous && try_load_whole_vectors(kernel, guest, tile.vector)) {
      masked.push_back(guest.tensor);
    }
  }
  std::vector<Member> loads;
  for (const Stream& stream : fusion.streams) {
    const bool is_masked = std::ranges::all_of(
        stream.stages, [&](const Tensor& stage) { return std::ranges::count(masked, stage) > 0; });
    if (!is_masked && is_worth_copying(kernel, stream, tile)) loads.push_back(kernel.cache(stream));
  }
  if (!kernel.is_alone() && kernel.order.contiguous && tile.lanes > 1 && fusion.root().is_whole()) {
    if (auto scalars = load_scalars(kernel)) loads.push_back(std::move(*scalars));
  }
  return loads;
}

}  // namespace warpfold::ops
