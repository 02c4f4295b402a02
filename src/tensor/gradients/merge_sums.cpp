#include "tensor/gradients/merge_sums.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "arith/simplify.h"
#include "tensor/gradients/builder.h"
#include "tensor/reads.h"

namespace warpfold::tensor::autodiff {
namespace {

using Key = std::shared_ptr<const Definition>;

// Each sum holds accumulators in registers.
constexpr std::size_t most_merged_sums = 4;

// A stage that is being rewritten, and the one whose readers are to read it.
struct Draft {
  Key key;
  Definition definition;
  bool is_given = false;  // It is then replaced only where that saves a pass.
};

// The stage's own axes, and then those of its reduction.
Axes all_axes(const Definition& stage) {
  Axes axes = axes_of(stage);
  for (const ReduceAxis& axis : stage.reduction->axes) axes.push_back({axis.var, axis.extent});
  return axes;
}

bool is_plain_sum(const Definition& stage) {
  return reduces_a_box(stage) && stage.reduction->initial.empty() && stage.body.size() == 1 &&
         stage.reduction->values.size() == 1 && stage.reduction->values[0]->type.is_float() &&
         stage.reduction->combiner->single_op(0) == ir::Op::add &&
         std::ranges::all_of(stage.reduction->axes,
                             [](const ReduceAxis& axis) { return axis.begin.constant() == 0; });
}

// A product keeps its own stage, to be tiled as one.
bool can_merge(const Definition& stage) {
  return is_plain_sum(stage) &&
         !is_product(times(Term(), stage.reduction->values[0]), all_axes(stage));
}

// The stages that the gradients add. With them go the given sums and the maps of those alone, such
// as a row's variance and its gain, which are cheap to compute a second time.
std::vector<Key> stages_to_rewrite(const std::vector<Tensor>& gradients,
                                   const std::set<const Definition*>& given) {
  std::vector<Key> stages;
  std::set<Key> taken;
  for (const Key& stage : dependencies(gradients)) {
    const auto follows = [&](const Expr& read) {
      const Key source = tensor_of(read).definition();
      return taken.contains(source) && arith::same_shape(source->shape, stage->shape);
    };
    const bool is_map = !stage->is_input() && !stage->reduction;
    if (!given.contains(stage.get()) || can_merge(*stage) ||
        (is_map && std::ranges::all_of(reads_of(*stage), follows))) {
      stages.push_back(stage);
      taken.insert(stage);
    }
  }
  return stages;
}

// Moves into an elementwise stage the sum that it reads, if that computes no element twice.
void absorb(Definition& stage, const Expr& read) {
  const Definition& sum = *tensor_of(read).definition();
  const Axes axes = axes_of(stage);
  if (read->args.size() != axes.size() || !is_safe(read, facts_of(axes))) return;
  for (std::size_t d = 0; d < axes.size(); ++d) {
    if (!arith::simplify(read->args[d] - axes[d].var).constant()) return;
  }
  Definition moved = sum;
  const ir::ExprMap<Expr> there = ir::zipped(sum.axes, read->args);
  update_exprs(moved, [&](const Expr& e) { return ir::substitute(e, there); });
  replace_reads(stage, tensor_of(read).definition(), [&](const Expr&) { return moved.body[0]; });
  stage.reduction = moved.reduction;
}

// `other` over the axes of `first`, if both are sums that pass over the same points.
std::optional<Definition> aligned(Definition other, const Definition& first) {
  const Axes own = all_axes(other);
  const Axes wanted = all_axes(first);
  if (other.axes.size() != first.axes.size() ||
      !arith::same_shape(shape_of(own), shape_of(wanted))) {
    return std::nullopt;
  }
  ir::ExprMap<Expr> renamed;
  for (std::size_t d = 0; d < own.size(); ++d) renamed[own[d].var] = wanted[d].var;
  update_exprs(other, [&](const Expr& e) { return ir::substitute(e, renamed); });
  return other;
}

// Whether both read one element of the same tensor at each point.
bool share_a_stream(const Definition& a, const Definition& b) {
  const Axes axes = all_axes(a);
  const std::vector<Expr> others = reads_of(b);
  return std::ranges::any_of(reads_of(a), [&](const Expr& read) {
    return read->args.size() >= axes.size() &&
           std::ranges::any_of(others, std::bind_front(ir::ExprEqual(), read));
  });
}

void append(Definition& sums, const Definition& other) {
  Reduction& reduction = *sums.reduction;
  reduction.values.push_back(other.reduction->values[0]);
  reduction.results.push_back(other.reduction->results[0]);
  sums.body.push_back(other.body[0]);
  sums.types.push_back(other.types[0]);
  Tuple zeros;
  for (const Expr& value : reduction.values) zeros.push_back(ir::constant(value->type, 0));
  const auto add = [](Tuple a, const Tuple& b) {
    for (std::size_t i = 0; i < a.size(); ++i) a[i] = a[i] + b[i];
    return a;
  };
  reduction.combiner = Reducer(zeros, add, Symmetry::bitwise).combiner();
}

class Merger {
 public:
  // They must not depend on each other.
  void add_reductions(std::vector<Draft> drafts) {
    for (Draft& draft : drafts) redirect(draft.definition);
    for (Draft& draft : drafts) {
      if (!draft.key || draft.is_given) continue;
      std::vector<Key> keys{std::exchange(draft.key, nullptr)};
      if (can_merge(draft.definition)) {
        while (keys.size() < most_merged_sums && take_one(draft.definition, drafts, keys)) {
        }
      }
      const Key stage = stage_of(std::move(draft.definition)).definition();
      for (int i = 0; i < std::ssize(keys); ++i) replacements_[keys[i]] = {stage, i};
    }
  }

