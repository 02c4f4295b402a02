#include "schedules/automatic/updates.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "arith/simplify.h"
#include "schedules/tiling/loops.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/scatter.h"
#include "scheduling/rewrites/sparse_scatter.h"
#include "tensor/shapes.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using scheduling::Node;
using scheduling::reads_of;
using tensor::Definition;

constexpr int warps_per_block = 4;
// A block that takes several updates works on this many at a time, each with that many warps.
constexpr int updates_at_once = 4;
// Reading the indices of other updates should add no more than this part to the traffic.
constexpr int traffic_per_index_byte = 12;

// The least power of two that covers a run-time count or a constant one, up to `limit`.
int threads_for(const Expr& count, int limit) {
  const std::int64_t wanted = std::min<std::int64_t>(count.constant().value_or(limit), limit);
  return static_cast<int>(std::bit_ceil<std::uint64_t>(wanted));
}

// A scatter's axes, by the part that they play.
struct Axes {
  explicit Axes(const Node& node)
      : scattered(scheduling::scattered_axes(node)),
        steering(scheduling::steering_axes(node)),
        slice(scheduling::unscattered_axes(node)),
        updates(scheduling::combined_axes(node)),
        sizes(ir::zipped(node.definition.axes, node.definition.shape)) {
    std::erase_if(slice, [&](const Var& axis) { return ir::is_among(axis, steering); });
    for (const auto& axis : node.definition.reduction->axes) sizes[axis.var] = axis.extent;
  }

  Expr count(const std::vector<Var>& axes) const {
    return tensor::element_count(ir::substitute_all({axes.begin(), axes.end()}, sizes));
  }

  std::vector<Var> scattered;
  std::vector<Var> steering;  // The indices depend on these.
  std::vector<Var> slice;     // The elements along these share their indices.
  std::vector<Var> updates;
  ir::ExprMap<Expr> sizes;
};

// A block takes one update, and a tile of its slice: `rows` along `row_axis`, by `columns` threads
// along `column_axis`, which each take `lanes` elements.
struct Tile {
  Tile(const Axes& axes, const Definition& scatter, const Target& target)
      : column_axis(axes.slice.back()) {
    const Expr& width = axes.sizes.at(column_axis);
    if (ir::equal(column_axis, scatter.axes.back())) {
      lanes = target.vector_bytes() / scatter.types[0].bytes();
      while (width.constant().value_or(1) % lanes != 0) lanes /= 2;
    }
    const int threads = warps_per_block * target.warp_size();
    columns = threads_for(width / lanes, threads);
    has_whole_rows = arith::proves(width <= columns * lanes, {});
    if (axes.slice.size() == 1) return;
    row_axis = axes.slice[axes.slice.size() - 2];
    rows = threads_for(axes.sizes.at(row_axis), threads / columns);
  }

  std::int64_t elements() const { return std::int64_t{rows} * columns * lanes; }

  Var row_axis;
  Var column_axis;
  int rows = 1;
  int columns = 1;
  int lanes = 1;
  bool has_whole_rows = false;
};

// Moves to shared memory the parts of an update's values that several threads of a block would each
// load or compute.
class SharedParts {
 public:
  SharedParts(Definition& scatter, const Axes& axes, const Tile& tile)
      : scatter_(scatter), axes_(axes) {
    share_parts_without({tile.row_axis, tile.column_axis});
    if (tile.rows > 1) share_parts_without({tile.row_axis});
    if (tile.has_whole_rows) share_rows(tile.column_axis);
  }

  const std::vector<Tensor>& stages() const { return stages_; }

 private:
  Tuple& values() { return scatter_.reduction->values; }

  bool reads_memory(const Expr& e) const {
    return ir::contains(e, [&](const Expr& node) {
      return node->op == Op::read && std::ranges::count(stages_, tensor::tensor_of(node)) == 0;
    });
  }

  // Visits, outermost first, the parts of the values that every update evaluates, until `take`
  // takes one.
  void search(const std::function<bool(const Expr&)>& take) {
    ir::ExprSet seen;
    const auto visit = [&](const auto& self, const Expr& e) -> void {
      if (!seen.insert(e).second || take(e)) return;
      for (const Expr& arg : e->args | std::views::take(e->op == Op::select ? 1 : e->args.size())) {
        self(self, arg);
      }
    };
    for (const Expr& value : values()) visit(visit, value);
  }

