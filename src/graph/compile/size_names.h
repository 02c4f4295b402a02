// Shortens the sizes that a kernel sees. In a model they may be long formulas, such as
// (h + 31) / 32 * ((w + 31) / 32), which every proof about an index would have to multiply out.
#pragma once

#include <vector>

#include "arith/facts.h"
#include "graph/graph.h"

namespace warpfold::graph {

/// Gives a variable to each formula whose own variables the kernel uses in no other way, so that no
/// relation between its sizes is lost.
class SizeNames {
 public:
  struct Name {
    Var variable;
    Expr value;  ///< In the graph's sizes.
    arith::Range range;
  };

  /// `extents` are the formulas to try, and `others` all the kernel's other expressions.
  SizeNames(const Graph& graph, const Shape& extents, const std::vector<Expr>& others);

  /// One of those expressions, in the new variables.
  Expr operator()(const Expr& e) const { return shortened_.at(e); }
  const std::vector<Name>& names() const { return names_; }

 private:
  bool try_to_name(arith::Polynomial formula);

  std::size_t graph_sizes_;
  arith::Facts facts_;
  ir::ExprMap<Expr> shortened_;
  ir::ExprSet tried_;
  std::vector<Name> names_;
};

}  // namespace warpfold::graph
