#pragma once

#include <cstdint>

#include "warpfold/compile.h"

namespace warpfold::ops {

// Indices, ids and offsets are i64. One that is out of range touches no memory, and the call or the
// next synchronisation throws.
//
// Indices of rank 1 pick whole slices along the axis. Otherwise they have the data's rank and its
// sizes off the axis, and each picks one element.
//
// A reducer's first operand is the data, cast to its type: `Reducer::sum(f32)` suits f16 too. A
// second operand is a bool that says the value is present, as for `Reducer::last`, or an i64
// position along the axis, as for `Reducer::argmax`, which is then a second output.

/// Takes x and the indices.
Operator gather(const Shape& shape, const Shape& indices, DType type, int axis,
                const Target& target);

/// Takes x, the indices and the updates. Each element of x, at position -1, is combined with the
/// updates that are sent to it, in their order. A call may pass x as the output too, and then
/// touches only the elements that are updated, unless the reducer has a second output.
Operator scatter(const Shape& shape, const Shape& indices, DType type, int axis,
                 const Reducer& reducer, const Target& target);

/// Takes x and that many offsets, which is one more than the segments. Segment i runs from offset i
/// up to offset i + 1, and gives the identity if it is empty.
Operator segment_reduce(const Shape& shape, const Expr& offsets, DType type, int axis,
                        const Reducer& reducer, const Target& target);
/// Takes x and, for each position along the axis, the number of its segment, in any order.
Operator segment_reduce_by_ids(const Shape& shape, const Expr& segments, DType type, int axis,
                               const Reducer& reducer, const Target& target);

struct TopKOptions {
  std::int64_t k = 1;
  int axis = -1;
  bool largest = true;
};

struct TopK {
  Tensor values;
  Tensor indices;
};

/// The k largest or smallest elements along an axis, best first, and their i64 positions. NaN is
/// the largest, and ties go to the lowest position. An axis shorter than k is an error.
Operator topk(const Shape& shape, DType type, const TopKOptions& options, const Target& target);
/// The same as stages of a larger graph.
TopK topk(const Tensor& x, const TopKOptions& options);

struct SortOptions {
  int axis = -1;
  bool descending = false;
};

/// The elements in order along an axis, and the i64 positions that they came from. Equal ones keep
/// their order. NaN is the largest, so it comes last unless the order is descending.
Operator sort(const Shape& shape, DType type, const SortOptions& options, const Target& target);
/// Those positions alone.
Operator argsort(const Shape& shape, DType type, const SortOptions& options, const Target& target);

/// Mixture-of-experts gating along the last axis, in one kernel: a softmax of the logits, its top k
/// and their division by their sum. Gives those weights and the experts' i64 numbers.
Operator gate_experts(const Shape& logits, DType type, std::int64_t k, const Target& target);

}  // namespace warpfold::ops