  void add_map(Draft draft) {
    const auto is_replaced = [&](const Expr& read) {
      return replacements_.contains(tensor_of(read).definition());
    };
    if (draft.is_given && std::ranges::none_of(reads_of(draft.definition), is_replaced)) return;
    redirect(draft.definition);
    replacements_[draft.key] = stage_of(std::move(draft.definition));
  }

  Tensor replacement(const Tensor& tensor) const {
    const auto found = replacements_.find(tensor.definition());
    if (found == replacements_.end()) return tensor;
    return {found->second.definition(), found->second.component() + tensor.component()};
  }

 private:
  static bool take_one(Definition& sums, std::vector<Draft>& drafts, std::vector<Key>& keys) {
    for (Draft& draft : drafts) {
      if (!draft.key || !can_merge(draft.definition)) continue;
      const std::optional<Definition> other = aligned(draft.definition, sums);
      if (!other || !share_a_stream(sums, *other)) continue;
      append(sums, *other);
      keys.push_back(std::exchange(draft.key, nullptr));
      return true;
    }
    return false;
  }

  void redirect(Definition& stage) const {
    replace_reads(stage, nullptr,
                  [&](const Expr& read) { return replacement(tensor_of(read))(read->args); });
  }

  std::map<Key, Tensor> replacements_;
};

}  // namespace

std::vector<Tensor> merge_sums(const std::vector<Tensor>& gradients,
                               const std::set<const Definition*>& given) {
  const std::vector<Key> stages = stages_to_rewrite(gradients, given);
  std::map<Key, int> reads;
  for (const Key& stage : stages) {
    for (const Expr& read : reads_of(*stage)) ++reads[tensor_of(read).definition()];
  }
  const auto is_absorbable = [&](const Expr& read) {
    const Key source = tensor_of(read).definition();
    return !given.contains(source.get()) && reads[source] == 1 && is_plain_sum(*source);
  };

  // A stage's level is the most reductions and gradients on a path from it, not counting itself. So
  // the reductions of one level do not depend on each other.
  std::map<Key, int> level_of;
  for (const Tensor& gradient : gradients) level_of[gradient.definition()] = 0;
  std::map<int, std::vector<Draft>, std::greater<>> levels;
  for (const Key& key : std::views::reverse(stages)) {
    if (!level_of.contains(key)) continue;  // No draft reads it.
    Definition stage = *key;
    const std::vector<Expr> own = reads_of(stage);
    const bool is_gradient = !reads.contains(key);
    if (is_gradient && std::ranges::count_if(own, is_absorbable) == 1) {
      absorb(stage, *std::ranges::find_if(own, is_absorbable));
    }
    const int level = level_of[key];
    for (const Expr& read : reads_of(stage)) {
      int& below = level_of[tensor_of(read).definition()];
      below = std::max(below, level + (stage.reduction || is_gradient ? 1 : 0));
    }
    levels[level].push_back({key, std::move(stage), given.contains(key.get())});
  }

  Merger merger;
  for (auto& [level, drafts] : levels) {
    std::vector<Draft> reductions;
    std::vector<Draft> maps;
    for (Draft& draft : std::views::reverse(drafts)) {
      (draft.definition.reduction ? reductions : maps).push_back(std::move(draft));
    }
    merger.add_reductions(std::move(reductions));
    for (Draft& draft : maps) merger.add_map(std::move(draft));
  }
  std::vector<Tensor> merged;
  for (const Tensor& gradient : gradients) merged.push_back(merger.replacement(gradient));
  return merged;
}

}  // namespace warpfold::tensor::autodiff
