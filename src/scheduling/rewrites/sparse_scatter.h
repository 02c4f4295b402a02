// Scatters whose cost follows their updates, because they overwrite the tensors that they start
// from and leave every other element alone.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "ir/target_info.h"
#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// For each value of a scatter, the input that it overwrites. Empty unless an element with no
/// update keeps that input's value, and the scatter reads those inputs only at its own element.
std::vector<Tensor> kept_inputs(const Node& scatter, const std::vector<Parameter>& parameters);

/// Whether the indices show that no two updates go to one element, as `start + t` does.
bool has_distinct_indices(const Node& scatter);
/// Whether an element's last update alone decides its value.
bool last_update_wins(const Node& scatter);

/// When threads take an update each, up to this many updates are compared with each other to find
/// those for the same element. More are sorted.
std::int64_t most_compared_updates(const Node& scatter);

/// Makes each scatter that has kept inputs, and whose loops allow it, touch only the elements that
/// it updates. It then reads its own outputs in place of those inputs, which are returned and must
/// be copied there first. One whose updates are spread over threads or blocks becomes an ordinary
/// stage, with an element for each update. `target` may be null.
std::map<Key, std::vector<Tensor>> make_scatters_sparse(Graph& graph,
                                                        const std::vector<Parameter>& parameters,
                                                        const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
