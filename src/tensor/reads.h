// Finding and replacing the tensor reads in definitions.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "tensor/definition.h"

namespace warpfold::tensor {

/// Like ir::rewrite, but `rule` is also told the condition under which the node is evaluated:
/// `guard`, and the tests of the selects round it, already rewritten.
Expr rewrite_guarded(const Expr& e, const Expr& guard,
                     const std::function<Expr(const Expr& node, const Expr& guard)>& rule);

/// Whether an index of the read itself reads a tensor.
bool is_gather(const Expr& read);
/// Whether the range of a reduction differs from one element of its stage to another, or depends on
/// data.
bool is_ragged(const Definition& stage);
/// Whether one of its own axes, or of its reduction's, is known to have no points.
bool is_empty(const Definition& stage);
/// Whether it is a plain reduction, over a box of points that is the same for every element.
bool reduces_a_box(const Definition& stage);

// In these three, a null `tensor` stands for every tensor.

bool is_read_of(const Expr& e, const std::shared_ptr<const Definition>& tensor);
/// The distinct read nodes, in order.
std::vector<Expr> reads_of(const Definition& definition,
                           const std::shared_ptr<const Definition>& tensor = nullptr);
/// Replaces each read by `replacement` of it.
void replace_reads(Definition& definition, const std::shared_ptr<const Definition>& tensor,
                   const std::function<Expr(const Expr& read)>& replacement);

}  // namespace warpfold::tensor
