#include "schedules/automatic/products/tropical.h"

#include <algorithm>
#include <array>

#include "schedules/automatic/products/match.h"
#include "schedules/automatic/stages.h"
#include "scheduling/reads.h"
#include "tensor/index.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using tensor::Definition;

// With fewer rows, columns or steps, the further passes would cost more than they save.
constexpr std::int64_t least_size = 32;

// Whether a factor holds each of these values anywhere. The others mean nothing if it has a NaN.
struct Survey {
  Expr nan;
  Expr infinity;
  Expr negative_infinity;
  Expr negative_zero;
};

bool compares_sums(const Definition& stage) {
  if (!stage.is_reduce() || stage.reduction->values.size() > 1) return false;
  const auto op = stage.reduction->combiner->single_op(0);
  const DType type = stage.reduction->values[0]->type;
  return (op == Op::min || op == Op::max) && (type == f32 || type == f64) &&
         stage.axes.size() > 1 && stage.reduction->values[0]->op == Op::add;
}

// Each of those values is an extreme of the bits, as a signed or an unsigned integer.
Survey survey(const Factor& factor, const MatchedProduct& product) {
  const Definition& stage = product.definition;
  AxisList all = product.depth;
  for (std::size_t d = stage.axes.size(); d-- > 0;) {
    if (ir::uses(factor.value, stage.axes[d])) {
      all.insert(
          factor.along_depth || !uses_any(stage.axes[d], factor.axes) ? all.begin() : all.end(),
          {stage.axes[d], 0, stage.shape[d]});
    }
  }
  const DType real = factor.value->type;
  const DType with_sign = real == f64 ? i64 : i32;
  const DType without = real == f64 ? u64 : u32;
  const auto extremes = [](const Tuple& a, const Tuple& b) {
    return Tuple{max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2])};
  };
  const Reducer reducer({lowest(with_sign), lowest(without), highest(with_sign)}, extremes,
                        Symmetry::commutative);
  const std::vector<Tensor> found = compute("extremes", {}, [&](const Index&) {
    std::vector<Var> axes;
    ir::ExprMap<Expr> values;
    for (const auto& axis : all) {
      values[axis.var] = axes.emplace_back(reduce_axis("k", axis.extent)) + axis.begin;
    }
    const Expr x = ir::substitute(factor.value, values);
    return reduce(reducer, {bitcast(with_sign, x), bitcast(without, x), bitcast(with_sign, x)},
                  axes);
  });
  const Expr top = bitcast(with_sign, highest(real));
  const Expr bottom = bitcast(without, lowest(real));
  return {found[0]() > top || found[1]() > bottom, found[0]() == top, found[1]() == bottom,
          found[2]() == lowest(with_sign)};
}

Tensor with_plain_comparisons(Definition stage, const MatchedProduct& product) {
  tensor::Reduction& reduction = *stage.reduction;
  const Var result = reduction.results[0];
  const Tensor quick = compute("quick", stage.shape, [&](const Index& i) {
    ir::ExprMap<Expr> values = ir::zipped(stage.axes, i);
    std::vector<Var> depth;
    for (const auto& axis : reduction.axes)
      values[axis.var] = depth.emplace_back(reduce_axis("k", axis.extent)) + axis.begin;
    const auto reducer =
        reduction.combiner->single_op(0) == Op::min ? Reducer::min_number : Reducer::max_number;
    return reduce(reducer(result->type), {ir::substitute(reduction.values[0], values)}, depth)[0];
  });
  const Survey a = survey(product.left, product);
  const Survey b = survey(product.right, product);
  const Expr may_differ = a.nan || b.nan || (a.negative_zero && b.negative_zero) ||
                          (a.infinity && b.negative_infinity) ||
                          (a.negative_infinity && b.infinity);
  Expr& extent = reduction.axes[0].extent;
  extent = min(select(may_differ, extent, 0), extent);
  const Expr chosen = select(may_differ, result, quick({stage.axes.begin(), stage.axes.end()}));
  for (Expr& value : stage.body) value = ir::substitute(value, {{result, chosen}});
  return stage_of(std::move(stage));
}

}  // namespace

void use_plain_comparisons(const Context& context) {
  const auto& stages = context.schedule.graph().stages;
  if (context.target.is_gpu() || context.overwrites() ||
      std::ranges::none_of(stages, compares_sums, &scheduling::Node::definition)) {
    return;
  }
  const Stages inlined(context.schedule.clone());
  for (const scheduling::Node& node : inlined.nodes()) {
    const Definition& stage = node.definition;
    const auto product =
        inlined.needs_kernel(node) && compares_sums(stage) ? match_product(stage) : std::nullopt;
    if (!product || !stage.reduction->initial.empty()) continue;
    const std::array<Expr, 2> symbols{product->left.symbol, product->right.symbol};
    const auto is_long = [](const AxisList& axes) {
      return size_of(axes).constant().value_or(0) >= least_size;
    };
    const auto is_plain = [&](const Factor& factor) {
      return !factor.slides && is_long(factor.axes) && !context.constants.source_of(factor.value);
    };
    if (is_plain(product->left) && is_plain(product->right) && is_long(product->depth) &&
        std::ranges::is_permutation(product->definition.reduction->values[0]->args, symbols,
                                    ir::equal) &&
        !ir::contains(stage.reduction->values[0], scheduling::is_out_of_range)) {
      context.schedule.redefine({node.key, 0}, with_plain_comparisons(stage, *product));
    }
  }
}

}  // namespace warpfold::ops
