#include "schedules/fusion.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "arith/simplify.h"
#include "scheduling/axes.h"
#include "scheduling/placement.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using scheduling::AxisClasses;
using scheduling::Graph;
using scheduling::Node;
using scheduling::reads_of;
using Classes = std::set<AxisClasses::Class>;

bool is_costly(const Node& node) {
  return std::ranges::any_of(node.definition.body, [](const Expr& value) {
    return ir::contains(value, [](const Expr& e) {
      return (e->op >= Op::sqrt && e->op <= Op::fast_reciprocal) ||
             (e->op == Op::div && e->type.is_float());
    });
  });
}

Graph inlined(Graph graph) {
  scheduling::inline_stages(graph);
  return graph;
}

// Whether inlining would compute an element more than once.
bool is_reused(const Node& node, const Graph& graph) {
  std::size_t reads = 0;
  for (const Node& reader : graph.stages) {
    const std::size_t own = reads_of(reader.definition, node.key).size();
    if (own > 0 && scheduling::root_axes(reader).size() > node.definition.axes.size()) return true;
    reads += own;
  }
  return reads > 1;
}

// A stage's axes, by class.
struct Space {
  Space(const Node& node, const AxisClasses& classes) : axes(scheduling::root_axes(node)) {
    const std::vector<Var> combined_axes = scheduling::combined_axes(node);
    for (std::size_t i = 0; i < axes.size(); ++i) {
      const std::size_t rank = node.definition.axes.size();
      const auto* reduced = i < rank ? nullptr : &node.definition.reduction->axes[i - rank];
      sizes.push_back(
          arith::simplify(reduced != nullptr ? reduced->extent : node.definition.shape[i]));
      order.push_back(classes.of(node, i));
      regular = regular && std::ranges::count(order, order.back()) == 1 &&
                (reduced == nullptr || ir::is_constant(reduced->begin, 0));
      ragged = ragged || ir::contains(sizes.back(), [&](const Expr& e) {
                 return e->op == Op::read || position(e).has_value();
               });
      if (std::ranges::any_of(combined_axes, [&](const Var& v) { return ir::equal(v, axes[i]); })) {
        combined.insert(order.back());
      }
    }
  }

  std::optional<std::size_t> position(const Expr& axis) const {
    const auto found = std::ranges::find_if(axes, [&](const Var& v) { return ir::equal(v, axis); });
    return found == axes.end() ? std::nullopt : std::optional<std::size_t>(found - axes.begin());
  }

  // Whether each index is one of the axes, and no two are the same.
  bool reads_plainly(const Expr& read) const {
    const ir::ExprSet distinct(read->args.begin(), read->args.end());
    return distinct.size() == read->args.size() &&
           std::ranges::all_of(read->args, [&](const Expr& i) { return position(i).has_value(); });
  }

  std::vector<Var> axes;
  std::vector<Expr> sizes;
  std::vector<AxisClasses::Class> order;
  Classes combined;
  bool regular = true;  // Its axes are in different classes, and start at 0.
  bool ragged = false;
};

class Fuser {
 public:
  Fuser(const Node& root, const Graph& graph, const AxisClasses& classes)
      : graph_(graph), classes_(classes), space_(root, classes), along_(space_.combined) {
    fusion_.root = &root;
    if (root.definition.reduction) fusion_.role = root.is_scan() ? Along::scans : Along::reduces;
    members_.emplace(&root, space_);
  }

  Fusion run() && {
    const Node& root = *fusion_.root;
    if (space_.axes.empty() || space_.ragged ||
        (fusion_.role == Along::reduces && space_.combined.empty())) {
      return std::move(fusion_);
    }
    // Guests are computed at a loop over rows, outside the root's accumulation.
    const bool has_rows = fusion_.role == Along::maps || space_.axes.size() > along_.size();
    for (const Node* node = &root; node != graph_.stages.data() && space_.regular && has_rows;) {
      consider(*--node);
    }
    find_streams();
    describe_rows();
    return std::move(fusion_);
  }

 private:
  // Whether only members read the tensor, at least once and always plainly.
  bool is_private(const scheduling::Key& key, bool others_may_read = false) const {
    bool read = false;
    for (const Node& reader : graph_.stages) {
      const auto member = members_.find(&reader);
      for (const Expr& e : reads_of(reader.definition, key)) {
        if (member == members_.end() && others_may_read && &reader > fusion_.root) continue;
        if (member == members_.end() || !member->second.reads_plainly(e)) return false;
        read = true;
      }
    }
    return read;
  }

  bool lies_within_root(const Space& space) const {
    for (std::size_t i = 0; i < space.order.size(); ++i) {
      const auto twin = std::ranges::find(space_.order, space.order[i]);
      if (twin == space_.order.end() ||
          !ir::equal(space.sizes[i], space_.sizes[twin - space_.order.begin()])) {
        return false;
      }
    }
    return space.regular;
  }