  void replace(ir::ExprMap<Expr> done) {
    const auto visit = [&](const auto& self, const Expr& e) -> Expr {
      if (const auto found = done.find(e); found != done.end()) return found->second;
      Tuple args;
      for (const Expr& arg : e->args) args.push_back(self(self, arg));
      return done[e] = ir::with_args(e, std::move(args));
    };
    for (Expr& value : values()) value = visit(visit, value);
  }

  // A stage over the scatter's axes that `value` uses, and then over `more`. Returns a read of it.
  Expr add_stage(Expr value, const std::vector<std::pair<Var, Expr>>& more = {}) {
    const DType type = value->type;
    if (type.is_index()) value = cast(i64, value);
    // An update that is dropped reports no index.
    if (ir::contains(value, scheduling::is_out_of_range)) {
      if (!taken_.defined()) taken_ = stage_for(scatter_.reduction->where, {});
      value = ir::make(Op::select, {taken_, value, ir::constant(value->type, 0)});
    }
    const Expr read = stage_for(value, more);
    return type.is_index() ? cast(type, read) : read;
  }

  Expr stage_for(const Expr& value, const std::vector<std::pair<Var, Expr>>& more) {
    Definition stage{.name = scatter_.name + "_shared", .types = {value->type}, .body = {value}};
    for (const auto* list : {&axes_.steering, &axes_.updates, &axes_.slice}) {
      for (const Var& axis : *list) {
        if (!ir::uses(value, axis)) continue;
        stage.axes.push_back(axis);
        stage.shape.push_back(axes_.sizes.at(axis));
      }
    }
    for (const auto& [axis, size] : more) {
      stage.axes.push_back(axis);
      stage.shape.push_back(size);
    }
    const Tuple index(stage.axes.begin(), stage.axes.end());
    return stages_.emplace_back(tensor::stage_of(std::move(stage)))(index);
  }

  void share_parts_without(const std::vector<Var>& unused) {
    ir::ExprMap<Expr> shared;
    search([&](const Expr& e) {
      const auto uses = [&](const Var& axis) { return axis.defined() && ir::uses(e, axis); };
      if (std::ranges::any_of(unused, uses)) return false;
      // A costly function of the column alone is shared too, but not one of constants.
      if (reads_memory(e) || (unused.size() == 1 && ir::contains(e, ir::is_costly))) {
        shared[e] = add_stage(e);
      }
      return true;
    });
    replace(std::move(shared));
  }

  // For a row that is read at several columns, as a rotation reads both halves of one.
  void share_rows(const Var& column_axis) {
    std::vector<Expr> reads;
    search([&](const Expr& e) {
      if (e->op == Op::read && !e->args.empty() && ir::equal(e->args.back(), column_axis)) {
        reads.push_back(e);
      }
      return false;
    });
    for (const Expr& read : reads) {
      const Tensor source = tensor::tensor_of(read);
      const Index row = without(read->args, source.rank() - 1);
      const Expr& width = axes_.sizes.at(column_axis);
      const auto moves = [&](const Expr& index) { return ir::uses(index, column_axis); };
      if (std::ranges::count(stages_, source) > 0 || std::ranges::any_of(row, moves) ||
          !arith::proves(source.shape().back() == width, {})) {
        continue;
      }
      std::vector<Expr> alike = reads_of({.body = values()}, source.definition());
      std::erase_if(alike, [&](const Expr& other) {
        return tensor::tensor_of(other) != source ||
               !std::ranges::equal(without(other->args, source.rank() - 1), row, ir::ExprEqual());
      });
      if (alike.size() < 2) continue;
      const Var column("column");
      const Expr copy = add_stage(source(joined(row, {column})), {{column, width}});
      ir::ExprMap<Expr> shared;
      for (const Expr& other : alike)
        shared[other] = ir::substitute(copy, {{column, other->args.back()}});
      replace(std::move(shared));
    }
  }

