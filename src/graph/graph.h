// A model as a list of nodes. Every value between nodes is a placeholder, so a node can be changed
// without touching those that read it, and nothing here recurses through the model's depth.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "tensor/reads.h"
#include "warpfold/compile.h"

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

enum class Kind : std::uint8_t {
  formula,     ///< A definition, for the automatic schedule.
  call,        ///< An operator that the user scheduled.
  size,        ///< Reads a run-time size from its operand. It has no result.
  recurrence,  ///< For the automatic schedule too. Its stages are its group, which no pass changes.
  control,     ///< A loop or a branch.
};

struct Control;

struct Node {
  Kind kind = Kind::formula;
  std::string name;
  std::string category;          ///< For LayerProfile::kind. Empty for "fused".
  std::vector<Tensor> operands;  ///< A formula has none but what it reads.
  std::vector<Tensor> results;
  bool constant = false;  ///< Whether it depends on constants alone, and so runs once.

  // Of a formula.
  Definition definition;
  std::vector<Node> group;  ///< Earlier formulas that run in the same call, in order.
  /// Whether it is a product or a window. Those read each operand many times, a tile at a time.
  bool is_tiled = false;
  bool gathers = false;  ///< Whether it reads at an index that depends on data, and so may fail.
  Tensor overwritten;    ///< The input, if any, whose memory its result takes.

  // Of a call.
  std::function<Operator(const Target&)> make;

  // Of a size.
  std::size_t size = 0;  ///< Its position among the graph's.
  Expr most;

  std::shared_ptr<const Control> control;

  /// Whether it gives run-time sizes, and so runs even if nothing reads its results.
  bool sets_sizes() const { return kind == Kind::size || kind == Kind::control; }
  /// Whether it is a formula with no reduction, scan or scatter.
  bool is_map() const { return kind == Kind::formula && !definition.reduction; }
};

struct Graph {
  struct Port {
    std::string name;
    Tensor value;
    std::string shape_text;
    /// A tensor of the state is an input, and its next value an output of the same name.
    bool is_state = false;
  };
  /// The graph names each run-time size by its position, so that equal layers print alike.
  struct Size {
    Var own;
    Var callers;
    Expr next;  ///< Defined if the size stays in the state.
    bool counts_runs = false;
  };
  struct Requirement {
    Expr condition;
    std::string message;
    bool bounds_reads = false;  ///< Whether kernels need it to prove their indices in range.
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

/// A loop or a branch. Each body is a graph of its own, whose inputs are among the node's operands
/// and results. A loop's first operands are copied to its first results, which are its state.
struct Control {
  struct Assignment {
    std::size_t size = 0;  ///< Its position among the graph's.
    Expr value;
  };
  struct Destination {
    Tensor result;
    Expr offset = 0;  ///< In elements. Those before it are kept.
  };
  struct Body {
    Graph graph;
    std::vector<Destination> destinations;  ///< For each of its outputs.
    std::vector<Assignment> sizes;          ///< Made together, at its end.
  };

  Expr condition;  ///< Of sizes. A loop runs while it holds, and a branch's first body if it does.
  std::vector<Body> bodies;  ///< A loop has one, and a branch two.
  std::size_t carried = 0;   ///< The tensors of a loop's state.
  std::vector<Assignment> first_sizes;
};

/// The expressions of a formula and its group.
void for_each_expr(const Node& node, const std::function<void(const Expr&)>& visitor);

/// The distinct read nodes, in order.
std::vector<Expr> reads_of(const Node& node);
/// The distinct values that it needs from other nodes: its operands, and then those that it reads.
std::vector<Tensor> inputs_of(const Node& node);
/// The values that it wants laid out as it says: a call's, or those that a tiled formula reduces.
std::vector<Tensor> operands_of(const Node& node);

/// A formula's inputs and then its results, as tensors for a schedule. Their names are not the
/// model's, so that equal layers are equal. `change` is applied to each size and each expression.
std::vector<Parameter> parameters_of(
    const Node& node, const std::function<Expr(const Expr&)>& change = std::identity());
/// Has a formula read these values in place of the others.
void replace_values(Definition& formula, const ValueMap<Tensor>& replacements);

/// Whether two formulas are small enough to share a call. Small calls compile quickly, and a
/// network repeats them.
bool fit_together(const Node& a, const Node& b);
/// For `node`, which takes over the work of `merged`: keeps the names of those that a profile or an
/// error should mention.
void merge_names(Node& node, const Node& merged);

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
