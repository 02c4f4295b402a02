#include "schedules/automatic/fusion.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "arith/simplify.h"
#include "scheduling/axes.h"
#include "scheduling/axis_classes.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "tensor/inlining.h"
#include "tensor/shapes.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using scheduling::Key;
using scheduling::Node;
using scheduling::reads_of;
using Nodes = std::vector<Node>;
using Positions = std::vector<std::size_t>;

Shape sizes_of(const Node& node) {
  Shape sizes = node.definition.shape;
  if (const auto& reduction = node.definition.reduction) {
    for (const auto& axis : reduction->axes) sizes.push_back(axis.extent);
  }
  return tensor::simplified(sizes);
}

// Whether its axes start at zero and may hold something, so that other stages' can match them.
bool is_regular(const Node& node) {
  const auto starts_at_zero = [](const auto& axis) { return ir::is_constant(axis.begin, 0); };
  const auto& reduction = node.definition.reduction;
  return !is_empty(node.definition) &&
         (!reduction || std::ranges::all_of(reduction->axes, starts_at_zero));
}

// A kernel of one stage.
Fusion fusion_of(const Node& root) {
  Fusion fusion{.members = {{{root.key, 0}, &root, scheduling::root_axes(root)}},
                .sizes = sizes_of(root),
                .ragged = is_ragged(root.definition)};
  const std::vector<Var> combined = scheduling::combined_axes(root);
  for (const Var& axis : fusion.root().axes) fusion.along.push_back(ir::is_among(axis, combined));
  return fusion;
}

// The same in groups, if the root is a map that reads a stage at `axis / size`.
std::optional<Fusion> fusion_in_groups(const Node& root) {
  if (root.definition.reduction) return std::nullopt;
  for (const Expr& read : reads_of(root.definition)) {
    const Tensor source = tensor::tensor_of(read);
    for (std::size_t d = 0; d < read->args.size() && !source.definition()->is_input(); ++d) {
      const Expr& index = read->args[d];
      const auto outer = index->op == Op::div ? root.position_of(index->args[0]) : std::nullopt;
      const std::int64_t count = source.shape()[d].constant().value_or(0);
      if (!outer || count < 1) continue;
      Fusion fusion = fusion_of(root);
      const Groups groups{root.definition.axes[*outer], fusion.sizes[*outer], *outer, count,
                          index->args[1]};
      if (!arith::proves(groups.whole / count == groups.size, {})) continue;
      std::vector<Var>& axes = fusion.members[0].axes;
      axes[*outer] = Var("channel");
      axes.insert(axes.begin() + *outer, Var("group"));
      fusion.sizes[*outer] = arith::simplify(groups.size);
      fusion.sizes.insert(fusion.sizes.begin() + *outer, count);
      fusion.along.push_back(false);
      fusion.groups = groups;
      return fusion;
    }
  }
  return std::nullopt;
}

bool have_sizes(const Positions& axes, const Shape& own, const Shape& sizes) {
  return std::ranges::equal(axes, own, [&](std::size_t axis, const Expr& size) {
    return ir::equal(sizes[axis], arith::simplify(size));
  });
}

// The kernel's axis for each dimension of a tensor, if these reads of a member all cover it by the
// same ones.
std::optional<Positions> axes_of(const Fusion& fusion, const Member& member,
                                 const std::vector<Expr>& reads) {
  if (reads.empty()) return std::nullopt;
  const Index point(member.axes.begin(), member.axes.end());
  Shape sizes = fusion.sizes;
  if (fusion.groups) sizes[fusion.groups->outer + 1] = fusion.groups->whole;
  Positions axes;
  for (const Expr& index : reads[0]->args) {
    const auto is_index = [&](std::size_t axis) {
      if (!point[axis].defined()) return false;
      const Expr own = fusion.index_along(axis, point);
      return ir::equal(own, index) || (own->op != Op::variable && arith::proves(own == index, {}));
    };
    const auto all = std::views::iota(std::size_t{0}, point.size());
    const auto found = std::ranges::find_if(all, is_index);
    if (found == all.end() || std::ranges::count(axes, *found) > 0) return std::nullopt;
    axes.push_back(*found);
  }
  const auto is_alike = [&](const Expr& read) {
    return std::ranges::equal(read->args, reads[0]->args, ir::equal);
  };
  const bool covers = std::ranges::all_of(reads, is_alike) &&
                      have_sizes(axes, tensor::tensor_of(reads[0]).shape(), sizes);
  return covers ? std::optional(axes) : std::nullopt;
}

