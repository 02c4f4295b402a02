// What the attention operators of all domains share. Heads are [batch, heads, length, width].
#pragma once

#include <functional>
#include <optional>

#include "onnx/call.h"

namespace warpfold::graph::onnx {

/// From [batch, length, heads * width].
Tensor split_heads(const Call& c, const Tensor& x, std::int64_t heads);
/// The past followed by the new rows, or those alone if the node lacks that input.
Tensor after_past(const Call& c, std::size_t input, const Tensor& x);

/// Turns the first `2 * half` elements of each head in pairs. `table` reads one of the cosines or
/// the sines for a batch, a place along the length and a pair.
Tensor rotate(const Call& c, const Tensor& x, const Expr& half, bool interleaved,
              const std::function<Expr(bool sines, const Index& at)>& table);
/// The same with tables of [positions, half], at the `position` for a batch and a place.
Tensor rotate(const Call& c, const Tensor& x, const Tensor& cosines, const Tensor& sines,
              bool interleaved, const Body& position);

/// Runs of the queries' heads share one head of the keys and the values.
struct AttentionInputs {
  Tensor q, k, v;
  std::optional<double> scale;
  double soft_cap = 0;
  bool in_f64 = false;
  /// For a batch: the position of its first query, and how many of the keys it has. Either may be
  /// unset, for 0 and for all.
  Body start;
  Body length;
  /// How far before and after its own position a query sees.
  std::optional<std::int64_t> before;
  std::optional<std::int64_t> after;
  Body bias;  ///< Is added to a score. Minus infinity hides the key.
  Body sink;  ///< For a head: one more score for each query, which has no value.
  /// Whether the values that no query sees are known to be harmless.
  bool is_clean = false;
};

class Attention {
 public:
  Attention(const Call& c, AttentionInputs inputs);

  /// As heads, or as [batch, length, heads * width]. A query that sees no key gives zeros.
  Tensor result(bool joins_heads) const;

  /// The steps to it, as [batch, heads, queries, keys] in the queries' type.
  enum class Step : std::uint8_t { scaled, capped, masked, weights };
  Tensor step(Step which) const;

 private:
  Expr is_within_bounds(const Index& i) const;
  Expr share_of(const Expr& sum, const Index& row) const;
  Body shown_values() const;
  Tensor unstacked(const Tensor& x) const;

  const Call& c_;
  AttentionInputs in_;
  DType real_;
  Expr queries_;
  Expr group_;                ///< The heads of `in_.q` for each head of the keys.
  std::int64_t stacked_ = 1;  ///< The rows of `in_.q` for each query.
  Tensor scaled_, capped_, masked_, peak_, powers_, total_;
};

}  // namespace warpfold::graph::onnx
