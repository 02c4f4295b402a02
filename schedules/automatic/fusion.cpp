#include "schedules/automatic/fusion.h"

#include <algorithm>
#include <optional>
#include <set>

#include "arith/simplify.h"
#include "scheduling/axes.h"
#include "scheduling/axis_classes.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using scheduling::Key;
using scheduling::Node;
using scheduling::reads_of;
using Nodes = std::vector<Node>;
using Positions = std::vector<std::size_t>;

// A scatter writes where its data says, a fold takes its steps in turn, and a reversed scan's
// threads hold other elements than their neighbours'.
bool stands_alone(const Node& node) {
  return node.definition.is_scatter() || node.definition.is_fold() ||
         node.definition.is_reverse_scan();
}

Shape sizes_of(const Node& node) {
  Shape sizes = node.definition.shape;
  if (const auto& reduction = node.definition.reduction) {
    for (const auto& axis : reduction->axes) sizes.push_back(axis.extent);
  }
  for (Expr& size : sizes) size = arith::simplify(size);
  return sizes;
}

// Whether its axes start at zero and may hold something, so that other stages' can match them.
bool is_regular(const Node& node) {
  const auto is_empty = [](const Expr& size) { return size.constant().value_or(1) <= 0; };
  const auto starts_at_zero = [](const auto& axis) { return ir::is_constant(axis.begin, 0); };
  const auto& reduction = node.definition.reduction;
  return std::ranges::none_of(sizes_of(node), is_empty) &&
         (!reduction || std::ranges::all_of(reduction->axes, starts_at_zero));
}

bool is_ragged(const Node& node) {
  const auto varies = [&](const Expr& e) {
    return e->op == Op::read || std::ranges::any_of(node.definition.axes, [&](const Var& axis) {
             return ir::equal(axis, e);
           });
  };
  return node.definition.reduction &&
         std::ranges::any_of(node.definition.reduction->axes, [&](const auto& axis) {
           return ir::contains(axis.begin + axis.extent, varies);
         });
}

class Fuser {
 public:
  Fuser(const Node& root, const Nodes& nodes) : nodes_(nodes) {
    const std::vector<Var> combined = scheduling::combined_axes(root);
    fusion_.members.push_back({{root.key, 0}, &root, scheduling::root_axes(root)});
    fusion_.sizes = sizes_of(root);
    fusion_.ragged = is_ragged(root);
    for (const Var& axis : fusion_.root().axes) {
      fusion_.along.push_back(
          std::ranges::any_of(combined, [&](const Var& v) { return ir::equal(v, axis); }));
    }
  }

  bool takes_guests() const {
    const Node& root = *fusion_.root().node;
    return !fusion_.ragged && is_regular(root) && !stands_alone(root) && !fusion_.sizes.empty();
  }

  void consider(const Node& node) {
    if (stands_alone(node) || is_ragged(node) || !is_regular(node)) return;
    // With no loop over rows, guests are computed inside the root's accumulation.
    if (std::ranges::count(fusion_.along, false) == 0 && fusion_.root().is_whole() &&
        fusion_.root().node->definition.reduction &&
        (node.output || scheduling::reads_outside_accumulation(*fusion_.root().node, node.key))) {
      return;
    }
    std::optional<Positions> axes = axes_of({node.key, 0}, node.output ? tie(node) : Expr());
    if (!axes || !std::ranges::is_sorted(*axes) || has_other_readers(node.key, node.output)) return;
    if (node.output && !scheduling::covering_read(node, *fusion_.root().node).defined() &&
        !tie(node).defined()) {
      return;
    }
    Shape sizes = fusion_.sizes;
    std::vector<bool> along(sizes.size(), true);
    for (const std::size_t axis : *axes) along[axis] = false;
    if (role_of(node) == Along::reduces) {
      const Shape own = sizes_of(node);
      // A root with one value for each row takes its rows from the first reduction.
      if (axes->size() == sizes.size() && !has_rows()) {
        sizes.insert(sizes.end(), own.begin() + std::ssize(*axes), own.end());
        along.resize(sizes.size(), true);
      }
      for (std::size_t axis = 0; axis < along.size(); ++axis) {
        if (along[axis]) axes->push_back(axis);
      }
      if (!have_sizes(*axes, own, sizes)) return;
    } else if (node.is_scan()) {
      if (axes->size() != sizes.size()) return;
      along[(*axes)[*node.position_of(node.definition.scan()->axis)]] = true;
    } else if (axes->size() == sizes.size()) {
      along = fusion_.along;
    }
    if (has_rows() && along != fusion_.along) return;
    fusion_.sizes = std::move(sizes);
    fusion_.along = std::move(along);
    Member& guest = fusion_.members.emplace_back(Member{{node.key, 0}, &node});
    for (Member& member : fusion_.members) member.axes.resize(fusion_.sizes.size());
    const std::vector<Var> own = scheduling::root_axes(node);
    for (std::size_t i = 0; i < own.size(); ++i) guest.axes[(*axes)[i]] = own[i];
  }

