// Recognises reshapes, transposes, slices and concatenations from the indices that formulas read
// at.
#pragma once

#include <optional>
#include <vector>

#include "arith/facts.h"
#include "graph/graph.h"
#include "tensor/reads.h"
#include "tensor/shapes.h"

namespace warpfold::graph {

using tensor::element_count;
using tensor::is_gather;
using tensor::same_size;
using tensor::simplified;

/// What holds wherever an element of this shape is computed.
arith::Facts facts_of(const Shape& shape, const std::vector<Var>& axes);
arith::Facts facts_of(const Definition& definition);

Shape row_major(const Shape& shape);

/// Where a tensor's elements lie, counted in elements.
struct Strided {
  Expr offset = 0;
  Shape strides;
};

/// Whether these strides are the same wherever an axis is longer than 1.
bool same_strides(const Shape& shape, const Shape& a, const Shape& b);
bool is_dense(const Shape& shape, const Shape& strides);

/// The read, if a formula is a view: nothing but one read that is no gather.
Expr lone_read(const Node& node);

/// Where `read` finds each element of a formula in a tensor that lies at `source`, if the address
/// is linear in the formula's axes. An axis of length 1 gets the stride that a dense one would
/// have.
std::optional<Strided> trace_read(const Definition& formula, const Expr& read,
                                  const Strided& source);
std::optional<Strided> trace_read(const Definition& formula, const Expr& read);

/// If `read` meets every element of its tensor once: the formula's axes in terms of the tensor's.
std::optional<ir::ExprMap<Expr>> invert_read(const Definition& formula, const Expr& read,
                                             const std::vector<Var>& axes);
/// Whether the read is of a tensor of the formula's shape, at the formula's own index.
bool reads_in_place(const Definition& formula, const Expr& read);

struct Concat {
  struct Part {
    Tensor value;
    std::int64_t begin = 0;
  };
  std::size_t axis = 0;
  std::vector<Part> parts;
};

/// An element of the tensor that has `parts` side by side along `axis`.
Expr concat_element(const std::vector<Tensor>& parts, std::size_t axis, std::vector<Expr> index);
/// If a formula lays whole tensors side by side, at constant positions along one axis.
std::optional<Concat> as_concat(const Node& node);

}  // namespace warpfold::graph
