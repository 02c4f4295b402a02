// From a file to a ModelBuilder, and the conditions under which that is right.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "onnx/file.h"
#include "warpfold/onnx.h"

namespace warpfold::graph::onnx {

/// The inputs that an import is right for.
struct Scope {
  std::vector<Shape> shapes;            ///< Of constants and Vars, each Var in one place.
  std::vector<Expr> guards;             ///< Over those Vars.
  std::map<std::size_t, Array> values;  ///< By input. Row-major, on the CPU.

  bool admits_shapes(std::span<const Array> inputs) const;
  /// The inputs have passed admits_shapes.
  bool admits_values(std::span<const Array> inputs) const;
};

struct Imported {
  ModelBuilder builder;
  Scope scope;
};

/// `examples` are none, or one for each input and then, for each of the file's lengths, an empty
/// array with that many rows. Wherever the graph depends on more than symbolic
/// sizes can tell, the import follows them and narrows its scope.
Imported import_file(const File& file, const OnnxBindings& bindings,
                     std::span<const Array> examples);

}  // namespace warpfold::graph::onnx
