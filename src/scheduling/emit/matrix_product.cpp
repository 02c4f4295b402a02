// Emits a tensorized stage: its outer reduction loops round one product of a warp's whole tile.
#include <fmt/core.h>

#include "arith/simplify.h"
#include "scheduling/emit/stage_emitter.h"
#include "scheduling/lower/pipeline.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/lanes.h"

namespace warpfold::scheduling {
namespace {

using arith::both;
using ir::Block;
using ir::Op;

// The stage at any element of its warp's tile, and not only at the lane's own.
Nest view_of_tile(Nest nest, const ir::LaneLayout& lanes) {
  const Node& node = nest.node;
  const auto& [row, column, step] = nest.tile;
  for (const Relation& relation : node.relations) {
    if (relation.is_split()) {
      nest.offsets.erase(relation.whole);
    } else {
      for (const Var& part : {relation.outer, relation.inner}) nest.offsets.erase(part);
    }
  }
  nest.offsets[node.tile_rows] = row;
  nest.offsets[node.tile_columns] = column;
  nest.offsets[node.matrix_depth()->var] = step;
  nest.offsets = values_of(node, std::move(nest.offsets), nest.extents);
  nest.holders = {{lanes.row_lane(), row % lanes.row_lanes},
                  {lanes.column_lane(), step % lanes.block_columns() / lanes.run}};
  return nest;
}

// Turns the term of a sum into the two factors of a statement.
class FactorEmitter : public StageEmitter {
 public:
  using StageEmitter::StageEmitter;

  void fill(ir::MatrixProduct& product) {
    const Expr& term = reduction().values[0];
    if (term->op != Op::mul) {
      refuse_term("its term is not a product of two factors",
                  "Move any other work into the factors, or after the sum");
    }
    Expr left = term->args[0];
    Expr right = term->args[1];
    if (varies(left, product.column) || varies(right, product.row)) std::swap(left, right);
    if (varies(left, product.column) || varies(right, product.row)) {
      refuse_term("one of its factors depends on both the rows and the columns",
                  "Give rows that only one factor uses, and columns that only the other does");
    }
    const Expr& where = reduction().where;
    if (varies(where, product.row) || varies(where, product.column) ||
        ir::contains(where, Op::read)) {
      refuse_term("its terms are filtered by more than their position",
                  "Select zero in a factor, in place of the filter");
    }
    const Expr present = simple(both(in_range(), placed(where)));
    product.left = lowered(left, product.column, present);
    product.right = lowered(right, product.row, present);
    product.left_in_lanes = reads_registers(left, true);
    reads_registers(right, false);
  }

 private:
  [[noreturn]] void refuse_term(const std::string& reason, const std::string& remedy) const {
    refuse("tensorize", node_, node_.matrix_depth()->var, reason, remedy);
  }

  Expr placed(const Expr& e) const { return ir::substitute(e, nest_.elements(nest_.offsets)); }
  bool varies(const Expr& e, const Var& along) const { return ir::uses(simple(placed(e)), along); }

  // `other` is the side of the tile that the factor does not depend on.
  Expr lowered(const Expr& factor, const Var& other, const Expr& present) {
    // If the first row or column is outside the tensor, then so are all the others.
    const Expr guard = simple(both(ir::substitute(live_, {{other, 0}}), present));
    Block checks;
    Expr value = ir::substitute(lower({factor}, guard, checks)[0], {{other, 0}});
    if (!checks.empty()) {
      refuse_term("an index in one of its factors may be out of range",
                  "Copy that factor to shared memory first, with a stage of its own");
    }
    if (is_zero_unless(present, ir::unwidened(placed(factor)))) return value;
    return ir::make(Op::select, {present, value, ir::constant(value->type, 0)});
  }

  bool is_zero_unless(const Expr& present, const Expr& factor) const {
    const Nest* const source = source_of(factor);
    if (source == nullptr || !source->node.pads_with_zeros) return ir::is_true(present);
    arith::Facts inside = context_.kernel.facts;
    for (std::size_t d = 0; d < factor->args.size(); ++d) {
      inside.assume(simple(factor->args[d] < source->node.definition.shape[d]));
    }
    return arith::proves(present, inside);
  }

  // The stage inside the kernel that `e` is a read of, or null.
  const Nest* source_of(const Expr& e) const {
    if (e->op != Op::read) return nullptr;
    return context_.kernel.find_inside(tensor::tensor_of(e).definition());
  }

  // A lane needs elements of a factor that it would not otherwise read. It can get those of a local
  // stage only from the lanes that hold them as a tile.
  bool reads_registers(const Expr& factor, bool may_be_tile) const {
    return ir::contains(factor, [&](const Expr& e) {
      const Nest* const source = source_of(e);
      if (source == nullptr || !source->is_local()) return false;
      const Node& local = source->node;
      if (may_be_tile && local.tile_rows.defined() && local.tile_columns.defined()) return true;
      refuse_term("a factor reads " + local.name() + ", which is local to each thread",
                  may_be_tile
                      ? "Store it in shared memory, or bind it to matrix_rows and matrix_columns"
                      : "Store it in shared memory");
    });
  }
};

class ProductEmitter : public StageEmitter {
 public:
  using StageEmitter::StageEmitter;

 private:
  Block body() override {
    const ir::LaneLayout lanes = lane_layout(context_.target);
    check_warps(lanes);
    const Positions own = independent_loops(first_);
    const Cells sums = cells("_sum", own);
    Block start;
    const Tuple initial = lower(reduction().initial, finishing(), start);
    Block out =
        over(own, sums.store(initial.empty() ? combiner().identity : initial, std::move(start)));

    const auto& [row, column, step] = nest_.tile;
    const auto [rows, columns, depth] = nest_.tile_sizes;
    ir::MatrixProduct product{sums.buffers[0], row, column, step, rows, columns, depth};
    product.lanes = lanes;
    const Nest tile = view_of_tile(nest_, lanes);
    FactorEmitter(tile, context_).fill(product);
    const std::size_t inner = node_.matrix_depth() - node_.loops.data();
    for (std::size_t i = first_; i < inner; ++i) {
      product.async =
          product.async || overlaps_products(context_.kernel, nest_, i, context_.target);
    }
    ir::append(out, hosting(first_, inner, rows * columns * depth > 0 ? Block{product} : Block()));
    ir::append(out, over(own, finish(sums.load())));
    return out;
  }

  void check_warps(const ir::LaneLayout& lanes) const {
    const std::array<int, 3>& threads = context_.kernel.threads;
    if (threads[0] * threads[1] == lanes.row_lanes * lanes.column_lanes) return;
    refuse("tensorize", node_, node_.tile_rows,
           fmt::format("another stage widens the block to {} by {} threads, which is not a warp",
                       threads[0], threads[1]),
           "Bind that stage's loop to all_threads, and warps to thread_z");
  }
};

}  // namespace

Block emit_matrix_product(const Nest& nest, KernelContext& context) {
  return ProductEmitter(nest, context).emit();
}

}  // namespace warpfold::scheduling
