#include "schedules/automatic/products/quantized.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "schedules/automatic/products/held.h"
#include "schedules/automatic/stages.h"
#include "schedules/tiling/counts.h"
#include "scheduling/reads.h"
#include "tensor/index.h"
#include "tensor/quantized.h"
#include "tensor/shapes.h"

namespace warpfold::ops {
namespace {

using tensor::Definition;
using tensor::Quantized;

constexpr std::int64_t panel_vectors = 2;
constexpr std::int64_t most_block = 1 << 15;  // An i32 holds the sum of so many products of bytes.
constexpr std::int64_t most_unrolled_words = 8;
constexpr std::int64_t prefetch_bytes = 2048;
constexpr int low_nibbles = 0x0f0f0f0f;

bool reads_bytes(const scheduling::Node& node) {
  const auto is_byte = [](const Expr& e) { return e->type == u8 || e->type == i8; };
  bool found = false;
  tensor::for_each_expr(node.definition,
                        [&](const Expr& e) { found = found || ir::contains(e, is_byte); });
  return found;
}

// The left factor has signed codes with no zero. The right one has unsigned codes, and is constant.
class BlockedProduct {
 public:
  BlockedProduct(const Context& context, MatchedProduct product, Quantized left, Quantized right,
                 std::int64_t block)
      : context_(context),
        product_(std::move(product)),
        left_(std::move(left)),
        right_(std::move(right)),
        block_(block),
        blocks_(*product_.depth[0].extent.constant() / block),
        dot_(*Dot::of(cast(i32, left_.code), cast(i32, right_.code), context.target)),
        lanes_(context.target.vector_bytes() / f32.bytes()),
        width_(static_cast<int>(panel_vectors * lanes_)) {
    const Definition& stage = product_.definition;
    for (std::size_t d = 0; d + 1 < stage.axes.size(); ++d) {
      const bool is_row =
          !product_.left.axes.empty() && ir::equal(stage.axes[d], product_.left.axes.back().var);
      (is_row ? row_ : batch_.emplace_back()) = {stage.axes[d], 0, stage.shape[d]};
    }
  }

  void write(const Tensor& result) {
    hold_weights();
    choose_tile();
    const Tensor sums = define_sums();
    Definition stage = product_.definition;
    const Var& column = stage.axes.back();
    Index at;
    for (const auto& axis : batch_) at.push_back(axis.var);
    const Expr row = row_.var.defined() ? Expr(row_.var) : 0;
    at.insert(at.end(), {column / width_, row / rows_, row % rows_, column % width_});
    for (Expr& e : stage.body) e = ir::substitute(e, {{stage.reduction->results[0], sums(at)}});
    stage.reduction.reset();
    context_.schedule.redefine(result, stage_of(std::move(stage)));
    tile(context_.schedule[result], sums);
  }

 private:
  void hold_weights() {
    Factor& weights = product_.right;
    for (Expr* parameter : {&right_.zero, &right_.scale}) {
      *parameter = hold_parameters(*parameter, weights, product_.depth, width_, context_.constants);
    }
    weights.value = right_.code;
    in_nibbles_ = reads_nibbles(weights) && weights.value->args.size() == 2 &&
                  ir::equal(weights.value->args[0], weights.read);
    in_nibbles_ ? hold(weights, product_.depth, width_, context_.constants)
                : hold_words(weights, product_.depth, width_, dot_, context_.constants);
  }

  // Each sum has a register for its integers and one for its floats.
  void choose_tile() {
    const std::int64_t spare =
        context_.target.vector_registers() - 2 * panel_vectors - 3 - dot_.temporaries();
    const std::int64_t most = std::max<std::int64_t>(spare / (2 * panel_vectors), 1);
    const bool is_single = context_.choices.holds(row_.extent <= 1);
    rows_ = is_single ? 1 : even_part(row_.extent.constant().value_or(most), most, 1);
  }

  // `e` at one block of one lane of a tile: [batch..., panel, tile, row, lane].
  Expr at(const Expr& e, const Index& i, const Expr& k) const {
    ir::ExprMap<Expr> values{{product_.depth[0].var, k}};
    for (std::size_t d = 0; d < batch_.size(); ++d) values[batch_[d].var] = i[d];
    const auto tile = i.begin() + std::ssize(batch_);
    // Rows past the end repeat the last, so that the sums need no guard.
    if (row_.var.defined()) values[row_.var] = min(tile[1] * rows_ + tile[2], row_.extent - 1);
    const auto& columns = product_.right.axes[0];
    const Expr column = tile[0] * width_ + tile[3];
    // Only the packed constants have whole panels.
    return ir::rewrite(ir::substitute(e, values), [&](const Expr& part) {
      if (part->op != ir::Op::read) return part;
      const bool is_packed = std::ranges::count(context_.constants.packings(),
                                                tensor::tensor_of(part), &Packing::packed) > 0;
      return ir::substitute(part,
                            {{columns.var, is_packed ? column : min(column, columns.extent - 1)}});
    });
  }

