#include "schedules/automatic/rows/loop_order.h"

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
      for (const Expr& read : fusion.reads(member)) add(member, read);
      if (member.is_whole() && role_of(*member.node) != Along::reduces) {
        add(member,
            fusion.in_kernel_axes(member.tensor({definition.axes.begin(), definition.axes.end()})));
      }
    }
  }

  bool is_unit(std::size_t axis) const { return sizes_[axis].constant() == 1; }

  // How many accesses a vector along this axis would have to gather.
  std::ptrdiff_t gathers(std::size_t axis) const {
    return std::ranges::count_if(accesses_, [&](const Access& access) {
      const auto& strides = access.strides;
      return !strides[axis] || !(is(*strides[axis], 0) || is(*strides[axis], 1));
    });
  }

  bool is_irregular(std::size_t axis) const {
    return std::ranges::any_of(accesses_, [&](const Access& each) {
      return !each.strides[axis] || !each.strides[axis]->terms.empty();
    });
  }

  // Moves to `run` the last axes of `axes`, as far as they step through memory as one, or until
  // `enough` of its extent. What a map broadcasts counts only `with_broadcasts`.
  template <class Enough>
  Axes take_run(Axes& axes, const Enough& enough, bool with_broadcasts = true) const {
    Axes run;
    std::optional<std::size_t> inner;
    Expr extent = 1;
    for (; !axes.empty(); axes.pop_back()) {
      const std::size_t axis = axes.back();
      if (!is_unit(axis)) {
        if (inner && (enough(arith::simplify(extent)) || !continues(axis, *inner, with_broadcasts)))
          break;
        inner = axis;
        extent = extent * sizes_[axis];
      }
      run.insert(run.begin(), axis);
    }
    return run;
  }

 private:
  struct Access {
    bool is_broadcast = false;
    std::vector<std::optional<Polynomial>> strides;
  };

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
    const bool is_broadcast = fusion_.members.size() > 1 && role_of(*member.node) == Along::maps &&
                              std::ssize(shape) < member.tensor.rank();
    auto& strides = accesses_.emplace_back(Access{is_broadcast}).strides;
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

  bool continues(std::size_t outer, std::size_t inner, bool with_broadcasts) const {
    const auto runs_on = [&](const Access& access) {
      const auto& strides = access.strides;
      return (access.is_broadcast && !with_broadcasts) ||
             (strides[outer] && strides[inner] &&
              is(*strides[outer] - *strides[inner] * Polynomial::of(sizes_[inner]), 0));
    };
    // Groups of a run-time size use their axes in range checks, which the variant's facts remove.
    return !fusion_.ragged && std::ranges::all_of(accesses_, runs_on) &&
           (fusion_.groups || (!is_computed_with(outer) && !is_computed_with(inner)));
  }

  const Fusion& fusion_;
  Shape sizes_;
  std::vector<Access> accesses_;
};

// A GPU's vectors are only for global memory.
DType widest_type(const Fusion& fusion, bool gpu) {
  DType widest = u8;
  const auto note = [&](DType type) {
    if (type.bits > widest.bits) widest = type;
  };
  for (const Member& member : fusion.members) {
    if (!member.is_whole()) continue;
    const bool is_stored = &member == &fusion.root() || member.node->output;
    if (role_of(*member.node) != Along::reduces && (is_stored || !gpu)) {
      std::ranges::for_each(member.node->key->types, note);
    }
    for (const Expr& read : scheduling::reads_of(member.node->definition)) {
      const bool is_whole = read->args.size() + (fusion.groups ? 1 : 0) >= fusion.sizes.size();
      const bool is_guest = fusion.has_stage(tensor::tensor_of(read).definition());
      if (gpu && fusion.has_rows() ? is_whole && !is_guest : is_whole || !read->type.is_integer()) {
        note(read->type);
      }
    }
  }
  return widest;
}

}  // namespace

LoopOrder::LoopOrder(const Fusion& fusion, const Target& target)
    : type(widest_type(fusion, target.is_gpu())), fusion_(fusion) {
  const Shape& sizes = fusion.sizes;
  const Strides strides(fusion, target.is_batch_invariant());
  const std::int64_t lanes = std::max(target.vector_bytes() / type.bytes(), 1);
  Axes between;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    (fusion.along[axis] ? major_ : between).push_back(axis);
  }
  const auto extent = [&](const Axes& axes) {
    arith::Facts facts;
    if (fusion.groups) facts.assume(fusion.groups->whole >= 0);
    Expr product = 1;
    for (const std::size_t axis : axes) {
      if (sizes[axis]->op == ir::Op::variable) facts.assume(sizes[axis] >= 0);
      product = product * max(sizes[axis], 0);
    }
    return arith::simplify(product, facts);
  };
  rows = extent(between);
  length = extent(major_);

  // The part of a guest that a tile needs must be a box.
  const bool alone = fusion.members.size() == 1;
  const auto never = [](const Expr&) { return false; };
  along_ = strides.take_run(major_, never, /*with_broadcasts=*/false);
  Axes rest = along_;
  const Axes map_run = strides.take_run(rest, never);
  // A GPU's stages pass their elements on in registers, and so must all be tiled alike.
  map_along_ = target.is_gpu() ? along_ : map_run;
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
  map_stretch = extent(map_run);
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
  const auto vectorised = last_axis(contiguous);
  is_irregular = vectorised && strides.is_irregular(*vectorised);
}

std::optional<std::size_t> LoopOrder::lone_axis(const Axes& axes) const {
  const auto is_long = [&](std::size_t axis) { return fusion_.sizes[axis].constant() != 1; };
  if (std::ranges::count_if(axes, is_long) != 1) return std::nullopt;
  return *std::ranges::find_if(axes, is_long);
}

std::optional<std::size_t> LoopOrder::lone_axis_along() const {
  return major_.empty() ? lone_axis(along_) : std::nullopt;
}

std::optional<std::size_t> LoopOrder::last_axis(bool along) const {
  for (const std::size_t axis : std::views::reverse(along ? along_ : across_)) {
    if (fusion_.sizes[axis].constant() != 1) return axis;
  }
  return std::nullopt;
}

RowLoops LoopOrder::loops_of(Stage stage, const Member& member) const {
  std::vector<Axes> groups = outer_;
  const bool maps = member.node != nullptr && role_of(*member.node) == Along::maps;
  const Axes& along = maps ? map_along_ : along_;
  Axes major = major_;
  major.insert(major.end(), along_.begin(), along_.end() - std::ssize(along));
  groups.insert(groups.end(), {across_, major, along});
  std::vector<Var> own = member.axes;
  if (const auto& split = fusion_.groups; split && &member == &fusion_.root()) {
    std::ranges::copy(stage.divide(split->axis, split->count), &own[split->outer]);
  }
  std::vector<std::vector<Var>> axes;
  std::vector<Var> order;
  for (const Axes& group : groups) {
    axes.emplace_back();
    for (const std::size_t axis : group) {
      if (!own[axis].defined()) continue;
      axes.back().push_back(own[axis]);
      order.push_back(own[axis]);
    }
  }
  stage.reorder(order);
  std::vector<Var> loops;
  for (const std::vector<Var>& group : axes) {
    loops.push_back(group.empty() ? Var() : stage.fuse(group));
  }
  const auto inner = loops.end() - 3;
  RowLoops result{{loops.begin(), inner}, inner[0], inner[1], inner[2]};
  std::erase_if(result.outer, [](const Var& loop) { return !loop.defined(); });
  return result;
}

}  // namespace warpfold::ops
