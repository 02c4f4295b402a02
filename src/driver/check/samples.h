// Arguments for a check.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ir/program.h"
#include "warpfold/check.h"

namespace warpfold::driver {

struct Samples {
  std::vector<Array> arrays;
  std::vector<Argument> arguments;  ///< One for each parameter. They borrow `arrays`.
};

/// Throws InputError if `options.sizes` lacks a name. If the program tests its indices, integers
/// get the widest range that keeps them valid. The reference evaluator is the judge of that, or for
/// IR text `runs_in_range`.
Samples generate_samples(const Operator& op, const ir::Program& program,
                         const CheckOptions& options,
                         const std::function<bool(const Samples&)>& runs_in_range = {});

/// A note for each name in `options.sizes` that the program does not have.
std::vector<std::string> unknown_sizes(const ir::Program& program, const CheckOptions& options);

/// Fills a CPU view with a huge value, whose sign is the lowest bit of `seed`.
void spoil(const Array& view, std::uint64_t seed);
/// Fills a CPU view from a row-major array of its shape and type.
void fill(const Array& view, const Array& values);

}  // namespace warpfold::driver