  Definition& scatter_;
  const Axes& axes_;
  Expr taken_;
  std::vector<Tensor> stages_;
};

// The scatter's formula, with the elementwise stages in it that no other stage reads. They were too
// costly to inline, but what they would repeat is about to be shared.
Definition with_own_producers(const Context& context, Stages& stages, const Node& root) {
  Node scatter = root;
  std::vector<const Node*> taken{&root};
  for (const Node& node : std::views::reverse(stages.nodes())) {
    const std::vector<Expr> reads = reads_of(scatter.definition, node.key);
    const auto also_reads = [&](const Node& other) {
      return !other.inlined && std::ranges::count(taken, &other) == 0 &&
             !reads_of(other.definition, node.key).empty();
    };
    if (reads.empty() || !stages.needs_kernel(node) || node.output || node.definition.reduction ||
        std::ranges::any_of(reads, scheduling::is_gather) ||
        std::ranges::any_of(stages.nodes(), also_reads) ||
        std::ranges::any_of(context.parameters, [&](const Parameter& parameter) {
          const auto& input = parameter.overwritten.definition();
          return input && !reads_of(node.definition, input).empty();
        })) {
      continue;
    }
    scheduling::inline_into(scatter, node);
    stages.place(node);
    taken.push_back(&node);
  }
  return scatter.definition;
}

// Each block reads the indices of the later updates, which are half of them on average. Past this
// many updates, a block takes several so as to read those only once.
std::int64_t most_blocks(const Definition& scatter, const Tile& tile, const Target& target) {
  std::int64_t moved = 0;
  for (const DType type : scatter.types) moved += 2 * tile.elements() * type.bytes();
  return std::max<std::int64_t>(2 * moved / (traffic_per_index_byte * i64.bytes()),
                                target.multiprocessors() / 2);
}

bool has_room_for_several(const std::vector<Tensor>& parts, const Axes& axes, const Tile& tile,
                          const Target& target) {
  std::int64_t bytes = 0;
  for (const Tensor& part : parts) {
    const bool has_rows = tile.rows > 1 && ir::is_among(tile.row_axis, part.definition()->axes);
    bytes += tile.elements() / (has_rows ? 1 : tile.rows) * part.type().bytes();
  }
  // The copy of the indices may take two thirds.
  return axes.updates.size() == 1 && 3 * updates_at_once * bytes < target.info().shared_bytes &&
         updates_at_once * tile.rows * tile.columns <= target.max_threads();
}

