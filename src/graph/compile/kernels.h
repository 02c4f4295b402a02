// Builds a model's kernels, on all cores.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "warpfold/compile.h"

namespace warpfold::graph {

struct KernelSource {
  std::string name;  ///< Of the first layer that calls it.
  std::string key;   ///< With the target and this library's build, it determines the code.
  Operator op;
};

/// Whether every variant's schedule can be lowered. The cache keeps the answer.
bool is_legal(const KernelSource& source, const Target& target);

/// Compiled, but not yet on any GPU. One that the cache holds is not even lowered.
std::vector<Kernel> build_kernels(const std::vector<KernelSource>& sources, const Target& target,
                                  const CompileOptions& options);

/// Copies any view of this type and rank into a row-major array.
Operator input_packer(DType type, std::size_t rank, const Target& target);

/// Runs `task(0)` to `task(count - 1)` on all cores, and throws the first one's error, if any.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& task);

/// Adds the layer's name to an InputError.
void in_layer(const std::string& name, const std::function<void()>& work);

}  // namespace warpfold::graph
