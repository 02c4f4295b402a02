#include "scheduling/axis_classes.h"

#include <algorithm>

#include "scheduling/axes.h"
#include "scheduling/reads.h"

namespace warpfold::scheduling {

std::vector<Var> root_axes(const Node& node) {
  std::vector<Var> axes = node.definition.axes;
  if (!node.is_scan()) std::ranges::copy(combined_axes(node), std::back_inserter(axes));
  return axes;
}

AxisClasses::AxisClasses(const Graph& graph) {
  for (const Node& node : graph.stages) {
    const std::vector<Var> axes = root_axes(node);
    for (const Expr& read : reads_of(node.definition)) {
      for (std::size_t i = 0; i < axes.size(); ++i) {
        for (std::size_t d = 0; d < read->args.size(); ++d) {
          const Class own = of(node, i);
          const Class theirs = leader({read->source.get(), d});
          if (ir::equal(read->args[d], axes[i]) && own != theirs) parent_[own] = theirs;
        }
      }
    }
  }
}

AxisClasses::Class AxisClasses::leader(Class axis) const {
  while (parent_.contains(axis)) axis = parent_.at(axis);
  return axis;
}

}  // namespace warpfold::scheduling