// Lists a tensor that the kernel reads among its streams, factors or scalars, if it is one.
void classify_input(Fusion& fusion, const Tensor& tensor) {
  Stream stream{tensor};
  const auto add_reader = [&](const Member& member) {
    std::vector<Expr> reads = fusion.reads(member, tensor.definition());
    std::erase_if(reads, [&](const Expr& read) { return tensor::tensor_of(read) != tensor; });
    const auto axes = axes_of(fusion, member, reads);
    if (!axes || (!stream.stages.empty() && *axes != stream.axes)) return false;
    stream.axes = *axes;
    stream.stages.push_back(member.tensor);
    return true;
  };
  for (std::size_t m = 0; m < fusion.members.size(); ++m) {
    if (add_reader(fusion.members[m])) stream.readers.push_back(m);
  }
  if (stream.axes.empty()) return;
  const auto along =
      std::ranges::count_if(stream.axes, [&](std::size_t axis) { return fusion.along[axis]; });
  const auto& groups = fusion.groups;
  if (stream.axes.size() + (groups ? 1 : 0) == fusion.sizes.size()) {
    if (fusion.column_sums) add_reader(*fusion.column_sums);
    fusion.streams.push_back(stream);
  } else if (along == 0 && tensor.definition()->is_input()) {
    fusion.scalars.push_back(stream);
  } else if (groups ? stream.axes == Positions{groups->outer + 1}
                    : along == std::ssize(stream.axes) &&
                          along == std::ranges::count(fusion.along, true)) {
    fusion.factors.push_back(stream);
  }
}

// Adds guests to a fusion, one stage at a time.
class Fuser {
 public:
  Fuser(Fusion start, const Nodes& nodes) : nodes_(nodes), fusion_(std::move(start)) {}

  bool takes_guests() const {
    const Node& root = *fusion_.root().node;
    return !fusion_.ragged && is_regular(root) && !stands_alone(root.definition) &&
           !fusion_.sizes.empty();
  }

