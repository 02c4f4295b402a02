#pragma once

#include "onnx/call.h"

namespace warpfold::graph::onnx {

/// As Cast does it, with the call's `saturate` and `round_mode`.
Expr converted(const Call& c, const ElementType& to, const Expr& x);

}  // namespace warpfold::graph::onnx
