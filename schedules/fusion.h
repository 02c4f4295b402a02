// Which stages the automatic schedule puts in one kernel.
#pragma once

#include <optional>
#include <vector>

#include "schedules/rows.h"
#include "scheduling/axis_classes.h"

namespace warpfold::ops {

/// Inlines every elementwise stage but the outputs and those too costly to compute twice. Returns
/// what is left, as its kernels will see it.
scheduling::Graph inline_cheap_stages(Schedule& schedule);

/// The stages that can share a kernel with `root`, because they all work along the same rows.
struct Fusion {
  const scheduling::Node* root = nullptr;
  /// The root's axes that run along a row, outermost first. They are adjacent, or reduced.
  std::vector<Var> along;
  /// With `along` as one axis. None if the root has no axes, or its rows differ in length.
  std::optional<Rows> rows;
  Along role = Along::maps;
  DType type;  ///< The widest that the kernel streams through.
  /// Readers first.
  std::vector<const scheduling::Node*> guests;
  /// Inputs that only this kernel reads, and element by element.
  std::vector<Tensor> streamed;
};

/// Later stages have their kernels already, so a stage that they read stays out.
Fusion fuse_into(const scheduling::Node& root, const scheduling::Graph& graph,
                 const scheduling::AxisClasses& classes);

}  // namespace warpfold::ops
