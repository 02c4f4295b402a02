// The proof that an output may overwrite an input.
#pragma once

#include <vector>

#include "scheduling/lower/nest.h"

namespace warpfold::scheduling {

/// Throws unless the two tensors are alike, and no kernel after the output's reads the input.
void check_overwrite(const Graph& graph, const Tensor& output, const Tensor& input);

/// For a read of that input at `indices`, under `guard`. If this kernel writes the output, throws
/// unless the thread that reads the element is the one that overwrites it, and has yet to.
void check_read_before_overwrite(const KernelNests& kernel, const Nest& reader,
                                 const std::vector<Expr>& indices, const Expr& guard,
                                 const Tensor& output, const Tensor& input);

}  // namespace warpfold::scheduling
