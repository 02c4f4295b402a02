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

  Graph graph;  ///< The innermost one that is being recorded.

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

  /// Records what `describe` adds as a graph of its own, whose inputs are the values that it takes
  /// from outside. A stage that was defined earlier is computed outside. The body's own sizes and
  /// values are then forgotten.
  Graph record_body(const std::function<void()>& describe);
  /// Throws InputError inside one: only the model has inputs, outputs and state.
  void refuse_in_body(const std::string& name) const;
  /// The label for a node that is added now.
  std::string name_or(const std::string& otherwise) const { return name_at(Var("now"), otherwise); }

  /// Adds a call or a size, which has the caller's operands and results.
  void add(Node node);
  /// Adds a new stage that profiles list under `category`, and returns a placeholder for it.
  Tensor add_layer(const std::string& category, const Tensor& stage);

 private:
  using Stage = std::shared_ptr<const Definition>;
  /// A graph that waits while a body inside it is recorded.
  struct Scope {
    Graph graph;
    ValueMap<Tensor> values;
    std::int64_t start = 0;
  };

  std::string name_at(const Var& made, const std::string& otherwise) const;
  Node formula_for(const Stage& stage);
  void add_formula(const Stage& stage);
  void note_gathers(Node& node);

  std::vector<Stage> group_of(const Stage& recurrence) const;
  void add_recurrence(const std::vector<Stage>& group);
  void add_history(const Stage& stage, const Tensor& recurrence);

  void swap_with(Scope& other);
  bool is_constant(const Tensor& placeholder) const;
  bool belongs_outside(const Tensor& tensor) const;
  Tensor value_outside(const Tensor& tensor);
  void capture(const Tensor& tensor);

  std::vector<Scope> outer_;
  std::int64_t start_ = 0;  ///< The first variable that was made inside the current body.
  ValueMap<Tensor> values_;
  std::vector<Tensor> kept_;
  ir::ExprMap<Expr> own_sizes_;
  arith::Facts facts_;
  std::map<std::int64_t, std::string> labels_{{0, ""}};  ///< By the first variable that each names.
};

}  // namespace warpfold::graph
