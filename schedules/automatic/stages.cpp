#include "schedules/automatic/stages.h"

#include <ranges>

#include "scheduling/lower/placement.h"
#include "tensor/inlining.h"
#include "tensor/reads.h"

namespace warpfold::ops {

using scheduling::Node;

int cost_of(const Node& node) { return tensor::cost_of(node.definition); }

Stages::Stages(Schedule schedule)
    : schedule_(std::move(schedule)), nodes_(schedule_.graph().stages), placed_(nodes_.size()) {
  std::vector<tensor::Inliner::Stage> stages;
  for (Node& node : nodes_) {
    auto& results = stages.emplace_back(&node.definition).results;
    for (int i = 0; i < std::ssize(node.key->types); ++i) results.emplace_back(node.key, i);
  }
  tensor::Inliner inliner(std::move(stages));
  std::set<scheduling::Key> hosts;
  for (const Node& node : nodes_) hosts.insert(node.host);
  for (std::size_t i = nodes_.size(); i-- > 0;) {
    Node& node = nodes_[i];
    placed_[i] = node.host != nullptr;  // A fold's inner stages have their place already.
    const bool is_free = !node.output && !node.host && !hosts.contains(node.key);
    if (is_free && !node.inlined && !node.definition.reduction &&
        inliner.judge(i) != tensor::Inlining::repeats_costly_work) {
      node.inlined = inliner.fits(i);
      if (!node.inlined) cuts_.insert(&node);
    }
    if (is_free && node.inlined) {
      schedule_[Tensor(node.key, 0)].compute_inline();
      inliner.substitute(i);
    } else if (is_free && inliner.readers_of(i).empty()) {
      node.inlined = true;  // Lowering drops it.
    } else {
      inliner.keep(i);
    }
  }
}

bool Stages::needs_kernel(const Node& node) const {
  return !node.inlined && !placed_[&node - nodes_.data()];
}

std::size_t Stages::count_reads(const scheduling::Key& read) const {
  std::size_t count = 0;
  for (const Node& node : nodes_) {
    count += node.inlined ? 0 : tensor::reads_of(node.definition, read).size();
  }
  return count;
}

const Node* Stages::next_root() const {
  for (std::size_t i = nodes_.size(); i-- > 0;) {
    if (!nodes_[i].inlined && !placed_[i]) return &nodes_[i];
  }
  return nullptr;
}

bool Stages::may_join(const Node& node) const {
  return needs_kernel(node) && !cuts_.contains(&node);
}

Fusion Stages::fuse_into(const Node& root) const {
  return fuse(root, nodes_, std::bind_front(&Stages::may_join, this));
}

std::optional<Fusion> Stages::fuse_with_column_sums(const Node& sums) const {
  return ops::fuse_with_column_sums(sums, nodes_, std::bind_front(&Stages::may_join, this));
}

Fusion Stages::dissolve(const Fusion& fusion) {
  const auto own = [&](const Member& member) -> Node& {
    return nodes_[member.node - nodes_.data()];
  };
  for (const Member& guest : fusion.members | std::views::drop(1)) {
    if (!guest.is_whole() || guest.node->output || guest.node->definition.reduction) continue;
    schedule_[guest.tensor].compute_inline();
    own(guest).inlined = true;
    for (const Member& reader : fusion.members) scheduling::inline_into(own(reader), *guest.node);
  }
  return fuse(*fusion.root().node, nodes_, [](const Node&) { return false; });
}

void Stages::place(const Fusion& fusion) {
  for (const Member& member : fusion.members) placed_[member.node - nodes_.data()] = true;
  if (fusion.column_sums) placed_[fusion.column_sums->node - nodes_.data()] = true;
}

}  // namespace warpfold::ops
