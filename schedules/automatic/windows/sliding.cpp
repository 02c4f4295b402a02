// Windows that each vector lane or GPU thread reduces by itself.
#include <algorithm>

#include "schedules/automatic/windows/tiling.h"
#include "schedules/tiling/counts.h"
#include "schedules/tiling/loops.h"
#include "scheduling/reads.h"
#include "tensor/index.h"

namespace warpfold::ops {
namespace {

constexpr std::int64_t most_unrolled_taps = 7;
constexpr std::int64_t most_vectors = 4;

// Makes the terms read a copy of the weights in which neighbouring filters are adjacent.
Tiled pack_weights(const WindowedReduction& window, tensor::Definition& stage,
                   const Context& context) {
  const bool widens = window.weight->op == ir::Op::cast &&
                      window.weight->args[0]->type.bytes() < window.weight->type.bytes() &&
                      window.weight->args[0]->op == ir::Op::read;
  const Expr& weight = widens ? window.weight->args[0] : window.weight;
  Index index;
  Shape shape;
  const auto add = [&](const Var& axis, const Expr& extent) {
    if (!ir::uses(weight, axis)) return;
    index.push_back(axis);
    shape.push_back(max(extent, 0));
  };
  for (const tensor::ReduceAxis& axis : stage.reduction->axes) add(axis.var, axis.extent);
  const std::size_t depth = index.size();
  for (std::size_t a = 0; a < stage.axes.size(); ++a) add(stage.axes[a], stage.shape[a]);
  const bool is_in_order = weight->op == ir::Op::read && !weight->args.empty() &&
                           ir::equal(weight->args.back(), stage.axes.back());
  if (index.size() == depth || is_in_order || !ir::is_true(window.mask) ||
      ir::contains(weight, scheduling::is_out_of_range)) {
    return {};
  }
  const Tensor copied = compute("packed", shape, [&](const Index& i) {
    ir::ExprMap<Expr> values;
    for (std::size_t d = 0; d < i.size(); ++d) values[index[d]] = i[d];
    return ir::substitute(weight, values);
  });
  Tiled packed = hold_if_constant(spread(copied, context.target), weight, context);
  stage.reduction->values[0] = window.pixel * cast(window.pixel->type, packed.tensor(index));
  return packed;
}

// Puts the taps outermost. Their loops skip any padding that cannot change the result, except for
// the last: outputs along it share their loops.
void arrange_taps(const WindowedReduction& window, tensor::Reduction& reduction) {
  auto next = reduction.axes.begin();
  for (const Slide& slide : window.slides) {
    auto tap = std::ranges::find_if(
        reduction.axes, [&](const auto& axis) { return ir::equal(axis.var, slide.tap); });
    if (reduction.combiner->symmetry != Symmetry::ordered) {
      std::rotate(next, tap, tap + 1);
      tap = next++;
    }
    const auto is_idle = [&](const Expr& value, const Expr& identity) {
      return window.pads_with(value, slide, identity);
    };
    if (&slide != &window.slides.back() && slide.is_padded() &&
        std::ranges::equal(reduction.values, reduction.combiner->identity, is_idle)) {
      tap->begin = slide.taps_before(slide.axis, 0);
      tap->extent = slide.taps_before(slide.axis, slide.size) - tap->begin;
    }
  }
}

void tile_windows(Stage stage, const WindowedReduction& window, const tensor::Reduction& reduction,
                  const Target& target) {
  const Shape& shape = window.definition.shape;
  const Slide& across = window.slides.back();
  const std::vector<Var> loops = stage.loops();
  std::vector<Var> outer(loops.begin(), loops.begin() + std::ssize(shape));
  std::vector<Var> inner(loops.begin() + std::ssize(shape), loops.end());
  const bool channels_last = !ir::equal(across.axis, outer.back());
  const bool few_taps =
      across.taps.constant().value_or(most_unrolled_taps + 1) <= most_unrolled_taps;
  if (few_taps) stage.unroll(across.tap);
  if (target.is_gpu()) {
    std::int64_t lanes = target.vector_bytes() / window.definition.types[0].bytes();
    if (!channels_last || shape.back().constant().value_or(1) % lanes != 0) lanes = 1;
    const auto [vectors, lane] = stage.split(outer.back(), lanes);
    outer.back() = vectors;
    inner.push_back(lane);
    one_thread_each(stage.reorder(inner).vectorize(lane), outer, target);
    return;
  }

  const DType type = window.definition.reduction->values[0]->type;
  const int lanes =
      target.vector_bytes() / std::max(type.bytes(), type.is_float() ? f32.bytes() : 1);
  const std::int64_t sums = target.vector_registers() / 2;
  // Neighbouring pixels share their loads. Without them, more channels hide the latency.
  const std::int64_t pixels =
      channels_last && few_taps
          ? even_part(across.outputs.constant().value_or(sums - 1), sums - 1, 1)
          : 1;
  const auto [vectors, lane] = stage.split(
      outer.back(), channels_last ? lanes * std::min(sums / pixels, most_vectors) : lanes);
  outer.pop_back();
  std::vector<Var> order{vectors};
  if (!channels_last && few_taps && window.slides.size() == 2) {
    // Each vector has a single sum, so the loop over a window's rows would take much of the time.
    const tensor::ReduceAxis& down = reduction.axes[0];
    if (down.extent.constant().value_or(most_unrolled_taps + 1) <= most_unrolled_taps) {
      stage.unroll(down.var);
    }
  }
  if (channels_last) {
    const auto [runs, pixel] = stage.split(across.axis, pixels);
    std::erase_if(outer, [&](const Var& loop) { return ir::equal(loop, across.axis); });
    order = {runs, vectors};
    inner.push_back(pixel);
    stage.unroll(pixel);
  }
  const Var first = order[0];
  order.insert(order.begin(), outer.begin(), outer.end());
  order.insert(order.end(), inner.begin(), inner.end());
  order.push_back(lane);
  stage.reorder(order).vectorize(lane).parallel(outer.empty() ? first : stage.fuse(outer));
  if (!outer.empty() && across.outputs.constant() == 1) stage.parallel(vectors);
}

}  // namespace

Tiled spread(const Tensor& packed, const Target& target) {
  return {packed, [=](Schedule& s) {
            std::vector<Var> loops = s[packed].loops();
            if (target.is_gpu()) return one_thread_each(s[packed], loops, target);
            loops.resize(std::min<std::size_t>(loops.size(), 2));
            for (const Var& loop : loops) s[packed].parallel(loop);
          }};
}

Tiled sliding(const WindowedReduction& window, const Tensor& result, const Context& context) {
  tensor::Definition stage = window.definition;
  arrange_taps(window, *stage.reduction);
  const Tiled packed = window.weight.defined() ? pack_weights(window, stage, context) : Tiled{};
  return {stage_of(stage), [=, target = context.target](Schedule& s) {
            packed.tile(s);
            tile_windows(s[result], window, *stage.reduction, target);
          }};
}

}  // namespace warpfold::ops
