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
  /// If set, it gets an f64 array for each output: how far from each element the rounding of its
  /// own terms, in their own types, can take a correct kernel. See rounding_error.cpp.
  std::vector<Array>* error_bounds = nullptr;
};

/// Returns the outputs among `parameters`, in order, as new row-major CPU arrays.
///
/// `arguments` are on the CPU: one for each parameter, or for each but the outputs. An output's
/// argument gives its sizes and is never touched. Throws InputError if they do not fit, and
/// runtime::IndexError if any element of any stage reads out of range.
std::vector<Array> evaluate(const std::vector<Parameter>& parameters,
                            std::span<const Argument> arguments, ReferenceOptions options = {});

}  // namespace warpfold::tensor
