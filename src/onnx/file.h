// An ONNX file as plain data. Only its reader sees protobuf.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "onnx/small_types.h"
#include "warpfold/model.h"

namespace warpfold::graph::onnx {

struct Converter;
class FileCopy;
struct Graph;

using Integers = std::vector<std::int64_t>;
using Reals = std::vector<double>;
using Strings = std::vector<std::string>;

inline constexpr std::size_t max_rank = 32;

/// One of ONNX's element types.
struct ElementType {
  DType held_as;
  const SmallType* small = nullptr;  ///< Null if the compiler has the type itself.

  /// From a TensorProto.DataType. Throws InputError if it is not a type of real numbers.
  static ElementType of(std::int64_t code);

  int bits() const { return small != nullptr ? small->bits : held_as.bits; }
  std::string name() const { return small != nullptr ? std::string(small->name) : held_as.name(); }
  friend bool operator==(const ElementType&, const ElementType&) = default;
};

/// A tensor of a small type, as the file has it.
struct Packed {
  const SmallType* type = nullptr;
  Integers shape;
  Array bytes;  ///< With the tensor's axes if each row fills whole bytes, and otherwise with one.
};

/// Inside a function, stands for an attribute of the node that calls it.
struct Reference {
  std::string name;
};

/// A monostate stands for a kind of attribute that no converter takes.
using Attribute = std::variant<std::monostate, std::int64_t, double, std::string, Integers, Reals,
                               Strings, Array, Packed, Reference, std::shared_ptr<Graph>>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

struct Node {
  std::string op;  ///< With its domain in front, unless that is the standard one.
  std::string name;
  int position = 0;                 ///< In the file.
  std::int64_t opset = 0;           ///< The version of its own domain.
  std::vector<std::string> inputs;  ///< An empty name is an absent input or output.
  std::vector<std::string> outputs;
  Attributes attributes;
  std::string overload;  ///< Chooses among functions of one name.
  const Converter* converter = nullptr;
  std::set<std::string> reads;  ///< Its inputs, and the names that its graphs take from outside.

  /// For messages: `node 3 "name" (Op)`.
  std::string describe() const;
};

struct Dimension {
  std::int64_t size = -1;  ///< -1 if it is symbolic.
  std::string name;
};

struct Input {
  std::string name;
  DType type;
  std::optional<std::vector<Dimension>> shape;
  const SmallType* small = nullptr;  ///< If it has one, it comes as u8 with a code in each byte.

  Port port() const;
};

/// What a file says of an output, which may be nothing.
struct Declaration {
  std::string name;
  std::int64_t type = 0;  ///< A TensorProto.DataType.
  std::optional<std::vector<Dimension>> shape;
};

struct Graph {
  std::vector<Input> inputs;
  std::map<std::string, Array> initializers;
  std::vector<Node> nodes;
  std::vector<std::string> outputs;
  std::vector<Declaration> declared_outputs;
};

struct Function {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attributes defaults;
  std::vector<Node> nodes;
};

/// By operator and overload.
using Functions = std::map<std::pair<std::string, std::string>, Function>;

/// The reasons why a file cannot be imported. Each is told once, however often it is met.
class Refusals {
 public:
  void add(const Node& node, const std::string& cause);
  /// For a tensor or an input, which `place` names.
  void add(const std::string& place, const std::string& cause);
  /// Throws InputError, with the causes grouped by operator, if there are any.
  void throw_if_any() const;

 private:
  struct Places {
    std::string first;
    std::size_t count = 0;
  };

  std::map<std::pair<std::string, std::string>, Places> by_operator_and_cause_;
};

using DataFiles = std::map<std::string, std::shared_ptr<const FileCopy>>;

/// An input and an output that stay in the model between runs.
struct KeptPair {
  using Source = std::pair<std::size_t, std::size_t>;  ///< An input, and one of its axes.

  std::string past;
  std::string present;
  DType type;
  std::vector<std::variant<std::int64_t, Source>> shape;
  std::optional<int> axis;  ///< The one that grows, whose size here is the capacity.
  std::size_t length = 0;   ///< Which of the file's says how far it has grown.
};

struct File {
  std::string path;
  Graph graph;
  Functions functions;
  std::vector<Port> ports;
  std::vector<KeptPair> state;  ///< These are not among the graph's inputs and outputs.
  Strings lengths;
  /// The model and its external data as they were read, from which it can be opened again.
  std::function<std::string()> serialize;
  DataFiles data_files;
};

/// Reads the file and its weights. What it holds that we cannot represent is added to
/// `unsupported`; damage throws InputError.
File read_file(const std::string& path, Refusals& unsupported);

/// An operator as a Node names it.
std::string qualified_name(const std::string& domain, const std::string& op);

/// Puts each node after those that it reads. Throws InputError for a cycle, or for a value that is
/// defined twice or never.
void sort_nodes(Graph& graph);

/// The type that a TensorProto.DataType names. Throws InputError if the compiler lacks it.
DType element_type(std::int64_t code);

/// Throws InputError for a size that is negative, or a tensor that is larger than the memory.
std::size_t checked_bytes(const Integers& shape, DType type);

/// A name from a file, in quotes, on one line and of modest length.
std::string quote(std::string_view name);

}  // namespace warpfold::graph::onnx
