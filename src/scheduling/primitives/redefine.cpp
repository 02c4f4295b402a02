// Giving a stage another formula for the same values.
#include <algorithm>

#include "arith/simplify.h"
#include "scheduling/reads.h"

namespace warpfold {

using scheduling::Key;
using scheduling::Node;

void Schedule::redefine(const Tensor& tensor, const Tensor& other) {
  const auto refuse = [&](const std::string& reason, const std::string& remedy) {
    scheduling::refuse("redefine", graph_->at(tensor), {}, reason, remedy);
  };
  const Key& key = tensor.definition();
  const Key& formula = other.definition();
  if (formula->is_input() || formula->types != key->types ||
      !arith::same_shape(formula->shape, key->shape)) {
    refuse(other.name() + " is not a stage of the same shape and types", "Define one that is");
  }
  const auto is_guest = [&](const Node& node) { return node.host == key || node.partner == key; };
  if (std::ranges::any_of(graph_->stages, is_guest)) {
    refuse("other stages are computed in its loops", "Redefine it before you place them");
  }

  const std::vector<Key> added = tensor::dependencies({other});
  const Node* const place = &graph_->at(tensor);
  for (const Key& source : added) {
    if (source->has_inner_stages() && graph_->find(source) == nullptr) {
      refuse(source->name + " is a fold over tensors", "Make it an output of a new schedule");
    }
    if (const Node* known = graph_->find(source); known != nullptr && known >= place) {
      refuse(other.name() + " reads " + source->name + ", which is not computed before it",
             "Read only inputs, earlier stages and new ones");
    }
  }
  const auto node_for = [](const Key& source) {
    Node node(source);
    scheduling::check_reads(node.definition);
    return node;
  };
  Node node = node_for(formula);
  node.key = key;
  node.definition.name = key->name;
  node.output = place->output;
  graph_->at(tensor) = std::move(node);
  for (const Key& source : added) {
    if (source == formula || source->is_input() || graph_->find(source) != nullptr) continue;
    graph_->insert_before(key, node_for(source));
  }
}

}  // namespace warpfold
