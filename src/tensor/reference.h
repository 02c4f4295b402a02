// A slow evaluator of definitions. It shares no code with lowering or the simplifier, so that it
// can judge them.
#pragma once

#include <span>
#include <vector>

#include "warpfold/runtime.h"
#include "warpfold/tensor.h"

namespace warpfold::tensor {

struct ReferenceOptions {
  /// Do all float arithmetic in f64, and return every float output as f64. Casts from an integer
  /// or to a narrower float still round.
  bool in_f64 = false;
};

/// Returns the outputs among `parameters`, in order, as new row-major CPU arrays.
///
/// `arguments` are on the CPU: one for each parameter, or for each but the outputs. An output's
/// argument gives its sizes and is never touched. Throws InputError if they do not fit, or if any
/// element of any stage reads out of range.
std::vector<Array> evaluate(const std::vector<Parameter>& parameters,
                            std::span<const Argument> arguments, ReferenceOptions options = {});

}  // namespace warpfold::tensor
