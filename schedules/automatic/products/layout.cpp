#include "schedules/automatic/products/layout.h"

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "tensor/index.h"

namespace warpfold::ops {
namespace {

using arith::Polynomial;
using tensor::ReduceAxis;

// The axes that packing rearranges.
AxisList packed_axes(const Factor& factor, AxisList depth) {
  depth.insert(depth.end(), factor.axes.begin(), factor.axes.end());
  return without_units(std::move(depth));
}

}  // namespace

Expr flattened(const AxisList& axes) {
  Expr position = 0;
  for (const ReduceAxis& axis : axes) position = position * axis.extent + (axis.var - axis.begin);
  return position;
}

void unflatten(const AxisList& axes, const Expr& position, ir::ExprMap<Expr>& values) {
  for (const ReduceAxis& axis : axes) values[axis.var] = axis.begin;
  const AxisList longer = without_units(axes);
  Expr stride = 1;
  for (const ReduceAxis& axis : std::views::reverse(longer)) {
    const Expr steps = position / stride;
    values[axis.var] = axis.begin + (&axis == longer.data() ? steps : steps % axis.extent);
    stride = stride * axis.extent;
  }
}

ContiguousRun::ContiguousRun(const Expr& read, const AxisList& axes) {
  if (!read.defined() || read->args.empty()) return;
  const Tensor source = tensor::tensor_of(read);
  last_size = source.shape().back();
  Expr offset = 0;
  for (int d = 0; d < source.rank(); ++d) offset = offset * source.shape()[d] + read->args[d];
  ir::ExprMap<Expr> firsts;
  for (const ReduceAxis& axis : axes) {
    if (axis.extent.constant() == 1) firsts[axis.var] = axis.begin;
  }
  start = Polynomial::of(arith::simplify(ir::substitute(offset, firsts)));
  for (AxisList outer = without_units(axes); !outer.empty(); outer.pop_back()) {
    const auto line = arith::as_linear(start, outer.back().var);
    if (!line || !arith::proves(line->stride.to_expr() == length, {})) return;
    start = line->base + line->stride * Polynomial::of(outer.back().begin);
    length = arith::simplify(length * outer.back().extent);
  }
  spans_axes = true;
}

bool ContiguousRun::is_in_vectors(int elements, const arith::Facts& facts) const {
  return facts.divisor(Polynomial::of(length)) % elements == 0 &&
         facts.divisor(start) % elements == 0;
}

bool can_pack(const Factor& factor, const AxisList& depth) {
  if (!factor.read.defined() || size_of(factor.axes).constant() == 1) return false;
  const AxisList axes = packed_axes(factor, depth);
  const Tuple& indices = factor.read->args;
  const Tensor source = tensor::tensor_of(factor.read);
  const auto has_dimension = [&](const ReduceAxis& axis) {
    const auto index = std::ranges::find_if(
        indices, [&](const Expr& e) { return ir::equal(arith::simplify(e), axis.var); });
    return index != indices.end() && ir::is_constant(axis.begin, 0) &&
           arith::proves(source.shape()[index - indices.begin()] == axis.extent, {});
  };
  return std::ranges::all_of(axes, has_dimension) &&
         std::ranges::count_if(indices, [&](const Expr& e) { return uses_any(e, axes); }) ==
             std::ssize(axes);
}

void pack(Factor& factor, const AxisList& depth, int width,
          const std::function<Tensor(const Tensor& stage)>& store, const Grouping& grouping) {
  const Expr read = factor.read;
  const Tensor source = tensor::tensor_of(read);
  const AxisList axes = packed_axes(factor, depth);
  Shape shape;
  Index index;
  for (int d = 0; d < source.rank(); ++d) {
    if (uses_any(read->args[d], axes)) continue;
    shape.push_back(source.shape()[d]);
    index.push_back(read->args[d]);
  }
  const Expr count = size_of(factor.axes);
  const Expr position = flattened(factor.axes);
  const bool is_grouped = grouping.steps > 1;
  const Expr steps = is_grouped ? ceil_div(size_of(depth), grouping.steps) : size_of(depth);
  const Expr own_step = is_grouped ? flattened(depth) / grouping.steps : flattened(depth);
  if (width > 0) {
    shape.insert(shape.end(), {ceil_div(count, width), steps, width});
    index.insert(index.end(), {position / width, own_step, position % width});
  } else if (width == depth_last) {
    shape.insert(shape.end(), {count, steps});
    index.insert(index.end(), {position, own_step});
  } else {
    shape.insert(shape.end(), {steps, count});
    index.insert(index.end(), {own_step, position});
  }
  const Tensor stage = compute("packed", shape, [&](const Index& i) {
    const auto [step, last] =
        width == depth_last ? std::pair(i.back(), i.end()[-2]) : std::pair(i.end()[-2], i.back());
    const Expr j = width > 0 ? i.end()[-3] * width + last : last;
    const auto element = [&](const Expr& k) {
      ir::ExprMap<Expr> values;
      unflatten(factor.axes, j, values);
      unflatten(depth, k, values);
      Index at;
      for (auto other = i.begin(); const Expr& e : read->args) {
        at.push_back(uses_any(e, axes) ? ir::substitute(e, values) : *other++);
      }
      return source(at);
    };
    const Expr value = is_grouped ? grouping.element(step, element) : element(step);
    return select(j < count, value, cast(value->type, 0));
  });
  factor.read = store(stage)(index);
  if (!is_grouped) {
    factor.value = ir::rewrite(factor.value,
                               [&](const Expr& e) { return ir::equal(e, read) ? factor.read : e; });
  }
  factor.along_depth = width == 1 || width == depth_last;
}

}  // namespace warpfold::ops
