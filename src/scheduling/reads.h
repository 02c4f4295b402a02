// Finding and guarding the tensor reads in definitions.
#pragma once

#include <functional>
#include <vector>

#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// Like ir::rewrite, but `rule` is also told the condition under which the node is evaluated:
/// `guard`, and the tests of the selects round it, already rewritten.
Expr rewrite_guarded(const Expr& e, const Expr& guard,
                     const std::function<Expr(const Expr& node, const Expr& guard)>& rule);

/// Makes each read that is not provably in range `select(in range, read, out_of_range())`.
void check_reads(tensor::Definition& definition);
bool is_out_of_range(const Expr& e);

/// The read nodes of a definition; those of one tensor, if it is given.
std::vector<Expr> reads_of(const tensor::Definition& definition, const Key& tensor = nullptr);
bool is_read_of(const Expr& e, const Key& tensor);
/// Whether an index of the read itself reads a tensor, as in a gather.
bool is_indirect(const Expr& read);

/// Replaces each read of `tensor` by `replacement` of it.
void replace_reads(tensor::Definition& definition, const Key& tensor,
                   const std::function<Expr(const Expr& read)>& replacement);

}  // namespace warpfold::scheduling