  void consider(const Node& node) {
    if (stands_alone(node.definition) || is_ragged(node.definition) || !is_regular(node)) return;
    // With no loop over rows, guests are computed inside the root's accumulation.
    if (std::ranges::count(fusion_.along, false) == 0 && fusion_.root().is_whole() &&
        fusion_.root().node->definition.reduction &&
        (node.output || scheduling::reads_outside_accumulation(*fusion_.root().node, node.key))) {
      return;
    }
    std::optional<Positions> axes = axes_of_guest(node.key, node.output ? tie(node) : Expr());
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
      if (axes->size() == sizes.size() && !fusion_.has_rows()) {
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
    if (fusion_.has_rows() && along != fusion_.along) return;
    fusion_.sizes = std::move(sizes);
    fusion_.along = std::move(along);
    Member& guest = fusion_.members.emplace_back(Member{{node.key, 0}, &node});
    for (Member& member : fusion_.members) member.axes.resize(fusion_.sizes.size());
    const std::vector<Var> own = scheduling::root_axes(node);
    for (std::size_t i = 0; i < own.size(); ++i) guest.axes[(*axes)[i]] = own[i];
  }

  Fusion finish() && {
    const Node& root = *fusion_.root().node;
    if (!is_regular(root) || root.definition.has_inner_stages()) return std::move(fusion_);
    std::vector<Tensor> inputs;
    for (const Member& member : fusion_.members) {
      for (const Expr& read : reads_of(member.node->definition)) {
        const Tensor tensor = tensor::tensor_of(read);
        if (std::ranges::count(inputs, tensor) == 0 && !fusion_.has_stage(tensor.definition())) {
          inputs.push_back(tensor);
        }
      }
    }
    for (const Tensor& tensor : inputs) classify_input(fusion_, tensor);
    return std::move(fusion_);
  }

 private:
  // Later kernels may read an output from memory.
  bool has_other_readers(const Key& key, bool output) const {
    return std::ranges::any_of(nodes_, [&](const Node& reader) {
      return !reader.inlined && !(output && &reader > fusion_.root().node) &&
             !fusion_.has_stage(reader.key) && !reads_of(reader.definition, key).empty();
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

  // The kernel's axis for each of a stage's, if all members read it by the same ones.
  std::optional<Positions> axes_of_guest(const Key& key, const Expr& tie) const {
    std::set<std::optional<Positions>> ways;
    const auto add = [&](const Member& member) {
      std::vector<Expr> reads = fusion_.reads(member, key);
      if (tie.defined() && &member == &fusion_.root()) reads.push_back(fusion_.in_kernel_axes(tie));
      if (!reads.empty()) ways.insert(axes_of(fusion_, member, reads));
    };
    std::ranges::for_each(fusion_.members, add);
    if (fusion_.column_sums) add(*fusion_.column_sums);
    return ways.size() == 1 ? *ways.begin() : std::nullopt;
  }

  const Nodes& nodes_;
  Fusion fusion_;
};

Fusion with_guests(const Fusion& start, const Nodes& nodes,
                   const std::function<bool(const Node&)>& may_join) {
  std::set<const Node*> refused;
  while (true) {
    Fuser fuser(start, nodes);
    for (std::size_t i = fuser.takes_guests() ? start.root().node - nodes.data() : 0; i-- > 0;) {
      if (may_join(nodes[i]) && !refused.contains(&nodes[i])) fuser.consider(nodes[i]);
    }
    Fusion fusion = std::move(fuser).finish();
    // A stage that is only broadcast is no reason to work in rows, and may hide a better one.
    const auto broadcast = std::ranges::find_if_not(fusion.members, &Member::is_whole);
    if (fusion.combines() || broadcast == fusion.members.end()) return fusion;
    refused.insert(broadcast->node);
  }
}

// Whether the rows are the axes from `first` on.
bool has_rows_from(const Fusion& fusion, std::size_t first) {
  return std::ranges::is_sorted(fusion.along) &&
         std::cmp_equal(std::ranges::count(fusion.along, false), first);
}

}  // namespace

bool Member::is_whole() const { return std::ranges::all_of(axes, &Var::defined); }

bool Fusion::combines() const {
  return std::ranges::any_of(members, [](const Member& member) {
    return !scheduling::combined_axes(*member.node).empty();
  });
}

bool Fusion::has_stage(const Key& key) const {
  const auto is_it = [&](const Member& member) { return member.node->key == key; };
  return std::ranges::any_of(members, is_it) || (column_sums && is_it(*column_sums));
}

bool Fusion::has_rows() const { return std::ranges::count(along, true) > 0; }

Expr Fusion::index_along(std::size_t axis, const Index& point) const {
  const bool is_grouped = groups && axis == groups->outer + 1 && point[axis - 1].defined();
  return is_grouped ? point[axis - 1] * groups->size + point[axis] : point[axis];
}

Expr Fusion::in_kernel_axes(const Expr& e) const {
  if (!groups) return e;
  const Index point(root().axes.begin(), root().axes.end());
  const Expr by_group = ir::rewrite(e, [&](const Expr& part) {
    return ir::equal(part, groups->axis / groups->size) ? point[groups->outer] : part;
  });
  return ir::substitute(by_group, {{groups->axis, index_along(groups->outer + 1, point)}});
}

std::vector<Expr> Fusion::reads(const Member& member, const Key& tensor) const {
  std::vector<Expr> found = reads_of(member.node->definition, tensor);
  for (Expr& read : found) read = in_kernel_axes(read);
  return found;
}

Along role_of(const Node& node) {
  if (node.is_scan()) return Along::scans;
  return scheduling::combined_axes(node).empty() ? Along::maps : Along::reduces;
}

Fusion fuse(const Node& root, const Nodes& nodes,
            const std::function<bool(const Node&)>& may_join) {
  if (const auto start = fusion_in_groups(root)) {
    Fusion fusion = with_guests(*start, nodes, may_join);
    if (has_rows_from(fusion, start->groups->outer + 1)) return fusion;
  }
  return with_guests(fusion_of(root), nodes, may_join);
}

std::optional<Fusion> fuse_with_column_sums(const Node& sums, const Nodes& nodes,
                                            const std::function<bool(const Node&)>& may_join) {
  const auto& reduction = sums.definition.reduction;
  if (!sums.definition.is_reduce() || !is_regular(sums) || is_ragged(sums.definition) ||
      sums.is_ordered() || !ir::is_true(reduction->where) ||
      reduction->combiner->single_op(0) != Op::add || !reduction->values[0]->type.is_float() ||
      reduction->axes.empty()) {
    return std::nullopt;
  }
  // The root's kernel moves to the place of the sums, so no other may come between.
  if (&sums == nodes.data()) return std::nullopt;
  const Node* root = &sums - 1;
  while (root != nodes.data() && root->inlined) --root;
  if (!may_join(*root) || !root->output || root->definition.reduction) return std::nullopt;

  Fusion start = fusion_of(*root);
  Member member = fusion_of(sums).root();
  Shape sizes = sizes_of(sums);
  const auto columns = std::ssize(sums.definition.axes);
  std::ranges::rotate(member.axes, member.axes.begin() + columns);
  std::ranges::rotate(sizes, sizes.begin() + columns);
  if (columns == 0 || !std::ranges::equal(sizes, start.sizes, ir::equal) ||
      !reads_of(sums.definition, root->key).empty()) {
    return std::nullopt;
  }
  start.column_sums = member;
  Fusion fusion =
      with_guests(start, nodes, [&](const Node& node) { return may_join(node) && !node.output; });
  if (!has_rows_from(fusion, reduction->axes.size())) return std::nullopt;
  return fusion;
}

}  // namespace warpfold::ops
