// Records the tensors that a ModelBuilder is given as the nodes of a Graph.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "arith/facts.h"
#include "graph/graph.h"

namespace warpfold::graph {

class Draft {
 public:
  Draft() = default;
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  Graph graph;

  /// Names the nodes of the tensors that are defined from now on.
  void set_label(const std::string& text);

  void add_size(const Var& size);
  /// An expression of the caller's sizes, in the graph's own. An error names `user`.
  Expr in_own_sizes(const Expr& e, const std::string& user) const;

  /// Gives the caller's tensor a new value of the graph.
  Tensor declare(const Tensor& tensor);
  bool knows(const Tensor& tensor) const { return values_.contains(tensor); }
  /// The value for any tensor, with a formula for each stage that is new.
  Tensor value_of(const Tensor& tensor);

  /// Adds a call or a size, which has the caller's operands and results.
  void add(Node node);
  /// Adds a new stage that profiles list under `category`, and returns a placeholder for it.
  Tensor add_layer(const std::string& category, const Tensor& stage);

 private:
  std::string name_at(const Var& made, const std::string& otherwise) const;
  void add_formula(const std::shared_ptr<const Definition>& stage);
  void note_gathers(Node& node);

  ValueMap<Tensor> values_;
  std::vector<Tensor> kept_;
  ir::ExprMap<Expr> own_sizes_;
  arith::Facts facts_;
  std::map<std::int64_t, std::string> labels_{{0, ""}};  ///< By the first variable that each names.
};

}  // namespace warpfold::graph
