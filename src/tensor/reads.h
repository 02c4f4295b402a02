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

// In these three, a null `tensor` stands for every tensor.

bool is_read_of(const Expr& e, const std::shared_ptr<const Definition>& tensor);
/// The distinct read nodes, in order.
std::vector<Expr> reads_of(const Definition& definition,
                           const std::shared_ptr<const Definition>& tensor = nullptr);
/// Replaces each read by `replacement` of it.
void replace_reads(Definition& definition, const std::shared_ptr<const Definition>& tensor,
                   const std::function<Expr(const Expr& read)>& replacement);

}  // namespace warpfold::tensor
