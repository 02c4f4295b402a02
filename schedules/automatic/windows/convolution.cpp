#include "schedules/automatic/windows/convolution.h"

#include <algorithm>
#include <cmath>

#include "arith/simplify.h"
#include "schedules/automatic/products/layout.h"
#include "schedules/tiling/counts.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using arith::Polynomial;
using ir::Op;

// `e` with `position` for each `slide.position(axis, tap)`, however that is spelt.
Expr at_position(const Expr& e, const Slide& slide, const Var& position) {
  // The simplifier has replaced an axis of extent 1 by 0.
  const bool by_tap = slide.outputs.constant() == 1;
  const Polynomial offset = Polynomial::of(
      (by_tap ? 0 : slide.axis * slide.stride) +
      (slide.taps.constant() == 1 ? 0 : slide.tap * slide.dilation) - position - slide.before);
  const auto replaced = [&](const Expr& index) {
    const Polynomial p = Polynomial::of(index);
    const auto line = arith::as_linear(p, by_tap ? slide.tap : slide.axis);
    const std::int64_t times =
        line ? line->stride.constant / (by_tap ? slide.dilation : slide.stride) : 0;
    const Polynomial rest = p - offset * times;
    return times == 0 || rest.uses(slide.axis) || rest.uses(slide.tap) ? index : rest.to_expr();
  };
  return ir::rewrite(
      e, [&](const Expr& node) { return node->type == index_type ? replaced(node) : node; });
}

Expr first_read(const Expr& e) {
  Expr found;
  ir::visit(e, [&](const Expr& node) {
    if (node->op == Op::read && !found.defined()) found = node;
  });
  return found;
}

}  // namespace

std::optional<Convolution> Convolution::of(const WindowedReduction& window, const Tensor& result,
                                           const Context& context) {
  if (!window.weight.defined()) return std::nullopt;
  Convolution conv;
  conv.context_ = &context;
  conv.definition_ = window.definition;
  conv.weight_ = window.weight;
  conv.result = result;
  conv.type = window.weight->type;
  conv.vector = context.target.vector_bytes() / conv.type.bytes();
  const auto count = std::min<std::ptrdiff_t>(std::ssize(window.slides), 2);
  std::copy(window.slides.end() - count, window.slides.end(), conv.slides.end() - count);
  if ((conv.type != f32 && conv.type != f64 && conv.type != i32) ||
      window.definition.reduction->combiner->symmetry == Symmetry::ordered ||
      !conv.find_pixel(window) || !conv.sort_axes(window) ||
      ir::contains(conv.pixel_ * conv.weight_, scheduling::is_out_of_range)) {
    return std::nullopt;
  }
  const Expr& innermost = window.read->args.back();
  conv.reads_last = std::ranges::none_of(
      window.slides, [&](const Slide& slide) { return ir::uses(innermost, slide.axis); });
  conv.writes_last = ir::equal(window.definition.axes.back(), conv.filter_axes_.back().var);
  conv.is_prepacked = context.constants.source_of(window.weight).has_value();
  conv.is_bare = conv.pixel_->op == Op::read && without_units(conv.channel_axes_).size() <= 1;
  // Tuning records know a layer by its shapes alone, whatever is fused into it.
  const Tensor image = tensor::tensor_of(window.read);
  const Tensor weights = tensor::tensor_of(first_read(window.weight));
  conv.knobs = Knobs("conv",
                     {placeholder("x", image.shape(), image.type()),
                      placeholder("weights", weights.shape(), weights.type()),
                      placeholder("y", result.shape(), image.type())},
                     context.target);
  return conv;
}

