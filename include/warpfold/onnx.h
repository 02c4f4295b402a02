#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "warpfold/model.h"

namespace warpfold {

namespace graph::onnx {
struct File;
class Plans;
}  // namespace graph::onnx

/// What is known about some of a file's inputs, by name, before it is compiled.
struct OnnxBindings {
  /// Fixes symbolic sizes. -1 leaves a size to run time.
  std::map<std::string, std::vector<std::int64_t>> shapes;
  /// Makes an input a constant. The model still takes an argument in its place, and ignores it.
  std::map<std::string, Array> values;
};

/// Which of a file's inputs and outputs stay in a State between runs.
struct OnnxState {
  /// For each such input, the output that is its next value. With none, the pasts and presents of
  /// attention are found.
  std::map<std::string, std::string> pairs;
  /// The most rows that a cache may hold: its one symbolic size that no other input has.
  std::int64_t capacity = 0;
  /// By name, any other symbolic sizes of theirs that the other inputs do not settle.
  std::map<std::string, std::int64_t> sizes;
};

using OnnxAttribute = std::variant<std::int64_t, double, std::string, std::vector<std::int64_t>,
                                   std::vector<double>, std::vector<std::string>, Array>;

/// A node, as a registered converter sees it.
struct OnnxNode {
  std::string name;
  std::int64_t opset = 0;                     ///< The version of the node's domain.
  std::vector<std::optional<Tensor>> inputs;  ///< Their sizes may be symbolic.
  std::size_t outputs = 0;                    ///< How many the node lists.
  std::map<std::string, OnnxAttribute> attributes;
};

/// Defines a node's outputs, with `compute` and the builder's members. It is called at least once
/// for each plan, perhaps from another thread. An InputError that it throws gains the node's name.
using OnnxConverter = std::function<std::vector<Tensor>(ModelBuilder&, const OnnxNode&)>;

/// Files that are opened from now on use `converter` for this operator, in place of any that is
/// built in or that the file defines. The standard domain is "". An empty `converter` undoes it.
void register_onnx_converter(const std::string& domain, const std::string& op,
                             OnnxConverter converter);

/// An ONNX file with its weights, read and checked. Copies share them.
class OnnxFile {
 public:
  /// Throws InputError if the file is damaged. One error lists every operator, version and
  /// attribute that is not supported.
  explicit OnnxFile(const std::string& path);

  /// The same file, without those inputs and outputs. Its models are run with a State.
  OnnxFile with_state(const OnnxState& state) const;
  /// The same file with these outputs, which may be any values that its main graph names. What they
  /// do not need is not computed.
  OnnxFile with_outputs(const std::vector<std::string>& names) const;

  /// As the file declares them, less those that have an initializer.
  const std::vector<Port>& inputs() const;
  const std::vector<std::string>& output_names() const;

  /// Symbolic sizes become run-time sizes. Throws InputError, naming the input, if a shape or an
  /// axis depends on something that `bindings` leaves open.
  ModelBuilder import(const OnnxBindings& bindings = {}) const;

  const graph::onnx::File& file() const { return *file_; }

 private:
  std::shared_ptr<const graph::onnx::File> file_;
};

/// Runs a file on any inputs that it allows. One plan serves all symbolic sizes; inputs that set
/// shapes or axes get a plan for each value. It may be run from many threads at once.
class OnnxModel {
 public:
  OnnxModel(const OnnxFile& file, const Target& target, const CompileOptions& options = {});

  /// The plan for inputs like these, compiled the first time that it is needed.
  Model plan_for(std::span<const Array> inputs) const;
  Model plan_for(const State& state, std::span<const Array> inputs) const;

  /// As for a Model.
  void run(std::span<const Array> inputs, std::vector<Array>& outputs,
           const RunOptions& options = {}) const;
  std::vector<Array> operator()(const std::vector<Array>& inputs,
                                const RunOptions& options = {}) const;
  void run(State& state, std::span<const Array> inputs, std::vector<Array>& outputs,
           const RunOptions& options = {}) const;
  std::vector<Array> operator()(State& state, const std::vector<Array>& inputs,
                                const RunOptions& options = {}) const;

 private:
  std::shared_ptr<graph::onnx::Plans> plans_;
};

}  // namespace warpfold
