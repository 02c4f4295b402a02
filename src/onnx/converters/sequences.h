// Sequences, for the converters of loops and branches.
#pragma once

#include "onnx/call.h"

namespace warpfold::graph::onnx {

bool is_sequence(const Value& value);
/// Throws InputError unless it is a sequence.
LongSequence as_long(const Value& value);

/// The items that it holds, along a new first axis. Undefined if it is known to hold none.
Tensor stack(const Call& c, const LongSequence& sequence);
/// The same, but with any that a loop has left out. Throws InputError if there is none.
Tensor all_items(const Call& c, const LongSequence& sequence);

/// `x` with one of its axes moved to another position.
Tensor move_axis(const Call& c, const Tensor& x, int from, int to);

}  // namespace warpfold::graph::onnx
