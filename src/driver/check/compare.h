// The judging of a check's outputs. Every array here is row-major and on the CPU, and a fault names
// the first element that differs.
#pragma once

#include <optional>
#include <string>

#include "warpfold/check.h"

namespace warpfold::driver {

std::optional<Fault> compare_seeds(const std::string& name, const Array& first,
                                   const Array& second);

struct Reference {
  Array values;
  /// As f64, how far rounding may move each element. Without them every element is allowed a share
  /// of the largest one.
  std::optional<Array> bounds;
  double least_tolerance = 0;  ///< For rounding that the definition's types do not show.
};

/// Raises `error` to this output's.
std::optional<Fault> compare_with_reference(const Tensor& output, const Array& actual,
                                            const Reference& reference, const CheckOptions& options,
                                            double& error);

/// A note if an output has no element that a comparison could find wrong by a little.
std::optional<std::string> note_if_vacuous(const std::string& name, const Array& output);

/// A complex array as a real one, with a last axis for its two parts.
Array parts_of(const Array& array);

}  // namespace warpfold::driver
