// Copies that go from global to shared memory while their threads do other work.
#include <algorithm>
#include <limits>

#include "arith/simplify.h"
#include "runtime/plan.h"
#include "scheduling/lower/copies.h"
#include "scheduling/reads.h"

namespace warpfold::scheduling {
namespace {

using arith::Polynomial;
using ir::Block;
using ir::Op;

constexpr int widest_copy = 16;

bool is_multiple(const Expr& e, std::int64_t unit, const arith::Facts& facts) {
  return facts.divisor(Polynomial::of(arith::simplify(e, facts))) % unit == 0;
}

// Takes off the selects that give zero in place of `value`, and returns their condition.
Expr take_zero_fill(Expr& value) {
  Expr wanted = true;
  while (value->op == Op::select && ir::equal(value->args[2], ir::constant(value->type, 0))) {
    wanted = arith::both(wanted, value->args[0]);
    value = Expr(value->args[1]);
  }
  return wanted;
}

// `vector` is the vectorized loop round the block, if there is one.
bool make_async(Block& block, const ir::For* vector, const arith::Facts& facts) {
  const auto differs_by_lane = [&](const Expr& e) {
    return vector != nullptr && ir::uses(arith::simplify(e, facts), vector->var);
  };
  const auto is_aligned_run = [&](const ir::Buffer& buffer, const Expr& index) {
    const std::int64_t lanes = vector != nullptr ? vector->end->integer : 1;
    const std::int64_t bytes = lanes * buffer->type.bytes();
    const Expr first = vector != nullptr ? index - vector->var : index;
    return (bytes == 4 || bytes == 8 || bytes == widest_copy) && buffer->alignment >= bytes &&
           (lanes == 1 || (!differs_by_lane(first) && is_multiple(first, lanes, facts)));
  };
  return std::ranges::all_of(block, [&](ir::Stmt& stmt) {
    if (auto* loop = stmt.as<ir::For>()) {
      return make_async(loop->body, loop->kind == ir::LoopKind::vectorized ? loop : vector, facts);
    }
    if (auto* branch = stmt.as<ir::If>()) {
      return !differs_by_lane(branch->condition) && make_async(branch->then_body, vector, facts);
    }
    auto* store = stmt.as<ir::Store>();
    if (store == nullptr) return stmt.as<ir::Prefetch>() != nullptr;
    if (store->buffer->scope == ir::Scope::global) return true;  // It reports a bad index.
    Expr load = store->value;
    const Expr wanted = take_zero_fill(load);
    if (load->op != Op::load || load->type.is_bool() || load->type.is_complex()) return false;
    store->value = ir::with_args(load, {load->args[0], arith::both(load->args[1], wanted)});
    store->async = true;
    return !differs_by_lane(store->value->args[1]) && is_aligned_run(load->buffer, load->args[0]) &&
           is_aligned_run(store->buffer, store->index);
  });
}

// The tensor's shape and strides, if they are within the limits of a map.
std::optional<ir::TensorMap> map_of(const Tensor& tensor, const Globals& globals,
                                    const arith::Facts& facts) {
  constexpr std::int64_t largest_size = std::numeric_limits<std::int32_t>::max();
  constexpr std::int64_t largest_stride = (std::int64_t{1} << 40) - 1;
  const Globals::Entry& entry = *globals.find(tensor);
  const int rank = tensor.rank();
  const int bytes = tensor.type().bytes();
  if (rank > runtime::most_map_axes || !entry.storage.empty() ||
      entry.buffer->alignment < widest_copy || tensor.type().is_bool()) {
    return std::nullopt;
  }
  ir::TensorMap map{entry.buffer, tensor.shape()};
  for (int d = 0; d < rank; ++d) {
    std::vector<Expr> step(rank, 0);
    step[d] = 1;
    const Expr stride = arith::simplify(globals.index(tensor, step), facts);
    if (!facts.range(map.shape[d]).within(1, largest_size)) return std::nullopt;
    if (d == rank - 1) return ir::is_constant(stride, 1) ? std::optional(map) : std::nullopt;
    if (!arith::proves(0 < stride && stride <= largest_stride / bytes, facts) ||
        !is_multiple(stride * bytes, widest_copy, facts)) {
      return std::nullopt;
    }
    map.strides.push_back(stride);
  }
  return std::nullopt;
}

}  // namespace

std::optional<Block> as_async_stores(Block code, const arith::Facts& facts) {
  return make_async(code, nullptr, facts) ? std::optional(std::move(code)) : std::nullopt;
}

std::optional<ir::TileCopy> as_tile_copy(const Nest& stage, KernelMemory& memory,
                                         const arith::Facts& kernel_facts) {
  const Node& node = stage.node;
  const tensor::Definition& definition = node.definition;
  if (!node.is_swizzled() || !node.clamped.empty()) return std::nullopt;

  // The stage at an element that is `steps` from its origin, along the two axes of the tile.
  arith::Facts facts = kernel_facts;
  Nest element = stage;
  std::vector<std::pair<Var, std::int64_t>> steps;
  for (const Var& axis : definition.axes) {
    const auto extent = ir::as_integer(stage.extents.at(axis));
    if (!extent || *extent < 1) return std::nullopt;
    element.offsets[axis] = *extent == 1 ? Expr(0) : steps.emplace_back(Var("step"), *extent).first;
    if (*extent > 1) facts.bind(steps.back().first, 0, *extent);
  }
  const AxisMap indices = element.elements(element.offsets);
  Expr read = arith::simplify(ir::substitute(definition.body[0], indices), facts);
  Expr wanted = take_zero_fill(read);
  if (steps.size() != 2 || read->op != Op::read || is_gather(read)) return std::nullopt;
  std::optional<ir::TensorMap> map = map_of(tensor::tensor_of(read), memory.globals(), facts);
  if (!map) return std::nullopt;
  if (!ir::uses(read->args.back(), steps[1].first)) std::swap(steps[0], steps[1]);
  const auto& [row, rows] = steps[0];
  const auto& [column, columns] = steps[1];

  const ir::Buffer& buffer = memory.buffers_of(stage)[0];
  const int width = buffer->swizzle.row_bytes / buffer->type.bytes();
  const AxisMap at_origin{{row, 0}, {column, 0}};
  ir::TileCopy copy{.buffer = buffer, .boxes = static_cast<int>(columns / width)};
  arith::Facts inside = facts;
  int row_axes = 0;
  for (std::size_t d = 0; d < read->args.size(); ++d) {
    const Expr index = arith::simplify(read->args[d], facts);
    const Expr& origin =
        copy.origin.emplace_back(arith::simplify(ir::substitute(index, at_origin), facts));
    const bool is_last = d + 1 == read->args.size();
    const bool has_rows = !is_last && ir::uses(index, row);
    row_axes += has_rows ? 1 : 0;
    map->box.push_back(is_last ? width : (has_rows ? static_cast<int>(rows) : 1));
    const Expr step = is_last ? Expr(column) : (has_rows ? Expr(row) : Expr(0));
    const auto is_thread = [](const Expr& e) {
      return ir::is_among(e, {ir::thread_index(0), ir::thread_index(1), ir::thread_index(2)});
    };
    if (!arith::proves(index == origin + step, facts) || ir::contains(origin, is_thread) ||
        !facts.range(origin).within(std::numeric_limits<std::int32_t>::min(),
                                    std::numeric_limits<std::int32_t>::max() - columns)) {
      return std::nullopt;
    }
    inside.assume(0 <= index && index < map->shape[d]);
  }
  // The unit gives zero just outside the tensor, so the stage must want all that is inside.
  for (std::size_t d = 0; d < definition.axes.size(); ++d) {
    wanted = arith::both(wanted, indices.at(definition.axes[d]) < definition.shape[d]);
  }
  const Expr place = flat_index(own_place(element, facts));
  copy.index = arith::simplify(ir::substitute(place, at_origin), facts);
  const Expr expected = (column / width * rows + row) * width + column % width;
  if (row_axes != 1 || rows > runtime::longest_box_side || rows % 8 != 0 || columns % width != 0 ||
      !is_multiple(copy.origin.back() * buffer->type.bytes(), widest_copy, facts) ||
      !is_multiple(copy.index * buffer->type.bytes(), buffer->swizzle.period(), facts) ||
      !arith::proves(place - copy.index == expected, facts) || !arith::proves(wanted, inside)) {
    return std::nullopt;
  }
  map->swizzle_bytes = buffer->swizzle.row_bytes;
  copy.map = memory.add(ir::make_map(node.name() + "_map", std::move(*map)));
  return copy;
}

}  // namespace warpfold::scheduling