// Separates the padding of zeros from the pixel. Any other border stays part of the pixel.
bool Convolution::find_pixel(const WindowedReduction& window) {
  arith::Facts inside = window.facts;
  for (Slide& slide : slides) {
    if (!slide.axis.defined()) continue;
    if (!slide.taps.constant() || slide.size.constant() == 0) return false;
    is_masked = is_masked || (slide.is_padded() && !ir::is_true(window.mask));
    if (ir::is_true(window.mask) ? window.pads_with(window.pixel, slide, cast(type, 0))
                                 : window.pads_with(window.mask, slide, false)) {
      const Expr holds = slide.holds(slide.position(slide.axis, slide.tap));
      inside.assume(holds && arith::simplify(holds, window.facts));
    } else {
      slide.before = slide.after = 0;
      slide.size = arith::simplify(slide.span(), window.facts);
    }
  }
  pixel_ = arith::simplify(window.pixel, inside);
  for (int d = 0; d < 2; ++d) {
    if (!slides[d].axis.defined()) continue;
    pixel_ = at_position(pixel_, slides[d], positions_[d]);
    if (ir::uses(pixel_, slides[d].axis) || ir::uses(pixel_, slides[d].tap)) return false;
  }
  return arith::proves(window.mask, inside);
}

// The weights use the filters' axes. Those that the pixel uses too are the group's.
bool Convolution::sort_axes(const WindowedReduction& window) {
  const auto is_in = [](const auto& list, const Var& axis) {
    return std::ranges::any_of(list, [&](const Slide& slide) {
      return slide.axis.defined() && (ir::equal(slide.axis, axis) || ir::equal(slide.tap, axis));
    });
  };
  for (std::size_t a = 0; a < definition_.axes.size(); ++a) {
    const Var& axis = definition_.axes[a];
    AxisList& list = !ir::uses(weight_, axis) ? batch_axes_
                     : ir::uses(pixel_, axis) ? group_axes_
                                              : filter_axes_;
    if (!is_in(slides, axis)) list.push_back({axis, 0, definition_.shape[a]});
  }
  filter_axes_.insert(filter_axes_.begin(), group_axes_.begin(), group_axes_.end());
  for (const tensor::ReduceAxis& axis : definition_.reduction->axes) {
    const auto place = is_in(window.slides, axis.var) ? channel_axes_.begin() : channel_axes_.end();
    if (!is_in(slides, axis.var)) channel_axes_.insert(place, axis);
  }
  if (filter_axes_.empty() || !size_of(filter_axes_).constant() ||
      !size_of(channel_axes_).constant()) {
    return false;
  }
  if (filter_axes_.size() == 1) find_group_of_filter();
  batch = size_of(batch_axes_);
  groups = *size_of(group_axes_).constant();
  filters = *size_of(filter_axes_).constant() / groups;
  channels = *size_of(channel_axes_).constant();
  return true;
}

// Where the pixel uses the filter only as `filter / n`, each group has n filters.
void Convolution::find_group_of_filter() {
  const Var group("group");
  const Var& filter = filter_axes_[0].var;
  std::int64_t each = 0;
  const Expr grouped = ir::rewrite(pixel_, [&](const Expr& e) -> Expr {
    if (e->op != Op::div || !ir::equal(e->args[0], filter)) return e;
    if (each == 0) each = e->args[1].constant().value_or(0);
    return ir::is_constant(e->args[1], each) ? group : e;
  });
  if (each <= 0 || ir::uses(grouped, filter) || *size_of(filter_axes_).constant() % each != 0)
    return;
  pixel_ = grouped;
  group_axes_ = {{group, 0, size_of(filter_axes_) / each}};
}

// A run-time image is taken to be a square that, with its result, fills half of a core's cache.
std::int64_t Convolution::likely_outputs(int axis) const {
  constexpr std::int64_t smallest = 8;
  constexpr std::int64_t largest = 4096;
  if (const auto size = outputs(axis).constant()) return std::min(*size, largest);
  const std::int64_t pixels =
      context_->target.cache_bytes() / 2 / (channels + filters) / type.bytes();
  return std::max<std::int64_t>(std::llround(std::sqrt(pixels)), smallest);
}

std::vector<Expr> Convolution::nonempty() const {
  std::vector<Expr> conditions{outputs(0) > 0, outputs(1) > 0};
  for (std::size_t i = 1; i < batch_axes_.size(); ++i) {
    conditions.push_back(batch_axes_[i].extent > 0);
  }
  return conditions;
}

Expr Convolution::is_inside(const Expr& row, const Expr& column) const {
  return slides[0].holds(row) && slides[1].holds(column);
}

