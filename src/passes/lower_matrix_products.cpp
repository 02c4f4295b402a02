// A warp's matrix product takes the first of these that serves it: an instruction of a group of
// warps, which reads shared memory itself; an instruction of one warp, on fragments in registers;
// or multiply-adds, with which each lane works out its own sums. docs/matrix-units.md has more.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "arith/statements.h"
#include "passes/group_products.h"
#include "passes/passes.h"
#include "warpfold/error.h"

namespace warpfold::passes {
namespace {

using ir::Block;

void multiply_fragments(FragmentWriter& writer, const ir::MatrixUnit& unit, const Factor& left,
                        const Factor& right, const ir::Buffer& sums) {
  const ir::LaneLayout& lanes = writer.product.lanes;
  const int tiles = right.extent / right.block * unit.column_parts;
  const int sums_each = lanes.rows_each * lanes.run / unit.column_parts;
  const int left_each = (1 << unit.left_layout.element_bits.size()) / unit.depth_parts;
  const int right_each =
      (1 << unit.right_layout.element_bits.size()) / unit.depth_parts / unit.column_parts;
  for (int step = 0; step < writer.product.depth; step += unit.depth) {
    const ir::Buffer a = writer.load(left, unit.left_layout, step);
    const ir::Buffer b = writer.load(right, unit.right_layout, step);
    for (int part = 0; part < unit.depth_parts; ++part) {
      const auto piece = [&](const ir::Buffer& fragments, int position, int each) {
        return ir::load(fragments, run_of((position * unit.depth_parts + part) * each, each));
      };
      for (int block = 0; block < left.extent / left.block; ++block) {
        for (int tile = 0; tile < tiles; ++tile) {
          const Expr own = run_of((block * tiles + tile) * sums_each, sums_each);
          const std::vector operands{ir::load(sums, own), piece(a, block, left_each),
                                     piece(b, tile, right_each)};
          writer.out.emplace_back(
              ir::Store{sums, own, ir::call(unit.instruction, unit.sum, operands, sums_each)});
        }
      }
    }
  }
}

// One step of the depth.
void multiply_and_add(FragmentWriter& writer, const Factor& left, const Factor& right,
                      const Expr& step) {
  const ir::MatrixProduct& product = writer.product;
  const ir::LaneLayout& lanes = product.lanes;
  const DType type = product.sums->type;
  const int rows = left.extent / lanes.row_lanes;
  const int blocks = right.extent / right.block;
  const ir::Buffer a = writer.local("_left", type, rows);
  const ir::Buffer b = writer.local("_right", type, blocks * lanes.run);
  for (int row = 0; row < rows; ++row) {
    const Expr value = writer.element(left, lanes.row_lane() + row * lanes.row_lanes, step);
    writer.out.emplace_back(ir::Store{a, row, value});
  }
  const Var block("block");
  const Var row("row");
  const Var lane("lane");
  const auto over_columns = [&](const ir::Store& store) {
    const ir::For run{lane, 0, lanes.run, ir::LoopKind::vectorized, {store}};
    return ir::instantiate({ir::For{block, 0, blocks, ir::LoopKind::unrolled, {run}}}, {});
  };
  const Expr column = block * right.block + lanes.column_lane() * lanes.run + lane;
  const Expr held = block * lanes.run + lane;
  ir::append(writer.out, over_columns({b, held, writer.element(right, column, step)}));

  const int each = lanes.rows_each;
  const Expr index = ((row / each * blocks + block) * each + row % each) * lanes.run + lane;
  const Expr sum = ir::load(product.sums, index);
  const Expr next = type.is_float() ? fma(ir::load(a, row), ir::load(b, held), sum)
                                    : sum + ir::load(a, row) * ir::load(b, held);
  writer.out.emplace_back(
      ir::For{row, 0, rows, ir::LoopKind::unrolled, over_columns({product.sums, index, next})});
}

class Lowering {
 public:
  Lowering(ir::Function& function, const Context& context)
      : function_(function), target_(context.target), group_(context.rules.group) {}

  void lower(const ir::MatrixProduct& product, const arith::Facts& facts, Block& out) {
    const ir::LaneLayout& lanes = product.lanes;
    if (lanes.row_lanes * lanes.column_lanes != target_.warp_size) {
      throw InputError(fmt::format(
          "kernel {} has a product for warps of {} lanes, but {} has {}. Lower its schedule for "
          "this target",
          function_.name, lanes.row_lanes * lanes.column_lanes, target_.name, target_.warp_size));
    }
    FragmentWriter writer(product, facts, target_, function_, out);
    const Factor left{product.left, product.row, product.rows, lanes.block_rows(),
                      product.left_in_lanes};
    const Factor right{product.right, product.column, product.columns, lanes.block_columns()};
    for (const ir::MatrixUnit& unit : target_.matrix_units) {
      if (lanes == target_.lanes() && try_unit(writer, unit, left, right)) return;
    }
    // Registers can be indexed only by constants.
    for (int step = 0; step < product.depth && left.in_lanes; ++step)
      multiply_and_add(writer, left, right, step);
    if (left.in_lanes) return;
    ir::For loop{Var("step"), 0, product.depth};
    arith::Facts inside = arith::inside(loop, facts);
    FragmentWriter each(product, inside, target_, function_, loop.body);
    multiply_and_add(each, left, right, loop.var);
    out.emplace_back(std::move(loop));
  }

