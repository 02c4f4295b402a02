// What the converters of loops, branches and sequences share.
#pragma once

#include <functional>

#include "onnx/call.h"

namespace warpfold::graph::onnx {

/// A body throws this once it has found that its values must be carried in another form.
struct Again : std::exception {};

/// Calls `attempt` until it no longer throws Again.
Values until_settled(const Call& c, const std::function<Values()>& attempt);
/// The result of `at_run_time`. If that cannot be imported, the result of `for_the_examples`, which
/// specialises the plan to them. If neither can, it throws the first error.
Values with_fallback(const Call& c, const std::function<Values()>& at_run_time,
                     const std::function<Values()>& for_the_examples);

/// Calls `describe` inside a body that the builder is recording. What it learns of sizes holds only
/// there.
void in_body(const Call& c, const std::function<void()>& describe);
/// The outputs of the node's graph of this name.
Values convert_graph(const Call& c, std::string_view attribute, const Values& inputs = {});

/// Whether a size was already there when `mark` was made.
bool is_older(const Expr& size, const Var& mark);

bool is_sequence(const Value& value);
/// Throws InputError unless it is a sequence.
LongSequence as_long(const Value& value);
/// The items that it holds, along a new first axis. Undefined if it is known to hold none.
Tensor stack(const Call& c, const LongSequence& sequence);
/// The same, but with any that a loop has left out. Throws InputError if there is none.
Tensor all_items(const Call& c, const LongSequence& sequence);

}  // namespace warpfold::graph::onnx
