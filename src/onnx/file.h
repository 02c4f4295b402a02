// An ONNX file as plain data. Only its reader sees protobuf.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "warpfold/model.h"

namespace warpfold::graph::onnx {

struct Converter;
class FileCopy;
struct Graph;

using Integers = std::vector<std::int64_t>;
using Reals = std::vector<double>;

inline constexpr std::size_t max_rank = 32;

/// A monostate stands for a kind of attribute that no converter takes.
using Attribute = std::variant<std::monostate, std::int64_t, double, std::string, Integers, Reals,
                               Array, std::shared_ptr<Graph>>;

struct Node {
  std::string op;  ///< With its domain in front, unless that is the standard one.
  std::string name;
  int position = 0;                 ///< In the file.
  std::vector<std::string> inputs;  ///< An empty name is an absent input or output.
  std::vector<std::string> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;
  const Converter* converter = nullptr;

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

  Port port() const;
};

struct Graph {
  std::vector<Input> inputs;
  std::map<std::string, Array> initializers;
  std::vector<Node> nodes;
  std::vector<std::string> outputs;
};

using DataFiles = std::map<std::string, std::shared_ptr<const FileCopy>>;

struct File {
  std::string path;
  std::int64_t opset = 0;
  Graph graph;
  std::vector<Port> ports;
  /// The model and its external data as they were read, from which it can be opened again.
  std::function<std::string()> serialize;
  DataFiles data_files;
};

/// Reads the file and its weights. What it holds that we cannot represent is added to
/// `unsupported`; damage throws InputError.
File read_file(const std::string& path, std::vector<std::string>& unsupported);

/// Puts each node after those that it reads. Throws InputError for a cycle, or for a value that is
/// defined twice or never.
void sort_nodes(Graph& graph);

/// The type that a TensorProto.DataType names. Throws InputError if we have none like it.
DType element_type(std::int64_t code);

/// Throws InputError for a size that is negative, or a tensor that is larger than the memory.
std::size_t checked_bytes(const Integers& shape, DType type);

/// A name from a file, in quotes, on one line and of modest length.
std::string quote(std::string_view name);

}  // namespace warpfold::graph::onnx
