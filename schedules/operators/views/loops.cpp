#include "schedules/operators/views/loops.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>

namespace warpfold::ops {
namespace {

// An empty reduction reads nothing, so one loop stands for all the ways that its inputs may lie.
void flatten_empty_reduction(std::vector<ViewLoop>& loops, std::size_t outputs) {
  const auto empty = std::ranges::find(loops, 0, &ViewLoop::size);
  if (empty == loops.end() || !empty->reduced) return;
  ViewLoop none = *empty;
  std::fill(none.strides.begin() + outputs, none.strides.end(), 1);
  std::erase_if(loops, [](const ViewLoop& loop) { return loop.reduced; });
  for (ViewLoop& loop : loops) std::fill(loop.strides.begin() + outputs, loop.strides.end(), 0);
  loops.push_back(std::move(none));
}

// The first of the views with the most distinct elements.
std::size_t leading_view(const std::vector<ViewLoop>& loops, std::size_t views) {
  std::vector<double> elements(views, 1);
  for (const ViewLoop& loop : loops) {
    for (std::size_t v = 0; v < views; ++v) {
      if (loop.strides[v] != 0) elements[v] *= static_cast<double>(loop.size);
    }
  }
  return std::ranges::max_element(elements) - elements.begin();
}

bool merge_into(ViewLoop& outer, const ViewLoop& inner) {
  const auto continues = [&](std::int64_t long_step, std::int64_t step) {
    return long_step == step * inner.size;
  };
  if (outer.reduced != inner.reduced ||
      !std::ranges::equal(outer.strides, inner.strides, continues))
    return false;
  outer.size *= inner.size;
  outer.strides = inner.strides;
  return true;
}

// View `v`, whose element at the loops' start lies `offset` elements into `array`.
LoopedView follow(const std::vector<ViewLoop>& loops, std::size_t v, bool output,
                  const Array& array, std::int64_t offset) {
  LoopedView view;
  for (std::size_t i = 0; i < loops.size(); ++i) {
    const std::int64_t stride = loops[i].strides[v];
    if (output ? !loops[i].reduced : stride != 0) view.axes.push_back({i, !output && stride < 0});
  }
  if (!output) {
    std::ranges::sort(view.axes, {}, [&](const LoopedView::Axis& axis) {
      return std::pair(-std::abs(loops[axis.loop].strides[v]), axis.loop);
    });
  }
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  for (const auto [i, backwards] : view.axes) {
    shape.push_back(loops[i].size);
    strides.push_back(backwards ? -loops[i].strides[v] : loops[i].strides[v]);
    if (backwards) offset -= (shape.back() - 1) * strides.back();
  }
  view.array = Array::view(array.data<std::byte>() + offset * array.type().bytes(),
                           std::move(shape), array.type(), array.device(), std::move(strides));
  return view;
}

}  // namespace

ViewLoops::ViewLoops(const std::vector<Array>& arrays, std::size_t outputs,
                     std::vector<ViewLoop> axes, bool ordered) {
  if (arrays[0].size() == 0) axes = {{0, false, std::vector<std::int64_t>(arrays.size(), 1)}};
  std::erase_if(axes, [](const ViewLoop& loop) { return loop.size == 1; });
  flatten_empty_reduction(axes, outputs);

  const std::size_t leader = leading_view(axes, arrays.size());
  std::vector<std::int64_t> offsets(arrays.size());
  std::multimap<std::pair<bool, std::int64_t>, ViewLoop> sorted;
  for (ViewLoop& loop : axes) {
    const std::int64_t stride = loop.reduced && ordered ? 0 : loop.strides[leader];
    for (std::size_t v = 0; v < arrays.size() && stride < 0; ++v) {
      offsets[v] += (loop.size - 1) * loop.strides[v];
      loop.strides[v] = -loop.strides[v];
    }
    constexpr std::int64_t outermost = std::numeric_limits<std::int64_t>::min();
    const std::pair place(loop.reduced, stride == 0 ? outermost : -std::abs(stride));
    sorted.emplace(place, std::move(loop));
  }
  for (auto& [place, loop] : sorted) {
    if (loops.empty() || !merge_into(loops.back(), loop)) loops.push_back(std::move(loop));
  }
  for (std::size_t v = 0; v < arrays.size(); ++v) {
    views.push_back(follow(loops, v, v < outputs, arrays[v], offsets[v]));
  }
}

}  // namespace warpfold::ops
