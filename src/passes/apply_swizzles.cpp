#include <map>

#include "arith/simplify.h"
#include "arith/statements.h"
#include "passes/passes.h"

namespace warpfold::passes {
namespace {

using arith::Polynomial;
using ir::Op;

constexpr int run_bytes = 16;
constexpr int bank_row_bytes = 128;

// What the index of an element is xor-ed with.
Expr flipped_bits(const ir::BufferNode& buffer, const Expr& index) {
  const int bytes = buffer.type.bytes();
  const int runs = buffer.swizzle.row_bytes / run_bytes;
  Expr run = index / (bank_row_bytes / bytes) % runs;
  if (buffer.swizzle.rotates) {
    const Expr eights = index / (8 * buffer.swizzle.row_bytes / bytes);
    run = run ^ eights % 2 * (runs / 2) ^ eights / 2 % 2 * (runs / 2 + runs / 4);
  }
  return run * (run_bytes / bytes);
}

// Whole periods stay outside the xor. What is left seldom changes in a loop, and so is worked out
// before it, once for all the accesses that differ by constants.
Expr swizzled(const ir::BufferNode& buffer, const Expr& index, const arith::Facts& facts) {
  const std::int64_t period = buffer.swizzle.period() / buffer.type.bytes();
  const Polynomial all = Polynomial::of(index);
  Polynomial rest = arith::floor_mod(all.constant, period);
  for (const arith::Term& term : all.terms) {
    if (facts.divisor(term) % period != 0) rest = rest + term;
  }
  const Polynomial whole = all - rest;
  const Expr flip = arith::simplify(flipped_bits(buffer, rest.to_expr()), facts);
  if (ir::is_constant(flip, 0)) return index;
  const Expr moved = arith::simplify(rest.to_expr() ^ flip, facts);
  return (whole - whole.constant).to_expr() + moved + whole.constant;
}

class Swizzler {
 public:
  explicit Swizzler(std::vector<ir::Buffer>& allocations) {
    for (ir::Buffer& buffer : allocations) {
      if (buffer->swizzle.row_bytes == 0) continue;
      ir::BufferNode node = *buffer;
      node.swizzle = {};
      buffer = plain_[buffer] = ir::make_buffer(std::move(node));
    }
  }

  bool has_work() const { return !plain_.empty(); }
  ir::Buffer plain(const ir::Buffer& buffer) const {
    return plain_.contains(buffer) ? plain_.at(buffer) : buffer;
  }

  void update(ir::Stmt& stmt, const arith::Facts& facts) const {
    const auto rule = [&](const Expr& e) {
      if (!plain_.contains(e->buffer)) return e;
      ir::Node node = *e.node();
      auto alignment = static_cast<int>(node.integer);
      move(node.buffer, node.args[0], alignment, facts);
      node.integer = alignment;
      return ir::make(std::move(node));
    };
    ir::update_exprs(stmt, [&](const Expr& root) { return ir::rewrite(root, rule); });
    if (auto* store = stmt.as<ir::Store>(); store != nullptr && plain_.contains(store->buffer)) {
      move(store->buffer, store->index, store->alignment, facts);
    }
    // A tile starts where the pattern does, and its map says how the rest is permuted.
    if (auto* copy = stmt.as<ir::TileCopy>()) copy->buffer = plain(copy->buffer);
  }

 private:
  void move(ir::Buffer& buffer, Expr& index, int& alignment, const arith::Facts& facts) const {
    const int bytes = index->lanes * buffer->type.bytes();
    alignment = std::min(alignment, run_bytes);
    const bool in_one_run =
        index->op == Op::ramp && ir::is_constant(index->args[1], 1) && bytes <= alignment;
    if (index->type == index_type && index->lanes == 1) {
      index = swizzled(*buffer, index, facts);
    } else if (index->type == index_type && in_one_run) {
      index = ir::with_args(index, {swizzled(*buffer, index->args[0], facts), index->args[1]});
    } else {
      index = index ^ flipped_bits(*buffer, index);
      alignment = 0;
    }
    buffer = plain_.at(buffer);
  }

  std::map<ir::Buffer, ir::Buffer> plain_;
};

}  // namespace

ir::Function apply_swizzles(ir::Function function, const Context& context) {
  const Swizzler swizzler(function.allocations);
  if (!swizzler.has_work()) return function;
  for (const auto& [buffer, offset] : std::exchange(function.shared_offsets, {})) {
    function.shared_offsets[swizzler.plain(buffer)] = offset;
  }
  function.body =
      arith::expand(std::move(function.body), arith::facts_of(context.program, function),
                    [&](ir::Stmt stmt, const arith::Facts& facts, ir::Block& out) {
                      swizzler.update(stmt, facts);
                      out.push_back(std::move(stmt));
                    });
  return function;
}

}  // namespace warpfold::passes
