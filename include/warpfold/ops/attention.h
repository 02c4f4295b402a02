#pragma once

#include <cstdint>
#include <optional>

#include "warpfold/compile.h"

namespace warpfold::ops {

/// The inputs that these add follow q, k and v in this order: mask, bias, lengths, page table.
struct AttentionOptions {
  /// A query sees only the keys up to its position, which is i for query i.
  bool causal = false;
  /// The shape of an input of bools, which says what each query sees. It is that of the last axes
  /// of [batch, heads, queries, keys], with 1 for any axis that it is the same along.
  std::optional<Shape> mask;
  /// By default, one over the root of the keys' width.
  std::optional<double> scale;
  /// The shape, like a mask's, of an input of q's type that is added to the scaled scores.
  std::optional<Shape> bias;
  /// If not 0: a query sees only the keys that are fewer than this many places from its position.
  std::int64_t window = 0;
  /// If not 0: a scaled score s becomes `soft_cap * tanh(s / soft_cap)`, ahead of any bias.
  double soft_cap = 0;
  /// The last query's position is that of the last key, as when earlier keys come from a cache.
  bool align_to_last_key = false;
  /// Whether an input of i32, [batch], says how many keys each sequence has.
  bool lengths = false;
  /// The shape, [batch, pages of a sequence], of an input of i32 that lists each sequence's pages.
  /// k and v are then [pages, heads, keys of a page, width].
  std::optional<Shape> page_table;
};

/// softmax(q kᵀ · scale) v, which never stores the scores. Takes q, k and v as
/// [batch, heads, length, width], in f16, bf16, f32 or f64. The widths are constants. k and v may
/// have fewer heads than q, each of which then serves a run of q's. A query that sees no key gives
/// zeros.
Operator attention(const Shape& q, const Shape& k, const Shape& v, DType type,
                   const AttentionOptions& options, const Target& target);

}  // namespace warpfold::ops
