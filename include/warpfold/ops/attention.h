#pragma once

#include <optional>

#include "warpfold/compile.h"

namespace warpfold::ops {

struct AttentionOptions {
  /// Query i sees only the keys up to i.
  bool causal = false;
  /// The shape of a fourth input, of bools, which says what each query sees. It is that of the last
  /// axes of [batch, heads, queries, keys], with 1 for any axis that it is the same along.
  std::optional<Shape> mask;
  /// By default, one over the root of the keys' width.
  std::optional<double> scale;
};

/// softmax(q kᵀ · scale) v, in one kernel that never stores the scores. Takes q, k and v as
/// [batch, heads, length, width], in f16, bf16, f32 or f64. The widths are constants. k and v may
/// have fewer heads than q, each of which then serves a run of q's. A query that sees no key gives
/// zeros.
Operator attention(const Shape& q, const Shape& k, const Shape& v, DType type,
                   const AttentionOptions& options, const Target& target);

}  // namespace warpfold::ops
