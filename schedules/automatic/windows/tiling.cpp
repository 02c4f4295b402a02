#include "schedules/automatic/windows/tiling.h"

#include "schedules/automatic/products/products.h"
#include "schedules/automatic/windows/convolution.h"
#include "warpfold/error.h"

namespace warpfold::ops {
namespace {

// Filters that fill less than this part of a register leave too many of its lanes idle.
constexpr int sparse_lanes = 8;

std::optional<Tiled> in_register_tiles(const Convolution& conv, const Target& target) {
  const bool is_depthwise = conv.groups > 1 && conv.channels == 1 && !conv.dot;
  if (is_depthwise || (!conv.writes_last && conv.filters * sparse_lanes <= conv.vector)) {
    return std::nullopt;
  }
  const std::optional<Tiled> in_rows = direct_in_rows(conv, target);
  return in_rows ? in_rows : direct(conv, target);
}

}  // namespace

bool try_tile_window(const Context& context, const Stages& stages, const scheduling::Node& node) {
  const Target& target = context.target;
  const Tensor result(node.key, 0);
  const std::optional<WindowedReduction> window = match_window(node.definition);
  auto conv = window && !target.is_gpu() ? Convolution::of(*window, result, context) : std::nullopt;
  const bool insist = context.algorithm == ConvAlgorithm::winograd;
  const bool allowed = context.algorithm == ConvAlgorithm::fastest && target.math() != Math::strict;
  std::optional<Tiled> method;
  if (conv) {
    const Convolution in_floats = *conv;
    conv->use_dots();
    if (insist || allowed) method = winograd(in_floats, target, insist, conv->channels);
  }
  if (insist && !method) {
    throw InputError(
        "Winograd needs a CPU, weights of a constant shape, one group, no dilation, at most 8 "
        "taps, and few channels if there is a stride. Choose another algorithm");
  }
  if (!window || (target.is_gpu() && needs_product_tiles(context, stages, node))) return false;
  if (conv && !method) method = in_register_tiles(*conv, target);
  // Register tiles find their pixels by dividing by the width, which simplifies only if it is not
  // 0. Otherwise there is nothing to compute, and no need for tiles.
  const bool has_work = !method || context.choices.choose({conv->nonempty(), {}}) == 0;
  if (!method) method = sliding(*window, result, context);
  context.schedule.redefine(result, method->tensor);
  if (has_work) method->tile(context.schedule);
  return true;
}

Tiled hold_if_constant(const Tiled& packed, const Expr& weight, const Context& context) {
  const std::optional<Tensor> constant = context.constants.source_of(weight);
  if (!constant) return packed;
  // A model packs its constants on the host, so a GPU's tiling would not do.
  return {context.constants.hold(*constant, packed.tensor,
                                 context.target.is_gpu() ? nullptr : packed.tile)};
}

}  // namespace warpfold::ops
