#include "schedules/automatic/stages.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "scheduling/axis_classes.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using scheduling::Key;
using scheduling::Node;
using scheduling::reads_of;

constexpr int cost_of_a_function = 16;
// Inlining a stage of several reads into several places multiplies them, along a whole chain.
constexpr std::size_t most_repeated_reads = 12;

bool is_worth_inlining(const Node& node, const std::set<Node*>& readers) {
  std::size_t places = 0;
  bool broadcast = false;
  for (const Node* reader : readers) {
    for (const Expr& read : reads_of(reader->definition, node.key)) {
      ++places;
      broadcast =
          broadcast || std::ranges::any_of(scheduling::root_axes(*reader),
                                           [&](const Var& v) { return !ir::uses(read, v); });
    }
  }
  if (std::ranges::any_of(node.definition.body,
                          [](const Expr& value) { return ir::contains(value, ir::is_costly); })) {
    return places <= 1 && !broadcast;
  }
  const std::size_t reads = reads_of(node.definition).size();
  // A load under a condition on data is a masked one, which costs far more than a plain load.
  bool masked = false;
  const auto is_read = [](const Expr& e) { return e->op == Op::read; };
  scheduling::rewrite_guarded(node.definition.body[0], true, [&](const Expr& e, const Expr& guard) {
    masked = masked || (is_read(e) && ir::contains(guard, is_read));
    return e;
  });
  return places <= 1 || reads <= 1 || (places * reads <= most_repeated_reads && !masked);
}

// What has been inlined into a stage. Compiling one kernel takes more than linear time, so a long
// chain of stages is cut into several.
struct Growth {
  static constexpr int most_stages = 64;
  static constexpr int most_cost = 4096;

  // Lowering repeats a stage for each place that reads it, and under each guard of that place.
  Growth with(const Node& node, const Node& reader) const {
    int copies = 0;
    tensor::for_each_expr(reader.definition, [&](const Expr& value) {
      scheduling::rewrite_guarded(value, true, [&](const Expr& e, const Expr&) {
        copies += scheduling::is_read_of(e, node.key) ? 1 : 0;
        return e;
      });
    });
    return {stages + 1, cost + copies * cost_of(node)};
  }
  bool is_excessive() const { return stages > most_stages || cost > most_cost; }

  int stages = 0;
  int cost = 0;
};

}  // namespace

int cost_of(const Node& node) {
  const auto& reduction = node.definition.reduction;
  Tuple values = reduction ? reduction->values : node.definition.body;
  if (reduction) std::ranges::copy(reduction->combiner->result, std::back_inserter(values));
  int cost = 0;
  ir::ExprSet seen;
  for (const Expr& value : values) {
    ir::visit(value, [&](const Expr& e) {
      if (e->args.empty() || e->type.is_index() || !seen.insert(e).second) return;
      cost += ir::is_costly(e) ? cost_of_a_function : 1;
    });
  }
  return cost;
}

Stages::Stages(Schedule schedule)
    : schedule_(std::move(schedule)), nodes_(schedule_.graph().stages), placed_(nodes_.size()) {
  std::map<Key, std::set<Node*>> readers_of;
  std::map<const Node*, Growth> growth;
  // Last first, so that each stage sees the readers that it will really have.
  for (Node& node : std::views::reverse(nodes_)) {
    // A fold's inner stages have their place already.
    placed_[&node - nodes_.data()] = node.host != nullptr;
    const std::set<Node*>& readers = readers_of[node.key];
    const bool is_free = !node.output && !node.host;
    if (is_free && !node.inlined && !node.definition.reduction &&
        is_worth_inlining(node, readers)) {
      std::map<const Node*, Growth> grown;
      for (const Node* reader : readers) grown[reader] = growth[reader].with(node, *reader);
      if (std::ranges::any_of(grown | std::views::values, &Growth::is_excessive)) {
        cuts_.insert(&node);
      } else {
        node.inlined = true;
        for (const auto& [reader, more] : grown) growth[reader] = more;
      }
    }
    if (is_free && node.inlined) {
      inline_stage(node, readers);
    } else if (is_free && readers.empty()) {
      node.inlined = true;  // Lowering drops it.
    }
    for (const Expr& read : reads_of(node.definition)) {
      const Key source = tensor::tensor_of(read).definition();
      if (!node.inlined) readers_of[source].insert(&node);
      // A reader may have taken only values of a tuple that do not need the source.
      for (Node* reader : readers) {
        if (node.inlined &&
            (node.key->types.size() == 1 || !reads_of(reader->definition, source).empty())) {
          readers_of[source].insert(reader);
        }
      }
    }
  }
}

void Stages::inline_stage(Node& node, const std::set<Node*>& readers) {
  schedule_[Tensor(node.key, 0)].compute_inline();
  node.inlined = true;
  for (Node* reader : readers) scheduling::inline_into(*reader, node);
}

bool Stages::needs_kernel(const Node& node) const {
  return !node.inlined && !placed_[&node - nodes_.data()];
}

std::size_t Stages::count_reads(const Key& tensor) const {
  std::size_t count = 0;
  for (const Node& node : nodes_)
    count += node.inlined ? 0 : reads_of(node.definition, tensor).size();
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
  std::set<Node*> members;
  for (const Member& member : fusion.members) members.insert(&nodes_[member.node - nodes_.data()]);
  for (const Member& guest : fusion.members | std::views::drop(1)) {
    if (guest.is_whole() && !guest.node->output && !guest.node->definition.reduction) {
      inline_stage(nodes_[guest.node - nodes_.data()], members);
    }
  }
  return fuse(*fusion.root().node, nodes_, [](const Node&) { return false; });
}

void Stages::place(const Fusion& fusion) {
  for (const Member& member : fusion.members) placed_[member.node - nodes_.data()] = true;
  if (fusion.column_sums) placed_[fusion.column_sums->node - nodes_.data()] = true;
}

}  // namespace warpfold::ops
