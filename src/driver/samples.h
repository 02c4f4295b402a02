// Arguments for a check, and the judging of its outputs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/program.h"
#include "warpfold/check.h"

namespace warpfold::driver {

struct Samples {
  std::vector<Array> arrays;
  std::vector<Argument> arguments;  ///< One for each parameter. They borrow `arrays`.
};

/// Throws InputError if `options.sizes` lacks a name.
Samples generate_samples(const Operator& op, const ir::Program& program,
                         const CheckOptions& options);

/// Fills a CPU view with a huge value, whose sign is the lowest bit of `seed`.
void spoil(const Array& view, std::uint64_t seed);
/// Fills a CPU view from a row-major array of its shape and type.
void fill(const Array& view, const Array& values);

// These two take row-major CPU arrays, and name the first element at fault.

std::optional<Fault> compare_seeds(const std::string& name, const Array& first,
                                   const Array& second);
/// Raises `error` to this output's.
std::optional<Fault> compare_with_reference(const Tensor& output, const Array& actual,
                                            const Array& reference, const CheckOptions& options,
                                            double& error);

}  // namespace warpfold::driver