  // The sum of each block's codes, as [batch..., row, block].
  Expr define_left_sums(const Expr& block) {
    AxisList axes = batch_;
    if (row_.var.defined()) axes.push_back(row_);
    Shape shape;
    Index index;
    for (const auto& axis : axes) {
      shape.push_back(axis.extent);
      index.push_back(axis.var);
    }
    shape.emplace_back(blocks_);
    left_sums_ = compute("block_sums", shape, [&](const Index& i) {
      const Var k = reduce_axis("k", block_ / dot_.depth());
      ir::ExprMap<Expr> values;
      for (std::size_t d = 0; d < axes.size(); ++d) values[axes[d].var] = i[d];
      const Expr word = left_word(i.back() * (block_ / dot_.depth()) + k);
      const Expr sum =
          reduce_sum(dot_.times(ir::substitute(word, values), ir::constant(u32, 0x01010101)), k);
      return right_.zero->op == ir::Op::constant ? sum * -right_.zero : sum;
    });
    index.push_back(block);
    return left_sums_(index);
  }

  Expr left_word(const Expr& position) const {
    return dot_.word(position, product_.depth[0].extent, [&](const Expr& k) {
      return ir::substitute(left_.code, {{product_.depth[0].var, k}});
    });
  }

  Tensor define_sums() {
    const Var& k = product_.depth[0].var;
    Shape shape;
    for (const auto& axis : batch_) shape.push_back(axis.extent);
    shape.insert(shape.end(), {ceil_div(product_.right.axes[0].extent, width_),
                               ceil_div(row_.extent, rows_), rows_, width_, blocks_});
    const Expr& packed = product_.right.read;
    const Expr weights = in_nibbles_ ? packed >> cast(u32, k / 4 % 2 * 4) & low_nibbles : packed;
    const Expr term = dot_.times(left_word(k / dot_.depth()), weights);
    integers_ = compute("integers", shape, [&](const Index& i) {
      const Var word = reduce_axis("word", block_ / dot_.depth());
      return reduce_sum(at(term, i, i.back() * block_ + word * dot_.depth()), word);
    });
    Expr offset = right_.zero;
    if (!ir::is_constant(offset, 0)) {
      const Expr sums = define_left_sums(k / block_);
      offset = offset->op == ir::Op::constant ? sums : -offset * sums;
    }
    shape.pop_back();
    return compute("sums", shape, [&](Index i) {
      const Var block = reduce_axis("block", blocks_);
      i.push_back(block);
      return reduce_sum(cast(f32, integers_(i) + at(offset, i, block * block_)) *
                            at(left_.scale * right_.scale, i, block * block_),
                        block);
    });
  }

  void tile_lanes(Stage stage, const Var& row, const Var& lane) const {
    const auto [vector, element] = stage.split(lane, lanes_);
    stage.unroll(row).unroll(vector).vectorize(element);
  }

  // A panel stays in the first cache while the rows of a task pass by.
  void tile(Stage out, const Tensor& sums) const {
    Schedule& s = context_.schedule;
    const auto first = static_cast<int>(batch_.size());
    auto [panel, lane] = out.split(product_.definition.axes.back(), width_);
    Var rows = row_.var;
    if (!rows.defined()) std::tie(panel, rows) = std::tuple_cat(out.split(panel, 1));
    const std::int64_t tiles =
        std::max<std::int64_t>(context_.target.cache_bytes() / 4 / (blocks_ * block_ * rows_), 1);
    const auto [task, tile, row] = out.split(rows, rows_ == 1 ? 1 : tiles, rows_);
    std::vector<Var> order;
    for (const auto& axis : batch_) order.push_back(axis.var);
    order.insert(order.end(), {task, panel, tile, row, lane});
    out.reorder(order);
    for (const Var& loop : std::span(order).first(first + 2)) out.parallel(loop);
    const auto [vector, element] = out.split(lane, lanes_);
    out.unroll(vector).vectorize(element);

    Stage outer = s[sums].compute_at(out, tile);
    const Var block = outer.reduce_axis();
    outer.reorder({block, outer.axis(first + 2), outer.axis(first + 3)});
    tile_lanes(outer, outer.axis(first + 2), outer.axis(first + 3));
    Stage inner = s[integers_].compute_at(outer, block);
    const auto [steps, step] =
        inner.split(inner.reduce_axis(), std::gcd(block_ / dot_.depth(), most_unrolled_words));
    inner.reorder(
        {inner.axis(first + 4), steps, step, inner.axis(first + 2), inner.axis(first + 3)});
    tile_lanes(inner.unroll(step), inner.axis(first + 2), inner.axis(first + 3));
    if (rows_ == 1) {
      const Tensor packed = tensor::tensor_of(product_.right.read);
      const std::int64_t steps_in_word = in_nibbles_ ? nibbles_in_word : dot_.depth();
      const Expr word =
          (inner.axis(first + 4) * block_ + inner.reduce_axis() * dot_.depth()) / steps_in_word;
      inner.prefetch(packed(inner.axis(first), word + prefetch_bytes / (width_ * u32.bytes()),
                            inner.axis(first + 3)));
    }
    if (!left_sums_.definition()) return;
    Stage totals = s[left_sums_];
    totals.vectorize(
        totals.split(totals.reduce_axis(), std::gcd(block_ / dot_.depth(), lanes_))[1]);
    for (int d = 0; d + 1 < left_sums_.rank() && rows_ > 1; ++d) totals.parallel(totals.axis(d));
  }