  // Whether these axes of the root could be a row: adjacent, and in the order of the guest's.
  bool forms_a_row(const Space& guest) const {
    std::vector<AxisClasses::Class> row;
    std::ranges::copy_if(guest.order, std::back_inserter(row),
                         [&](const auto& axis) { return guest.combined.contains(axis); });
    return !row.empty() && !std::ranges::search(space_.order, row).empty();
  }

  void consider(const Node& node) {
    const Space space(node, classes_);
    if (!is_private(node.key, node.output) || !lies_within_root(space)) return;
    if (node.output && !scheduling::covering_read(node, *fusion_.root).defined()) return;
    const bool whole = space.axes.size() == space_.axes.size();
    if (const auto& reduction = node.definition.reduction) {
      // A reversed scan's threads hold other elements than their neighbours'.
      const bool backwards = node.is_scan() && reduction->scan.reverse;
      if (!whole || backwards || !forms_a_row(space) ||
          (!along_.empty() && along_ != space.combined)) {
        return;
      }
      along_ = space.combined;
    } else if (!whole && !along_.empty() && !spans_rows(space)) {
      return;
    }
    if (fusion_.role == Along::scans && fusion_.root->definition.reduction->scan.reverse) return;
    members_.emplace(&node, space);
    fusion_.guests.push_back(&node);
  }

  bool spans_rows(const Space& space) const {
    return space.axes.size() + along_.size() == space_.axes.size() &&
           std::ranges::none_of(space.order,
                                [&](const auto& axis) { return along_.contains(axis); });
  }

  void find_streams() {
    fusion_.type = fusion_.role == Along::reduces ? u8 : fusion_.root->key->types[0];
    for (const auto& [node, space] : members_) {
      for (const Expr& read : reads_of(node->definition)) {
        if (read->args.size() != space_.axes.size()) continue;
        if (read->type.bits > fusion_.type.bits) fusion_.type = read->type;
        const Tensor tensor = tensor::tensor_of(read);
        if (tensor.definition()->is_input() && space_.regular && is_private(tensor.definition()) &&
            std::ranges::count(fusion_.streamed, tensor) == 0) {
          fusion_.streamed.push_back(tensor);
        }
      }
    }
  }

  // Whether a reduction's largest operand has a reduced axis last.
  bool reduces_fastest_axis() const {
    const std::vector<Expr> reads = reads_of(fusion_.root->definition);
    const auto largest =
        std::ranges::max_element(reads, {}, [](const Expr& e) { return e->args.size(); });
    if (largest == reads.end() || (*largest)->args.empty()) return true;
    return std::ranges::any_of(
        fusion_.along, [&](const Var& axis) { return ir::uses((*largest)->args.back(), axis); });
  }

  void describe_rows() {
    const Node& root = *fusion_.root;
    fusion_.along = scheduling::combined_axes(root);
    for (std::size_t i = 0; i < space_.axes.size() && fusion_.role == Along::maps; ++i) {
      if (along_.empty() ? i + 1 == space_.axes.size() : along_.contains(space_.order[i])) {
        fusion_.along.push_back(space_.axes[i]);
      }
    }
    const std::size_t first = *space_.position(fusion_.along.front());
    Shape shape = space_.sizes;
    Expr length = 1;
    for (std::size_t i = first; i < first + fusion_.along.size(); ++i)
      length = length * max(shape[i], 0);
    shape.erase(shape.begin() + first, shape.begin() + first + fusion_.along.size());
    const std::size_t axis = fusion_.role == Along::reduces && !reduces_fastest_axis() ? 0 : first;
    arith::Facts facts;
    for (const Expr& size : space_.sizes) {
      if (size->op == Op::variable) facts.assume(size >= 0);
    }
    shape.insert(shape.begin() + axis, arith::simplify(length, facts));
    fusion_.rows = Rows(root.name(), std::move(shape), static_cast<int>(axis));
    fusion_.rows->in_vectors = fusion_.role != Along::reduces || !root.is_ordered();
  }

  const Graph& graph_;
  const AxisClasses& classes_;
  Space space_;
  Classes along_;
  std::map<const Node*, Space> members_;
  Fusion fusion_;
};

}  // namespace

Graph inline_cheap_stages(Schedule& schedule) {
  // Last first, so that each stage sees the readers that it will really have.
  for (const Node& node : std::views::reverse(schedule.graph().stages)) {
    if (node.output || node.definition.reduction) continue;
    if (is_costly(node) && is_reused(node, inlined(schedule.graph()))) continue;
    schedule[Tensor(node.key, 0)].compute_inline();
  }
  return inlined(schedule.graph());
}

Fusion fuse_into(const Node& root, const Graph& graph, const AxisClasses& classes) {
  return Fuser(root, graph, classes).run();
}

}  // namespace warpfold::ops
