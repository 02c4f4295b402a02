#pragma once

#include <map>
#include <vector>

#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// The definition's own axes and then its reduction axes.
std::vector<Var> root_axes(const Node& node);

/// Two axes are in one class if a chain of reads such as `x(i, k)` passes one on as the other.
class AxisClasses {
 public:
  using Class = std::pair<const void*, std::size_t>;

  explicit AxisClasses(const Graph& graph);

  /// The class of one of root_axes(node).
  Class of(const Node& node, std::size_t axis) const { return leader({node.key.get(), axis}); }

 private:
  Class leader(Class axis) const;

  std::map<Class, Class> parent_;
};

}  // namespace warpfold::scheduling