// `are_compared` says that each update looks at the others' indices.
void block_for_each(const Context& context, Stages& stages, const Node& root, const Axes& axes,
                    const Tile& tile, bool are_compared) {
  Schedule& schedule = context.schedule;
  const Tensor tensor(root.key, 0);
  std::vector<Tensor> shared_parts;
  const std::int64_t update_blocks = most_blocks(root.definition, tile, context.target);
  bool takes_several = false;
  const auto from_zero = [](const auto& axis) { return ir::is_constant(axis.begin, 0); };
  if ((scheduling::has_distinct_indices(root) || scheduling::last_update_wins(root)) &&
      std::ranges::all_of(root.definition.reduction->axes, from_zero)) {
    Definition formula = with_own_producers(context, stages, root);
    shared_parts = SharedParts(formula, axes, tile).stages();
    schedule.redefine(tensor, tensor::stage_of(std::move(formula)));
    takes_several = are_compared &&
                    has_room_for_several(shared_parts, axes, tile, context.target) &&
                    !context.choices.holds(axes.count(axes.updates) <= update_blocks);
  }
  // A thread's run of a wider type in shared memory must still be one vector, or neighbouring
  // threads would meet in the same banks.
  int run = tile.lanes;
  for (const Tensor& part : shared_parts) {
    if (ir::is_among(tile.column_axis, part.definition()->axes))
      run = std::min(run, context.target.vector_bytes() / part.type().bytes());
  }

  Stage stage = schedule[tensor];
  std::vector<Var> blocks = axes.slice;
  const auto [column_tile, step, column, lane] =
      stage.split(tile.column_axis, tile.lanes / run, tile.columns, run);
  blocks.back() = column_tile;
  std::vector<Var> inner{column, step, lane};
  if (tile.row_axis.defined()) {
    const auto [row_tile, row] = stage.split(tile.row_axis, tile.rows);
    blocks[blocks.size() - 2] = row_tile;
    inner.insert(inner.begin(), row);
    stage.bind(row, thread_y);
  }
  std::vector<Var> order = axes.steering;
  for (const auto& part : {axes.updates, blocks, axes.scattered, inner}) {
    order.insert(order.end(), part.begin(), part.end());
  }
  stage.reorder(order).bind(column, thread_x).unroll(step);
  if (run > 1) stage.vectorize(lane);
  if (!axes.steering.empty()) stage.bind(stage.fuse(axes.steering), block_z);
  Var updates = stage.fuse(axes.updates);
  if (takes_several) {
    const auto [turns, own] = stage.split(updates, updates_at_once);
    stage.bind(own, thread_z);
    updates = stage.divide(turns, update_blocks)[0];
  }
  stage.bind(updates, block_y);
  const Var block = stage.fuse(blocks);
  stage.bind(block, block_x);

  for (const Tensor& part : shared_parts) {
    Stage guest = schedule[part].compute_at(stage, block).store_in(shared);
    std::vector<Var> loops = guest.loops();
    if (loops.empty()) continue;
    // A copy moves vectors, and a formula takes a thread for each element.
    const bool is_copy = part.definition()->body[0]->op == Op::read &&
                         arith::proves(part.shape().back() == axes.sizes.at(tile.column_axis), {});
    const int lanes = std::min(tile.lanes, context.target.vector_bytes() / part.type().bytes());
    if (is_copy && lanes > 1) {
      const auto [vector, element] = guest.split(loops.back(), lanes);
      guest.vectorize(element);
      loops.back() = vector;
    }
    guest.bind(guest.fuse(loops), all_threads);
  }
}

void thread_for_each(Stage stage, const Node& root, const Axes& axes, const Target& target) {
  const std::vector<Var> rows = scheduling::unscattered_axes(root);
  std::vector<Var> order = rows;
  for (const auto& part : {axes.updates, axes.scattered}) {
    order.insert(order.end(), part.begin(), part.end());
  }
  stage.reorder(order);
  // Neighbouring threads go along the last axis.
  const bool rows_first = ir::is_among(root.definition.axes.back(), rows);
  int threads = warps_per_block * target.warp_size();
  const auto spread = [&](const std::vector<Var>& loops, GpuIndex block, GpuIndex thread) {
    if (loops.empty()) return;
    const int count = threads_for(axes.count(loops), threads);
    const auto [outer, inner] = stage.split(stage.fuse(loops), count);
    stage.bind(outer, block).bind(inner, thread);
    threads /= count;
  };
  spread(rows_first ? rows : axes.updates, block_x, thread_x);
  spread(rows_first ? axes.updates : rows, block_y, thread_y);
}

}  // namespace

bool try_spread_updates(const Context& context, Stages& stages, const Node& root) {
  const Target& target = context.target;
  if (!target.is_gpu() || scheduling::kept_inputs(root, context.parameters).empty()) return false;
  const Axes axes(root);
  const Expr count = axes.count(axes.updates);
  if (arith::proves(count > axes.count(axes.scattered), {})) return false;
  const bool distinct = scheduling::has_distinct_indices(root);
  // Where there are rows enough for a thread each, no thread need look at another's updates.
  if (!distinct && axes.count(axes.steering).constant() >= enough_threads(target)) return false;
  const bool are_compared =
      !distinct && context.choices.holds(count <= scheduling::most_compared_updates(root));

  std::optional<Tile> tile;
  if (!axes.slice.empty()) tile.emplace(axes, root.definition, target);
  if (tile && tile->rows * tile->columns * tile->lanes >= target.warp_size() && tile->columns > 1) {
    block_for_each(context, stages, root, axes, *tile, are_compared);
  } else {
    thread_for_each(context.schedule[Tensor(root.key, 0)], root, axes, target);
  }
  stages.place(root);
  return true;
}

}  // namespace warpfold::ops
