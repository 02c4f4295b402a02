#include "schedules/operators/convolution/windows.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace warpfold::ops {
namespace {

constexpr std::int64_t largest_setting = std::int64_t{1} << 24;
constexpr int warps_per_block = 4;
constexpr std::int64_t most_unrolled_taps = 7;

Expr count_outputs(const Slide& slide, bool ceil_mode) {
  const auto taps = slide.taps.constant();
  const auto size = slide.size.constant();
  if (!taps) {
    const Expr span = (slide.taps - 1) * slide.dilation + 1;
    return max((slide.size + (slide.before + slide.after) - span) / slide.stride + 1, 0);
  }
  // The last window starts at or before `size + spare` of the padded image.
  std::int64_t spare = slide.before + slide.after - (*taps - 1) * slide.dilation - 1;
  if (ceil_mode) spare = std::max(spare, std::min(spare + slide.stride, slide.before) - 1);
  const std::int64_t added = spare + slide.stride;
  if (size) return std::max<std::int64_t>(*size + added, 0) / slide.stride;
  Expr count = added == 0 ? slide.size : slide.size + added;
  if (added < 0) count = max(count, 0);
  return slide.stride == 1 ? count : count / slide.stride;
}

template <class T>
std::vector<T> logical(std::vector<T> stored, Layout layout) {
  if (layout == Layout::channels_last)
    std::rotate(stored.begin() + 1, stored.end() - 1, stored.end());
  return stored;
}

// The widest run of at most `most` neighbours that wastes little of a row of `length`.
std::int64_t run_along(const Expr& length, std::int64_t most) {
  const auto size = length.constant();
  if (!size) return most;
  const std::int64_t runs = std::max<std::int64_t>((*size + most - 1) / most, 1);
  return std::max<std::int64_t>((*size + runs - 1) / runs, 1);
}

}  // namespace

Layout preferred_layout(const Target& /*target*/) { return Layout::channels_last; }

std::vector<Expr> in_layout(std::vector<Expr> logical, Layout layout) {
  if (layout == Layout::channels_last && logical.size() > 2) {
    std::rotate(logical.begin() + 1, logical.begin() + 2, logical.end());
  }
  return logical;
}

Expr Slide::taps_before(const Expr& output, const Expr& limit) const {
  return min(max(ceil_div(limit - position(output, 0), dilation), 0), taps);
}

std::vector<Slide> slides_of(const std::string& op, const Shape& x, const Shape& taps,
                             const Window& window, bool ceil_mode) {
  if (x.size() < 3) {
    throw InputError(fmt::format("{} takes x as [batch, channels, spatial...], but it has {} axes",
                                 op, x.size()));
  }
  const std::size_t rank = x.size() - 2;
  const auto check_count = [&](const char* what, std::size_t count) {
    if (count == rank) return;
    throw InputError(fmt::format("{} has {} {}, but x has {} spatial axes. Give one for each", op,
                                 count, what, rank));
  };
  const auto checked = [&](const char* what, std::int64_t value, std::int64_t least) {
    if (value >= least && value <= largest_setting) return value;
    throw InputError(fmt::format("the {} of {} must be from {} to {}, not {}", what, op, least,
                                 largest_setting, value));
  };
  check_count("window sizes", taps.size());
  std::vector<Slide> slides;
  for (std::size_t d = 0; d < rank; ++d) {
    const auto setting = [&](const char* what, const auto& list, std::int64_t least) {
      if (list.empty()) return least;
      check_count(what, list.size());
      return checked(what, list[d], least);
    };
    checked("window sizes", taps[d].constant().value_or(1), 1);
    Slide& slide = slides.emplace_back(Slide{.size = x[d + 2],
                                             .taps = taps[d],
                                             .stride = setting("strides", window.strides, 1),
                                             .dilation = setting("dilations", window.dilations, 1),
                                             .before = setting("pads", window.pads_before, 0),
                                             .after = setting("pads", window.pads_after, 0)});
    slide.outputs = count_outputs(slide, ceil_mode);
  }
  return slides;
}

Shape output_shape(const Expr& batch, const Expr& channels, const std::vector<Slide>& slides) {
  Shape shape{batch, channels};
  for (const Slide& slide : slides) shape.push_back(slide.outputs);
  return shape;
}

Images::Images(Shape input_shape, DType type, Layout layout, Epilogue before_work)
    : x(placeholder("x", in_layout(input_shape, layout), type)),
      wide(type.is_float() && type != f64 ? f32 : type),
      shape(std::move(input_shape)),
      input_layout(layout),
      prologue(std::move(before_work)),
      output_layout(layout) {}

Expr Images::read(const Index& index) const {
  const Expr value = cast(wide, x(in_layout(index, input_layout)));
  return prologue.apply ? cast(wide, prologue.apply(value, index)) : value;
}

