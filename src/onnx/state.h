// Inputs and outputs of a file that stay in the model between runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "onnx/call.h"
#include "warpfold/onnx.h"

namespace warpfold::graph::onnx {

/// The file with its pairs moved from among its inputs and outputs to its state.
File with_state(File file, const OnnxState& state);

/// One pair during an import.
struct Cache {
  const KeptPair& pair;
  Tensor whole;  ///< The builder's state.
  Tensor past;   ///< What the file's nodes see: if it grows, the rows that are filled.
  std::optional<Var> length;
  Tensor appended;  ///< The present, if that was made in place.
};

/// `cache` with `rows` written along `axis`. Each goes to the `position` for its own index.
Body with_rows(const Body& cache, const Tensor& rows, int axis, const Body& position);

/// Adds a pair to the builder. `inputs` are the shapes of the file's other inputs.
Cache add_cache(Context& context, const KeptPair& pair, const std::vector<Shape>& inputs,
                const std::vector<Var>& lengths);
/// Leaves `present` for the next run.
void keep_present(Context& context, const Cache& cache, const Tensor& present);

/// The cache of which `x` is the past, if the node gives its present. Otherwise null.
Cache* cache_of(const Call& c, const Tensor& x);
/// A concatenation that only adds rows to such a cache. Undefined for any other.
Tensor append_to_cache(const Call& c, const Tensors& parts, int axis);

}  // namespace warpfold::graph::onnx
