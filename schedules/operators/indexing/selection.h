// Stages that find the k best elements of each row, in order, with no branch on the data.
//
// A short list is ranked by comparing every pair. A longer one is dealt into groups: its k best lie
// in the k groups with the best leaders, so it takes two shorter selections. Where k itself is
// large, short runs are ranked and then merged. A sort is the same, with every entry kept.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "warpfold/tensor.h"

namespace warpfold::ops {

struct SelectionStage {
  enum class Kind : std::uint8_t {
    stream,  ///< Copies consecutive entries.
    fetch,   ///< Copies entries from scattered places.
    deal,    ///< The same, from each of k places in turn.
    lead,    ///< Reduces a long list along strides.
    count,   ///< Reduces a short list, which each of its elements reads whole.
    merge,   ///< A binary search for each element.
  };

  std::vector<Tensor> values;  ///< Their axes are the rows' and then one more.
  Kind kind;
};

struct SelectionPlan {
  Shape rows;
  Expr length;
  std::optional<std::int64_t> longest;  ///< A bound on the length.
  std::int64_t k = 1;
  bool sorts = false;  ///< Whether the whole row is wanted, in place of its k best.
  /// Whether a sort merges by many comparisons of consecutive entries, which suit a CPU's vectors,
  /// in place of a few at scattered places.
  bool merges_in_vectors = false;
  /// If not 0, the row is dealt into about this many groups, of which k are read a second time,
  /// and the stages keep as little as they can.
  std::int64_t groups = 0;
  /// An i32 or an i64 for the element at a position of a row. The greatest is the best, and of
  /// equal ones the first.
  std::function<Expr(const std::vector<Expr>& row, const Expr& position)> key;
  /// Whether no key is the lowest of its type, which makes comparing them cheaper.
  bool spares_lowest_keys = false;
};

struct Selection {
  explicit Selection(const SelectionPlan& plan);

  Tensor positions;  ///< Of each row's k best. One is past the row's end if that has fewer.
  std::vector<SelectionStage> stages;
};

}  // namespace warpfold::ops
