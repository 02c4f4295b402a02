// A model as a list of nodes. Every value between nodes is a placeholder, so a node can be changed
// without touching those that read it, and nothing here recurses through the model's depth.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "tensor/definition.h"
#include "warpfold/ops/convolution.h"

namespace warpfold::graph {

using tensor::Definition;

struct ValueHash {
  std::size_t operator()(const Tensor& value) const {
    return std::hash<const void*>()(value.definition().get()) + value.component();
  }
};
template <class T>
using ValueMap = std::unordered_map<Tensor, T, ValueHash>;
using ValueSet = std::unordered_set<Tensor, ValueHash>;

/// Elementwise work on an operator's first operand or on its result, over that tensor's logical
/// axes. There is none if `body` is undefined.
struct Fringe {
  Var element;
  std::vector<Var> axes;
  Expr body;
};

enum class Kind : std::uint8_t {
  formula,
  conv,
  max_pool,
  average_pool,
  matmul,
  softmax,
  log_softmax,
  custom,
  size,  ///< Reads a run-time size from its operand. It has no result.
};

struct Node {
  Kind kind = Kind::formula;
  std::string name;
  std::vector<Tensor> operands;  ///< A formula has none but what it reads.
  std::vector<Tensor> results;
  bool constant = false;  ///< Whether it depends on constants alone, and so runs once.

  Definition definition;     ///< Of a formula.
  std::vector<Node> guests;  ///< Earlier formulas that only this call reads, in order.

  Fringe prologue;
  Fringe epilogue;
  ops::Layout layout = ops::Layout::channels_first;         ///< Of the first operand.
  ops::Layout result_layout = ops::Layout::channels_first;  ///< A pool's is the same.
  ops::Window window;
  std::vector<std::int64_t> pool_size;
  bool ceil_mode = false;
  bool count_padding = false;
  std::int64_t groups = 1;
  bool transpose_a = false;
  bool transpose_b = false;
  int axis = 0;
  std::function<Operator(const Target&)> make;
  std::size_t size = 0;  ///< The position of the size that it reads.
  Expr most;

  bool is_pool() const { return kind == Kind::max_pool || kind == Kind::average_pool; }
  /// Whether it is a formula with no reduction, scan or scatter.
  bool is_map() const { return kind == Kind::formula && !definition.reduction; }
};

struct Graph {
  struct Port {
    std::string name;
    Tensor value;
    std::string shape_text;
  };
  /// The graph names each run-time size by its position, so that equal layers print alike.
  struct Size {
    Var own;
    Var callers;
  };
  struct Requirement {
    Expr condition;
    std::string message;
  };

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Size> sizes;
  std::vector<Requirement> requirements;
  ValueMap<Array> constants;
  /// The values that some formula reads at an index which may be out of range. Inlining one would
  /// lose that check.
  ValueSet gathered;
  std::vector<Node> nodes;  ///< Each after those that it reads.
};

/// The expressions of a formula, its guests and its fringes.
void for_each_expr(const Node& node, const std::function<void(const Expr&)>& visitor);
void update_exprs(Node& node, const std::function<Expr(const Expr&)>& update);
/// Replaces each read by `replacement` of it.
void replace_reads(Node& node, const std::function<Expr(const Expr& read)>& replacement);

/// The distinct read nodes, in order.
std::vector<Expr> reads_of(const Node& node);
/// The distinct values that it needs from other nodes: its operands, and then those that it reads.
std::vector<Tensor> inputs_of(const Node& node);
/// The number of operations in its expressions.
std::size_t weight_of(const Node& node);

/// How many nodes read each value, with one more for each output that it is.
ValueMap<int> count_uses(const Graph& graph);
/// The position of the node that gives each value.
ValueMap<std::size_t> find_producers(const Graph& graph);

/// A new value that is like `value`.
Tensor twin_of(const Tensor& value);
/// The formula that gives `result` element by element.
Node map_node(const std::string& name, const Tensor& result,
              const std::function<Expr(const std::vector<Expr>&)>& element, bool constant);
Node copy_node(const Tensor& from, const Tensor& to, bool constant);

}  // namespace warpfold::graph
