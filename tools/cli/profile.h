// A model's time and memory, layer by layer.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/json.h"
#include "warpfold/model.h"

namespace warpfold::cli {

/// Names come from files, and must not break a table.
std::string printable(std::string text);

/// An object with `weight_bytes` and `arena_bytes`.
Json memory_of(const Model& model, const std::vector<Array>& inputs);
/// The same with `kernels` and `layers`, each of which has its least time of a few runs.
Json profile_of(const Model& model, const std::vector<Array>& inputs, int runs, int threads);
void print_profile(const Json& result);

}  // namespace warpfold::cli
