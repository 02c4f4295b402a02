// One kernel for an operator that passes over each row a few times.
#pragma once

#include <vector>

#include "schedules/operators/rows/row_space.h"

namespace warpfold::ops {

struct RowKernel {
  std::vector<Parameter> parameters;
  /// Inputs with an element for each of the space's, and the stages that read them by rows. By
  /// default those are all their readers.
  std::vector<Tensor> streams;
  std::vector<Tensor> stream_readers;
  /// Inputs that rows have in common.
  std::vector<Tensor> factors;
  /// Reductions and maps along the row, in order. The stage after a map is its sum.
  std::vector<Tensor> passes;
  /// Arithmetic on the reductions' results.
  std::vector<Tensor> per_row;
  /// The last stage, with an element for each of the space's, or for each row.
  Tensor result;
  /// Optional: sums over all the rows of some of `result`'s values.
  Tensor column_sums;
  /// How many rows' worth of values are needed at once.
  int arrays = 1;
};

/// Where rows are contiguous and a block or a cache holds one, each is read from memory once.
/// Otherwise the automatic schedule computes `fallback`, by default the kernel's own parameters.
Operator schedule_rows(const RowSpace& space, const RowKernel& kernel, const Target& target,
                       const std::vector<Parameter>& fallback = {});

}  // namespace warpfold::ops