  const Context& context_;
  MatchedProduct product_;
  Quantized left_;
  Quantized right_;
  std::int64_t block_;
  std::int64_t blocks_;
  Dot dot_;
  std::int64_t lanes_;
  int width_;  // Of a panel.
  AxisList batch_;
  tensor::ReduceAxis row_{{}, 0, 1};
  std::int64_t rows_ = 1;  // Of a tile.
  bool in_nibbles_ = false;
  Tensor integers_;
  Tensor left_sums_;
};

}  // namespace

void multiply_codes(const Context& context) {
  if (context.overwrites() || std::ranges::none_of(context.schedule.graph().stages, reads_bytes)) {
    return;
  }
  const auto cost_of_sums = [&](const Quantized& factor) {
    // A constant that a second stage reads could not be packed.
    if (context.constants.source_of(factor.code)) return std::numeric_limits<double>::max() / 4;
    double most = 1;
    ir::visit(factor.code, [&](const Expr& e) {
      if (e->op != ir::Op::read) return;
      double count = 1;
      for (const Expr& size : tensor::tensor_of(e).shape()) {
        count *= static_cast<double>(size.constant().value_or(most_block));
      }
      most = std::max(most, count);
    });
    return most;
  };
  const Stages inlined(context.schedule.clone());
  for (const scheduling::Node& node : inlined.nodes()) {
    auto factors = tensor::quantized_factors(node.definition);
    if (!factors || !inlined.needs_kernel(node) || !is_product(node.definition) ||
        !tensor::sums_in_integers(node.definition, *factors)) {
      continue;
    }
    const auto flips = tensor::choose_signs(*factors, context.target, cost_of_sums);
    bool is_bare = node.definition.reduction->values[0]->type == i32;
    for (const int side : {0, 1}) {
      Quantized& factor = (*factors)[side];
      is_bare = is_bare && !flips[side] && ir::is_constant(factor.zero, 0);
      if (flips[side]) factor = factor.resigned();
    }
    if (is_bare) continue;
    context.schedule.redefine({node.key, 0}, tensor::integer_product(node.definition, *factors));
  }
}

bool try_tile_blocks(const Context& context, const Tensor& result, MatchedProduct product) {
  const auto& [stage, a, b, depth] = product;
  const Expr& term = stage.reduction->values[0];
  const std::optional<Quantized> left = tensor::as_quantized(a.value);
  std::optional<Quantized> right = tensor::as_quantized(b.value);
  if (context.target.info().dot_unit(i32) == nullptr || !is_sum_of_products(product) ||
      term->type != f32 || !stage.reduction->initial.empty() || !left || !right ||
      !left->scale.defined() || !right->scale.defined() || left->code->type != i8 ||
      !ir::is_constant(left->zero, 0) || !ir::is_true(left->mask) || !ir::is_true(right->mask) ||
      ir::contains(a.value * b.value, scheduling::is_out_of_range)) {
    return false;
  }
  if (right->code->type == i8) right = right->resigned();
  const Factor codes{.value = right->code, .axes = b.axes, .read = b.read};
  if (b.axes.size() != 1 || !ir::equal(b.axes[0].var, stage.axes.back()) ||
      !is_held(b, depth, context.constants) || b.read->args.size() != 2 || !has_one_source(codes)) {
    return false;
  }
  const std::int64_t block =
      block_of(left->scale * right->scale * cast(f32, right->zero), depth).value_or(1);
  if (block % nibbles_in_word != 0 || block > most_block ||
      !arith::proves(depth[0].extent % block == 0, {})) {
    return false;
  }
  BlockedProduct(context, std::move(product), *left, *right, block).write(result);
  return true;
}

}  // namespace warpfold::ops
