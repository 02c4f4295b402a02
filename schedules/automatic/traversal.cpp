#include "schedules/automatic/traversal.h"

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using arith::Polynomial;
using Axes = std::vector<std::size_t>;

// A CPU merges axes into one run of vectors only until its tail costs little. Merged axes make the
// form for strided tensors divide in every lane.
constexpr std::int64_t long_enough = 256;
constexpr int vectors_at_once = 4;

bool is(const Polynomial& p, std::int64_t value) { return p.terms.empty() && p.constant == value; }

// The strides of all that a kernel reads and writes, with its tensors taken as dense.
class Strides {
 public:
  Strides(const Fusion& fusion, bool batch_invariant) : fusion_(fusion), sizes_(fusion.sizes) {
    // The number of rows must then decide nothing, not even by being 1.
    for (std::size_t axis = 0; axis < sizes_.size(); ++axis) {
      if (batch_invariant && fusion.combines() && !fusion.along[axis]) sizes_[axis] = Var("batch");
    }
    for (const Member& member : fusion.members) {
      const tensor::Definition& definition = member.node->definition;
      for (const Expr& read : scheduling::reads_of(definition)) add(member, read);
      if (member.is_whole() && role_of(*member.node) != Along::reduces) {
        add(member, member.tensor({definition.axes.begin(), definition.axes.end()}));
      }
    }
  }

  bool is_unit(std::size_t axis) const { return sizes_[axis].constant() == 1; }

  // How many accesses a vector along this axis would have to gather.
  std::ptrdiff_t gathers(std::size_t axis) const {
    return std::ranges::count_if(accesses_, [&](const auto& strides) {
      return !strides[axis] || !(is(*strides[axis], 0) || is(*strides[axis], 1));
    });
  }

  // Moves to `run` the last axes of `axes`, as far as they step through memory as one, or until
  // `enough` of its extent.
  template <class Enough>
  Axes take_run(Axes& axes, const Enough& enough) const {
    Axes run;
    std::optional<std::size_t> inner;
    Expr extent = 1;
    for (; !axes.empty(); axes.pop_back()) {
      const std::size_t axis = axes.back();
      if (!is_unit(axis)) {
        if (inner && (enough(arith::simplify(extent)) || !continues(axis, *inner))) break;
        inner = axis;
        extent = extent * sizes_[axis];
      }
      run.insert(run.begin(), axis);
    }
    return run;
  }

 private:
  void add(const Member& member, const Expr& read) {
    arith::Facts facts;
    Shape shape = tensor::tensor_of(read).shape();
    for (std::size_t axis = 0; axis < sizes_.size() && !fusion_.ragged; ++axis) {
      const Var& own = member.axes[axis];
      if (!own.defined()) continue;
      if (!is_unit(axis)) facts.bind(own, 0, sizes_[axis]);
      for (std::size_t d = 0; d < shape.size(); ++d) {
        if (ir::equal(read->args[d], own) && ir::equal(shape[d], fusion_.sizes[axis])) {
          shape[d] = sizes_[axis];
        }
      }
    }
    Expr flat = 0;
    for (std::size_t d = 0; d < shape.size(); ++d) flat = flat * shape[d] + read->args[d];
    const Polynomial offset = Polynomial::of(arith::simplify(flat, facts));
    auto& strides = accesses_.emplace_back();
    for (const Var& own : member.axes) {
      const auto line = own.defined() ? arith::as_linear(offset, own) : arith::Linear{};
      strides.push_back(line ? std::optional(line->stride) : std::nullopt);
    }
  }

  // Whether the axis is used as a value or in a condition, and not only as an index.
  bool is_computed_with(std::size_t axis) const {
    bool used = false;
    for (const Member& member : fusion_.members) {
      if (!member.axes[axis].defined()) continue;
      tensor::for_each_expr(member.node->definition, [&](const Expr& e) {
        const Expr bare = ir::rewrite(e, [](const Expr& part) {
          return part->op == ir::Op::read ? Var("element", part->type) : part;
        });
        used = used || ir::uses(bare, member.axes[axis]);
      });
    }
    return used;
  }

  bool continues(std::size_t outer, std::size_t inner) const {
    return !fusion_.ragged &&
           std::ranges::all_of(
               accesses_,
               [&](const auto& strides) {
                 return strides[outer] && strides[inner] &&
                        is(*strides[outer] - *strides[inner] * Polynomial::of(sizes_[inner]), 0);
               }) &&
           !is_computed_with(outer) && !is_computed_with(inner);
  }

