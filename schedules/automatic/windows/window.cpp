#include "schedules/automatic/windows/window.h"

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "tensor/reads.h"

namespace warpfold::ops {
namespace {

using arith::Polynomial;
using ir::Op;

constexpr double filters_of_tile = 16;
// Threads or lanes can share a reduction of more terms than this.
constexpr double most_serial_taps = 64;

// The factor of `variable`, if `p` is linear in it, and otherwise 0.
std::int64_t coefficient(const Polynomial& p, const Var& variable) {
  const auto line = arith::as_linear(p, variable);
  return line && line->stride.terms.empty() ? line->stride.constant : 0;
}

// Gives `axis` the range from 0, where it stands for `value`.
void rebase(tensor::Reduction& reduction, tensor::ReduceAxis& axis, const Expr& value) {
  for (Expr& term : reduction.values) term = ir::substitute(term, {{axis.var, value}});
  axis.begin = 0;
}

// The index `axis * stride + tap * dilation + constant`, if `index` is one or has one inside.
std::optional<Polynomial> find_position(const Expr& index, const Var& axis,
                                        const tensor::ReduceAxis& tap) {
  if (index->type == index_type) {
    Polynomial p = Polynomial::of(index);
    const bool has_tap = coefficient(p, tap.var) != 0;
    if (coefficient(p, axis) > 0 && p.terms.size() == (has_tap ? 2 : 1) &&
        (has_tap || tap.extent.constant() == 1)) {
      return p;
    }
  }
  for (const Expr& part : index->args) {
    if (!ir::uses(part, tap.var)) continue;
    if (auto found = find_position(part, axis, tap)) return found;
  }
  return std::nullopt;
}

// The slides of one read, along axes that `fixed` does not use.
std::vector<Slide> slides_of(const Expr& read, const Expr& fixed,
                             const tensor::Definition& definition) {
  const tensor::Reduction& reduction = *definition.reduction;
  std::vector<Slide> slides;
  // Last first: a tap of extent 1 may have been simplified away, and then has only its order.
  for (std::size_t a = definition.axes.size(); a-- > 0;) {
    const Var& axis = definition.axes[a];
    const auto index =
        std::ranges::find_if(read->args, [&](const Expr& e) { return ir::uses(e, axis); });
    if (index == read->args.end() || ir::uses(fixed, axis)) continue;
    const bool has_tap = std::ranges::any_of(
        reduction.axes, [&](const auto& tap) { return ir::uses(*index, tap.var); });
    const bool may_lack_tap = fixed->op != Op::constant && slides.size() + 2 < read->args.size();
    for (const tensor::ReduceAxis& tap : std::views::reverse(reduction.axes)) {
      const auto position = find_position(*index, axis, tap);
      const bool fits =
          has_tap ? ir::uses(*index, tap.var) : may_lack_tap && !ir::uses(read, tap.var);
      const auto has_it = [&](const Slide& other) { return ir::equal(other.tap, tap.var); };
      if (!position || !fits || std::ranges::any_of(slides, has_it)) continue;
      Slide slide{.taps = tap.extent,
                  .outputs = definition.shape[a],
                  .stride = coefficient(*position, axis),
                  .dilation = has_tap ? coefficient(*position, tap.var) : 1,
                  .axis = axis,
                  .tap = tap.var};
      slide.size = arith::simplify(slide.span());
      if ((Polynomial::of(*index) - *position).terms.empty()) {
        slide.dimension = static_cast<int>(index - read->args.begin());
        slide.size = tensor::tensor_of(read).shape()[slide.dimension];
        slide.before = -position->constant;
      }
      slides.insert(slides.begin(), slide);
      break;
    }
  }
  return slides;
}

// Takes the read in `e` that has the most slides. Returns whether it has any.
bool find_image(WindowedReduction& window, const Expr& e, const Expr& fixed) {
  ir::visit(e, [&](const Expr& read) {
    if (read->op != Op::read) return;
    std::vector<Slide> slides = slides_of(read, fixed, window.definition);
    if (slides.size() <= window.slides.size()) return;
    window.slides = std::move(slides);
    window.read = read;
  });
  return !window.slides.empty();
}

bool find_factors(WindowedReduction& window) {
  const tensor::Reduction& reduction = *window.definition.reduction;
  Expr term = reduction.values[0];
  if (reduction.values.size() > 1 || reduction.combiner->single_op(0) != Op::add) return false;
  const bool masked = term->op == Op::select &&
                      ir::equal(arith::simplify(term->args[2]), ir::constant(term->type, 0));
  const Expr mask = masked ? term->args[0] : true;
  if (masked) term = Expr(term->args[1]);
  for (int side = 0; side < 2 && term->op == Op::mul; ++side) {
    const Expr& weight = term->args[1 - side];
    const bool is_read = ir::contains(weight, [](const Expr& e) { return e->op == Op::read; });
    if (!is_read || !find_image(window, term->args[side], weight)) continue;
    window.pixel = term->args[side];
    window.weight = weight;
    window.mask = mask;
    return true;
  }
  return false;
}

// Some reductions only look like windows. Those that cut one axis into parts, as a group norm or a
// reshaped matrix does, and those with few outputs of many terms each, suit rows or products.
bool is_long_reduction(const WindowedReduction& window) {
  const auto count = [](const Expr& size) {
    return static_cast<double>(size.constant().value_or(arith::Range::unbounded));
  };
  const std::vector<tensor::ReduceAxis>& axes = window.definition.reduction->axes;
  double terms = 1;
  double outputs = 1;
  bool overlaps = false;
  for (const Slide& slide : window.slides) {
    terms *= slide.taps.constant() ? count(slide.taps) : 1;
    outputs *= count(slide.outputs);
    overlaps = overlaps || slide.taps.constant().value_or(arith::Range::unbounded) >
                               slide.stride / slide.dilation;
  }
  // Each filter is another output of the same window.
  double filters = 1;
  for (std::size_t a = 0; a < window.definition.axes.size() && window.weight.defined(); ++a) {
    if (!ir::uses(window.pixel, window.definition.axes[a]) &&
        ir::uses(window.weight, window.definition.axes[a]) && outputs > 1) {
      filters *= count(window.definition.shape[a]);
    }
  }
  // However large the window, as in the gradient of a convolution's weights, enough filters share
  // each pixel to fill a register tile.
  const bool fills_tiles = filters >= filters_of_tile;
  if (!window.weight.defined() && axes.size() > window.slides.size()) return true;
  return (axes.size() == 1 && !overlaps) ||
         (terms > most_serial_taps && terms > outputs * filters && !fills_tiles);
}

}  // namespace

bool WindowedReduction::pads_with(const Expr& e, const Slide& slide, const Expr& value) const {
  const auto is_value_where = [&](const Expr& outside) {
    arith::Facts there = facts;
    there.assume(outside);
    there.assume(arith::simplify(outside, facts));
    return ir::equal(arith::simplify(e, there), arith::simplify(value));
  };
  const Expr position = slide.position(slide.axis, slide.tap);
  return (slide.before <= 0 || is_value_where(position < 0)) &&
         (slide.after == 0 || is_value_where(slide.size <= position));
}

std::optional<WindowedReduction> match_window(const tensor::Definition& definition) {
  if (!reduces_a_box(definition)) return std::nullopt;
  WindowedReduction window{definition};
  tensor::Reduction& reduction = *window.definition.reduction;
  for (std::size_t a = 0; a < definition.axes.size(); ++a) {
    window.facts.assume(definition.shape[a] > 0);
    window.facts.bind(definition.axes[a], 0, definition.shape[a]);
  }
  for (tensor::ReduceAxis& axis : reduction.axes) {
    if (axis.begin.constant() != 0) rebase(reduction, axis, axis.var + axis.begin);
    window.facts.bind(axis.var, 0, axis.extent);
  }
  if (!find_factors(window)) {
    for (const Expr& value : reduction.values) find_image(window, value, 0);
  }
  for (Slide& slide : window.slides) {
    if (slide.dilation < 0) {
      if (reduction.combiner->symmetry == Symmetry::ordered) return std::nullopt;
      const auto is_tap = [&](const auto& axis) { return ir::equal(axis.var, slide.tap); };
      rebase(reduction, *std::ranges::find_if(reduction.axes, is_tap), slide.taps - 1 - slide.tap);
      return match_window(window.definition);
    }
    const Expr overhang = arith::simplify(slide.span() - slide.before - slide.size, window.facts);
    if (arith::proves(overhang <= 0, window.facts)) continue;
    slide.after = window.facts.upper_bound(overhang).value_or(arith::Range::unbounded);
  }
  if (window.slides.empty() || is_long_reduction(window)) return std::nullopt;
  return window;
}

}  // namespace warpfold::ops