Expr Convolution::pixel(const Index& index) const {
  ir::ExprMap<Expr> values{{positions_[0], index[2]}, {positions_[1], index[3]}};
  unflatten(batch_axes_, index[0], values);
  unflatten(group_axes_, index[1] / channels, values);
  return at_channel(pixel_, groups == 1 ? index[1] : index[1] % channels, values);
}

Expr Convolution::at_channel(const Expr& e, const Expr& channel, ir::ExprMap<Expr> values) const {
  const auto element = [&](const Expr& own) {
    unflatten(channel_axes_, own, values);
    return ir::substitute(e, values);
  };
  return dot ? dot->word(channel, size_of(channel_axes_), element) : element(channel);
}

void Convolution::use_dots() {
  if (channels > 1) dot = Dot::of(pixel_, weight_, context_->target);
  if (!dot) return;
  pixel_ = dot->left;
  weight_ = dot->right;
  is_bare = pixel_->op == Op::read && without_units(channel_axes_).size() == 1 && reads_last &&
            channels % dot->depth() == 0;
  channels = divide_up(channels, dot->depth());
}

std::int64_t Convolution::registers() const {
  return context_->target.vector_registers() - (dot ? dot->temporaries() : 0);
}

Expr Convolution::padded_pixel(const Index& index) const {
  return select(is_inside(index[2], index[3]), pixel(index), 0);
}

Expr Convolution::weight(const Expr& group, const Expr& filter, const Expr& channel,
                         const Expr& row, const Expr& column) const {
  ir::ExprMap<Expr> values{{slides[1].tap, column}};
  if (slides[0].tap.defined()) values[slides[0].tap] = row;
  unflatten(filter_axes_, group * filters + filter, values);
  return select(filter < filters, at_channel(weight_, channel, values), 0);
}

Tiled Convolution::in_panels(std::int64_t lanes) const {
  const Shape shape{groups, divide_up(filters, lanes), taps(0), taps(1), channels, lanes};
  const Tensor panels = compute("panels", shape, [&](const Index& i) {
    return weight(i[0], i[1] * lanes + i[5], i[4], i[2], i[3]);
  });
  return spread(panels, context_->target);
}

Tensor Convolution::output(const std::function<Expr(const Index&)>& sum) const {
  const Expr row = slides[0].axis.defined() ? Expr(slides[0].axis) : 0;
  Expr value = sum({flattened(batch_axes_), flattened(filter_axes_), row, slides[1].axis});
  const tensor::Reduction& reduction = *definition_.reduction;
  if (!reduction.initial.empty()) value = reduction.initial[0] + value;
  tensor::Definition stage = definition_;
  stage.reduction.reset();
  for (Expr& e : stage.body) e = ir::substitute(e, {{reduction.results[0], value}});
  return stage_of(std::move(stage));
}

std::array<Var, 4> Convolution::output_loops(Stage stage) const {
  std::vector<Var> items;
  std::vector<Var> outputs;
  for (const tensor::ReduceAxis& axis : batch_axes_) items.push_back(axis.var);
  for (const tensor::ReduceAxis& axis : filter_axes_) outputs.push_back(axis.var);
  std::vector<Var> order = items;
  for (const Slide& slide : slides) {
    if (slide.axis.defined()) order.push_back(slide.axis);
  }
  order.insert(order.end(), outputs.begin(), outputs.end());
  Var filter = stage.reorder(order).fuse(outputs);
  // An axis that the definition lacks gets a loop of one iteration.
  const auto added_loop = [&] {
    const auto [once, all] = stage.split(filter, groups * filters);
    filter = all;
    return once;
  };
  const Var item = items.empty() ? added_loop() : stage.fuse(items);
  const Var row = slides[0].axis.defined() ? slides[0].axis : added_loop();
  stage.reorder({item, row, slides[1].axis, filter});
  return {item, filter, row, slides[1].axis};
}

// The stores jump between pixels, which the processor does not foresee.
void Convolution::prefetch_output(Stage stage, std::int64_t columns,
                                  std::int64_t filters_ahead) const {
  if (!writes_last) return;
  Index index(definition_.axes.begin(), definition_.axes.end());
  index.back() = index.back() + filters_ahead;
  stage.prefetch(ir::substitute(result(index), {{slides[1].axis, slides[1].axis + columns}}));
}

}  // namespace warpfold::ops