  // Only the products of groups stay in flight.
  void lower(const ir::Wait& wait, Block& out) {
    if (in_flight_.empty()) return;
    // A compiler could set the sums' first values on the path that skips the loop. The assembler
    // would take that for a write to sums in flight.
    const auto* loop = out.empty() ? nullptr : out.back().as<ir::For>();
    if (wait.pending == 0 && loop != nullptr && !loop->end.constant()) {
      for (const ir::Buffer& sums : in_flight_) out.insert(out.end() - 1, pin(group_, sums));
    }
    out.emplace_back(wait);
    if (wait.pending > 0) return;
    for (const ir::Buffer& sums : std::exchange(in_flight_, {})) out.push_back(pin(group_, sums));
  }

  // A group's instructions take their addresses from registers that a whole warp shares.
  Block name_group(Block body) const {
    if (read_by_unit_.empty()) return body;
    const Expr group = same_in_warp(ir::thread_index(2) / target_.group_warps);
    body.insert(body.begin(), ir::Let{own_group_, group});
    return body;
  }

  // The unit sees a thread's stores only after a fence, which goes before each barrier that could
  // be the one between them. One before a loop with no such stores serves all its barriers.
  Block publish_stores(Block body) const {
    if (!stores_factors(body)) return body;
    Block out;
    for (ir::Stmt& stmt : body) {
      const auto* wait = out.empty() ? nullptr : out.back().as<ir::Wait>();
      const bool only_frees_factors =
          wait != nullptr && wait->what == ir::Wait::For::products && wait->pending > 0;
      bool needs_fence = false;
      ir::walk({stmt},
               [&](const ir::Stmt& inner) { needs_fence |= inner.as<ir::Barrier>() != nullptr; });
      if (needs_fence && !only_frees_factors) ir::append(out, group_.publish);
      for (Block* inner : ir::bodies(stmt)) *inner = publish_stores(std::move(*inner));
      out.push_back(std::move(stmt));
    }
    return out;
  }

 private:
  bool stores_factors(const Block& block) const {
    bool stores = false;
    ir::walk(block, [&](const ir::Stmt& stmt) {
      const auto* store = stmt.as<ir::Store>();
      const auto* wait = stmt.as<ir::Wait>();
      stores = stores || (store != nullptr && read_by_unit_.contains(store->buffer)) ||
               (wait != nullptr && wait->what == ir::Wait::For::copies && !read_by_unit_.empty());
    });
    return stores;
  }

  bool try_unit(FragmentWriter& writer, const ir::MatrixUnit& unit, Factor left, Factor right) {
    const ir::MatrixProduct& product = writer.product;
    const auto factors = ir::factors_for(unit, left.value, right.value, target_.math);
    if (!factors || product.depth % unit.depth != 0 ||
        (left.in_lanes && !lanes_can_give(product.lanes, unit.left_layout)))
      return false;
    std::tie(left.value, right.value) = *factors;

    const Expr all = run_of(0, static_cast<int>(product.sums->size->integer));
    ir::Buffer sums = product.sums;
    Block& out = writer.out;
    const std::size_t start = out.size();
    if (unit.has_short_sums) {
      sums = writer.local("_part", unit.sum, all->lanes);
      out.emplace_back(ir::Store{sums, all, ir::broadcast(ir::constant(unit.sum, 0), all->lanes)});
    }
    const auto [x, y, z] = function_.threads;
    const bool has_groups = !unit.group_instruction.empty() && z % target_.group_warps == 0 &&
                            x * y * z <= target_.max_threads;
    const bool may_stay = product.async && !unit.has_short_sums;
    if (has_groups &&
        multiply_in_group(writer, group_, own_group_, unit, left, right, sums, may_stay)) {
      for (const Factor* factor : {&left, &right}) {
        if (factor->value->buffer) read_by_unit_.insert(factor->value->buffer);
      }
      if (may_stay) in_flight_.push_back(sums);
    } else if (unit.instruction.empty()) {
      out.resize(start);
      return false;
    } else {
      multiply_fragments(writer, unit, left, right, sums);
    }
    if (unit.has_short_sums) {
      out.emplace_back(
          ir::Store{product.sums, all, ir::load(product.sums, all) + ir::load(sums, all)});
    }
    return true;
  }

  ir::Function& function_;
  const ir::TargetInfo& target_;
  const ir::GroupRules& group_;
  const Var own_group_{"group", u32};
  std::vector<ir::Buffer> in_flight_;  // Sums.
  std::set<ir::Buffer> read_by_unit_;
};

}  // namespace

ir::Function lower_matrix_products(ir::Function function, const Context& context) {
  bool found = false;
  ir::walk(function.body,
           [&](const ir::Stmt& stmt) { found = found || stmt.as<ir::MatrixProduct>() != nullptr; });
  if (!found) return function;
  Lowering lowering(function, context);
  const auto rule = [&](ir::Stmt stmt, const arith::Facts& facts, Block& out) {
    const auto* wait = stmt.as<ir::Wait>();
    if (const auto* product = stmt.as<ir::MatrixProduct>()) {
      lowering.lower(*product, facts, out);
    } else if (wait != nullptr && wait->what == ir::Wait::For::products) {
      lowering.lower(*wait, out);
    } else {
      out.push_back(std::move(stmt));
    }
  };
  const arith::Facts facts = arith::facts_of(context.program, function);
  function.body = lowering.name_group(
      lowering.publish_stores(arith::expand(std::move(function.body), facts, rule)));
  return function;
}

}  // namespace warpfold::passes