Expr Images::read_padded(const Index& index, const Expr& padding) const {
  Expr inside = true;
  for (std::size_t d = 0; d < slides.size(); ++d) inside = inside && slides[d].holds(index[d + 2]);
  return select(inside, read(index), cast(wide, padding));
}

Tensor Images::output(const std::string& name,
                      const std::function<Expr(const Index&)>& value) const {
  return compute(name, in_layout(result_shape, output_layout), [&](const Index& stored) {
    const Index index = logical(stored, output_layout);
    return cast(epilogue.type.value_or(x.type()),
                epilogue.apply ? epilogue.apply(value(index), index) : value(index));
  });
}

std::vector<Var> Images::output_axes(const Stage& stage) const {
  std::vector<Var> axes;
  for (int d = 0; d < x.rank(); ++d) axes.push_back(stage.axis(d));
  return logical(axes, output_layout);
}

std::vector<Parameter> Images::parameters(const std::vector<Tensor>& weights,
                                          const Tensor& y) const {
  std::vector<Parameter> all{x};
  for (const auto* list : {&weights, &prologue.inputs, &epilogue.inputs}) {
    all.insert(all.end(), list->begin(), list->end());
  }
  all.emplace_back(y);
  return all;
}

// The axes skip the padding, except for the last: outputs along it share their loops.
Taps::Taps(const std::vector<Slide>& slides, const Index& output) : index{output[0], output[1]} {
  for (std::size_t d = 0; d < slides.size(); ++d) {
    const Slide& slide = slides[d];
    const Expr& at = output[d + 2];
    axes.push_back(d + 1 == slides.size() ? reduce_axis("tap", slide.taps)
                                          : reduce_axis("tap", slide.taps_before(at, 0),
                                                        slide.taps_before(at, slide.size)));
    index.push_back(slide.position(at, axes.back()));
  }
}

void tile_windows(Schedule& schedule, const Tensor& y, const Images& images, const Target& target) {
  Stage stage = schedule[y];
  const std::vector<Var> loops = stage.loops();
  std::vector<Var> outer(loops.begin(), loops.begin() + y.rank());
  std::vector<Var> inner(loops.begin() + y.rank(), loops.end());
  const bool channels_last = images.output_layout == Layout::channels_last;
  const Var last_tap = inner[images.slides.size() - 1];
  const auto taps = images.slides.back().taps.constant();
  const bool few_taps = taps && *taps <= most_unrolled_taps;
  if (few_taps) stage.unroll(last_tap);

  if (target.is_gpu()) {
    std::int64_t lanes = target.vector_bytes() / y.type().bytes();
    if (!channels_last || y.shape().back().constant().value_or(1) % lanes != 0) lanes = 1;
    const auto [vectors, lane] = stage.split(outer.back(), lanes);
    outer.back() = vectors;
    inner.push_back(lane);
    stage.reorder(inner).vectorize(lane);
    const auto [block, thread] =
        stage.split(stage.fuse(outer), warps_per_block * target.warp_size());
    stage.bind(block, block_x).bind(thread, thread_x);
    return;
  }

  const int lanes = target.vector_bytes() / images.wide.bytes();
  const Expr& width = images.slides.back().outputs;
  const bool lone = width.constant() == 1;
  const std::int64_t sums = target.vector_registers() / 2;
  // Neighbouring pixels share their loads. Without them, more channels hide the latency.
  const std::int64_t pixels = channels_last && few_taps ? run_along(width, sums - 1) : 1;
  const auto [vectors, lane] = stage.split(
      outer.back(), channels_last ? lanes * std::min<std::int64_t>(sums / pixels, 4) : lanes);
  outer.pop_back();
  std::vector<Var> within{vectors};
  if (channels_last) {
    const auto [runs, pixel] = stage.split(outer.back(), pixels);
    outer.pop_back();
    within = {runs, vectors};
    inner.push_back(pixel);
    stage.unroll(pixel);
  }
  within.insert(within.end(), inner.begin(), inner.end());
  within.push_back(lane);
  stage.reorder(within).vectorize(lane).parallel(stage.fuse(outer));
  if (lone) stage.parallel(vectors);
}

void spread_rows(Stage stage, const Target& target) {
  std::vector<Var> loops = stage.loops();
  if (!target.is_gpu()) {
    loops.resize(std::min<std::size_t>(loops.size(), 2));
    for (const Var& loop : loops) stage.parallel(loop);
    return;
  }
  const auto [block, thread] = stage.split(stage.fuse(loops), warps_per_block * target.warp_size());
  stage.bind(block, block_x).bind(thread, thread_x);
}

}  // namespace warpfold::ops