  Fusion finish() && {
    for (std::size_t m = 0; m < fusion_.members.size(); ++m) {
      for (const Expr& read : reads_of(fusion_.members[m].node->definition)) add_stream(read, m);
    }
    return std::move(fusion_);
  }

 private:
  bool has_rows() const { return std::ranges::count(fusion_.along, true) > 0; }

  bool is_member(const Key& key) const {
    return std::ranges::any_of(fusion_.members,
                               [&](const Member& member) { return member.node->key == key; });
  }

  // Later kernels may read an output from memory.
  bool has_other_readers(const Key& key, bool output) const {
    return std::ranges::any_of(nodes_, [&](const Node& reader) {
      return !reader.inlined && !(output && &reader > fusion_.root().node) &&
             !is_member(reader.key) && !reads_of(reader.definition, key).empty();
    });
  }

  // How the root would meet an output that it does not read. That saves a pass over memory if the
  // kernel reads the output, or something that the output reads.
  Expr tie(const Node& output) const {
    const Node& root = *fusion_.root().node;
    const auto is_used = [&](const Key& key) {
      return std::ranges::any_of(fusion_.members, [&](const Member& member) {
        return !reads_of(member.node->definition, key).empty();
      });
    };
    const bool related =
        is_used(output.key) || std::ranges::any_of(reads_of(output.definition), [&](const Expr& e) {
          return is_used(tensor::tensor_of(e).definition());
        });
    return related ? scheduling::sibling_read(output, root) : Expr();
  }

  static bool have_sizes(const Positions& axes, const Shape& own, const Shape& sizes) {
    return std::ranges::equal(axes, own, [&](std::size_t axis, const Expr& size) {
      return ir::equal(sizes[axis], arith::simplify(size));
    });
  }

  // The kernel's axis for each dimension of a tensor, if all members read it by the same ones.
  std::optional<Positions> axes_of(const Tensor& tensor, const Expr& extra = {}) const {
    std::set<Positions> ways;
    for (const Member& member : fusion_.members) {
      std::vector<Expr> reads = reads_of(member.node->definition, tensor.definition());
      if (extra.defined() && &member == &fusion_.root()) reads.push_back(extra);
      for (const Expr& read : reads) {
        Positions axes;
        for (const Expr& index : read->args) {
          const auto found = std::ranges::find_if(
              member.axes, [&](const Var& v) { return v.defined() && ir::equal(v, index); });
          const auto axis = static_cast<std::size_t>(found - member.axes.begin());
          if (found == member.axes.end() || std::ranges::count(axes, axis) > 0) return std::nullopt;
          axes.push_back(axis);
        }
        ways.insert(std::move(axes));
      }
    }
    if (ways.size() != 1 || !have_sizes(*ways.begin(), tensor.shape(), fusion_.sizes)) {
      return std::nullopt;
    }
    return *ways.begin();
  }

  void add_stream(const Expr& read, std::size_t reader) {
    const Tensor tensor = tensor::tensor_of(read);
    if (read->args.size() != fusion_.sizes.size() || is_member(tensor.definition())) return;
    if (const auto known = std::ranges::find(fusion_.streams, tensor, &Stream::tensor);
        known != fusion_.streams.end()) {
      known->readers.push_back(reader);
    } else if (const auto axes = axes_of(tensor); axes && is_regular(*fusion_.root().node)) {
      fusion_.streams.push_back(
          {tensor, *axes, {reader}, !has_other_readers(tensor.definition(), false)});
    }
  }

  const Nodes& nodes_;
  Fusion fusion_;
};

}  // namespace

bool Member::is_whole() const { return std::ranges::all_of(axes, &Var::defined); }

bool Fusion::combines() const {
  return std::ranges::any_of(members, [](const Member& member) {
    return !scheduling::combined_axes(*member.node).empty();
  });
}

Along role_of(const Node& node) {
  if (node.is_scan()) return Along::scans;
  return scheduling::combined_axes(node).empty() ? Along::maps : Along::reduces;
}

Fusion fuse(const Node& root, const Nodes& nodes,
            const std::function<bool(const Node&)>& may_join) {
  std::set<const Node*> refused;
  while (true) {
    Fuser fuser(root, nodes);
    for (std::size_t i = fuser.takes_guests() ? &root - nodes.data() : 0; i-- > 0;) {
      if (may_join(nodes[i]) && !refused.contains(&nodes[i])) fuser.consider(nodes[i]);
    }
    Fusion fusion = std::move(fuser).finish();
    // A stage that is only broadcast is no reason to work in rows, and may hide a better one.
    const auto broadcast = std::ranges::find_if_not(fusion.members, &Member::is_whole);
    if (fusion.combines() || broadcast == fusion.members.end()) return fusion;
    refused.insert(broadcast->node);
  }
}

}  // namespace warpfold::ops
