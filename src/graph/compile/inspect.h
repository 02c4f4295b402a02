// Looking inside a model, for the command line.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "graph/compile/kernels.h"
#include "warpfold/model.h"

namespace warpfold::graph {

/// The different kernels of a run. It needs no device.
std::vector<KernelSource> operators(const ModelBuilder& builder, const Target& target);

/// Is given a layer's name, its operator and all its arguments, on the CPU, before it runs.
using Tracer =
    std::function<void(const std::string& name, const Operator&, std::span<const Argument>)>;

/// Runs the model once, in the emulator if the target is a GPU, and returns its outputs.
std::vector<Array> trace(const ModelBuilder& builder, const Target& target,
                         std::span<const Array> inputs, const Tracer& tracer);

}  // namespace warpfold::graph
