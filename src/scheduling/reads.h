// Guarding the tensor reads in definitions.
#pragma once

#include "scheduling/graph.h"
#include "tensor/reads.h"

namespace warpfold::scheduling {

using tensor::is_gather;
using tensor::is_read_of;
using tensor::reads_of;
using tensor::replace_reads;
using tensor::rewrite_guarded;

/// Makes each read that is not provably in range `select(in range, read, out_of_range())`.
void check_reads(tensor::Definition& definition);
bool is_out_of_range(const Expr& e);

}  // namespace warpfold::scheduling