  const Fusion& fusion_;
  Shape sizes_;
  std::vector<std::vector<std::optional<Polynomial>>> accesses_;
};

DType widest_type(const Fusion& fusion) {
  DType widest = u8;
  const auto note = [&](DType type) {
    if (type.bits > widest.bits) widest = type;
  };
  for (const Member& member : fusion.members) {
    if (!member.is_whole()) continue;
    if (role_of(*member.node) != Along::reduces)
      std::ranges::for_each(member.node->key->types, note);
    for (const Expr& read : scheduling::reads_of(member.node->definition)) {
      if (!read->type.is_integer() || read->args.size() >= fusion.sizes.size()) note(read->type);
    }
  }
  return widest;
}

}  // namespace

Traversal::Traversal(const Fusion& fusion, const Target& target)
    : type(widest_type(fusion)), sizes_(fusion.sizes) {
  const Strides strides(fusion, target.is_batch_invariant());
  const std::int64_t lanes = std::max(target.vector_bytes() / type.bytes(), 1);
  Axes between;
  for (std::size_t axis = 0; axis < sizes_.size(); ++axis) {
    (fusion.along[axis] ? major_ : between).push_back(axis);
  }
  const auto extent = [&](const Axes& axes) {
    arith::Facts facts;
    Expr product = 1;
    for (const std::size_t axis : axes) {
      if (sizes_[axis]->op == ir::Op::variable) facts.assume(sizes_[axis] >= 0);
      product = product * max(sizes_[axis], 0);
    }
    return arith::simplify(product, facts);
  };
  rows = extent(between);
  length = extent(major_);

  // The part of a guest that a tile needs must be a box.
  const bool alone = fusion.members.size() == 1;
  along_ = strides.take_run(major_, [](const Expr&) { return false; });
  across_ = strides.take_run(between, [&](const Expr& size) {
    const std::int64_t known = size.constant().value_or(long_enough);
    return !alone ||
           (!target.is_gpu() && (known >= long_enough || known % (vectors_at_once * lanes) == 0));
  });
  while (!between.empty()) {
    outer_.insert(outer_.begin(), strides.take_run(between, [&](const Expr&) { return !alone; }));
  }
  width = extent(across_);
  stretch = extent(along_);
  height = extent(outer_.empty() ? Axes{} : outer_.back());

  const auto gathers = [&](const Axes& axes) -> std::optional<std::ptrdiff_t> {
    for (const std::size_t axis : std::views::reverse(axes)) {
      if (!strides.is_unit(axis)) return strides.gathers(axis);
    }
    return std::nullopt;
  };
  const auto along = gathers(along_);
  const auto across = gathers(across_);
  if (!along || !across) {
    contiguous = !along_.empty() && !across;
  } else {
    // A window's short stretches fill no vector.
    const bool is_short = stretch.constant().value_or(lanes) < lanes;
    contiguous = is_short ? major_.empty() && *along < *across : *along <= *across;
  }
}

std::optional<std::size_t> Traversal::lone_axis(const Axes& axes) const {
  const auto is_long = [&](std::size_t axis) { return sizes_[axis].constant() != 1; };
  if (std::ranges::count_if(axes, is_long) != 1) return std::nullopt;
  return *std::ranges::find_if(axes, is_long);
}

std::optional<std::size_t> Traversal::lone_axis_along() const {
  return major_.empty() ? lone_axis(along_) : std::nullopt;
}

std::optional<std::size_t> Traversal::last_axis(bool along) const {
  for (const std::size_t axis : std::views::reverse(along ? along_ : across_)) {
    if (sizes_[axis].constant() != 1) return axis;
  }
  return std::nullopt;
}

RowLoops Traversal::loops_of(Stage stage, const Member& member) const {
  std::vector<Axes> groups = outer_;
  groups.insert(groups.end(), {across_, major_, along_});
  std::vector<std::vector<Var>> axes;
  std::vector<Var> order;
  for (const Axes& group : groups) {
    axes.emplace_back();
    for (const std::size_t axis : group) {
      if (!member.axes[axis].defined()) continue;
      axes.back().push_back(member.axes[axis]);
      order.push_back(member.axes[axis]);
    }
  }
  stage.reorder(order);
  std::vector<Var> loops;
  for (const std::vector<Var>& group : axes) {
    loops.push_back(group.empty() ? Var() : stage.fuse(group));
  }
  const auto inner = loops.end() - 3;
  return {{loops.begin(), inner}, inner[0], inner[1], inner[2]};
}

}  // namespace warpfold::ops
