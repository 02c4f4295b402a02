#include "tensor/sweeps/slices.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "tensor/index.h"
#include "tensor/reads.h"

namespace warpfold::tensor {
namespace {

using Key = std::shared_ptr<const Definition>;

// Each slice has kernels of its own, so more would be slow to compile.
constexpr std::int64_t most_slices = 8;
// A slice is a whole number of a product's tiles, and at least two.
constexpr std::int64_t tile = 128;
constexpr std::int64_t shortest_axis = most_slices * 2 * tile;
// What a run-time size counts as.
constexpr std::int64_t likely_size = 4096;

double likely_count(const Shape& shape) {
  double count = 1;
  for (const Expr& size : shape)
    count *= static_cast<double>(size.constant().value_or(likely_size));
  return count;
}

// The axes of a sum, and of its reduction, that are worth cutting.
std::vector<ReduceAxis> long_axes(const Definition& sum) {
  std::vector<ReduceAxis> axes = sum.reduction->axes;
  for (std::size_t d = 0; d < sum.axes.size(); ++d) axes.push_back({sum.axes[d], 0, sum.shape[d]});
  std::erase_if(axes, [](const ReduceAxis& axis) {
    return !ir::is_constant(axis.begin, 0) || axis.extent.constant().value_or(0) < shortest_axis;
  });
  return axes;
}

// One axis, as each stage knows it.
struct Cut {
  // Adds the large stages that `stage` depends on. False unless each is read at just `axis` along
  // one dimension, which is the same for all its readers.
  bool follow(const Definition& stage, const Var& axis, const std::set<Key>& large) {
    for (const Expr& read : reads_of(stage)) {
      const Key source = tensor_of(read).definition();
      if (!large.contains(source)) continue;
      const auto moves = [&](const Expr& index) { return ir::uses(index, axis); };
      const auto place = std::ranges::find_if(read->args, moves);
      if (std::ranges::count_if(read->args, moves) != 1 || !ir::equal(*place, axis)) return false;
      const auto d = static_cast<int>(place - read->args.begin());
      const auto [known, is_new] = dimensions.emplace(source, d);
      if (known->second != d || source->shape[d].constant() != length) return false;
      if (is_new && !follow(*source, source->axes[d], large)) return false;
    }
    return true;
  }

  bool add(const Definition& sum, const ReduceAxis& axis, const std::set<Key>& large) {
    Cut longer = *this;
    if (axis.extent.constant() != length || !longer.follow(sum, axis.var, large)) return false;
    *this = std::move(longer);
    axes.push_back(axis.var);
    // One slice's totals are read while the next one's are written.
    if (!ir::is_among(axis.var, sum.axes)) running_totals += 2 * likely_count(sum.shape);
    return true;
  }

  std::int64_t length = 0;
  std::map<Key, int> dimensions;  // Of the large stages.
  std::vector<Var> axes;          // Of the sums.
  double running_totals = 0;      // Elements.
};

std::optional<Cut> choose_cut(const std::vector<Key>& sums, const std::set<Key>& large) {
  std::optional<Cut> best;
  for (const ReduceAxis& first : long_axes(*sums[0])) {
    Cut cut{*first.extent.constant()};
    const auto joins = [&](const Key& sum) {
      return std::ranges::any_of(
          long_axes(*sum), [&](const ReduceAxis& axis) { return cut.add(*sum, axis, large); });
    };
    if (!cut.add(*sums[0], first, large) || !std::ranges::all_of(sums | std::views::drop(1), joins))
      continue;
    const auto dwarfs_totals = [&](const Key& stage) {
      return likely_count(stage->shape) >= 2 * cut.running_totals;
    };
    if (std::ranges::any_of(std::views::keys(cut.dimensions), dwarfs_totals) &&
        (!best || cut.running_totals < best->running_totals)) {
      best = std::move(cut);
    }
  }
  return best;
}

// Copies of stages for one run of the axis.
class Slice {
 public:
  Slice(const Cut& cut, std::int64_t begin, std::int64_t length)
      : cut_(cut), begin_(begin), length_(length) {}

  Definition copy_of(Definition stage, const Var& axis) {
    update_exprs(stage, [&](const Expr& e) { return ir::substitute(e, {{axis, axis + begin_}}); });
    replace_reads(stage, nullptr, [&](const Expr& read) {
      const Tensor source = tensor_of(read);
      const auto d = cut_.dimensions.find(source.definition());
      if (d == cut_.dimensions.end()) return read;
      return Tensor(shared_copy(d->first, d->second),
                    source.component())(replaced(read->args, d->second, axis));
    });
    for (std::size_t d = 0; d < stage.axes.size(); ++d) {
      if (ir::equal(stage.axes[d], axis)) stage.shape[d] = length_;
    }
    if (!stage.reduction) return stage;
    for (ReduceAxis& own : stage.reduction->axes) {
      if (ir::equal(own.var, axis)) own.extent = length_;
    }
    return stage;
  }

 private:
  Key shared_copy(const Key& stage, int d) {
    if (!copies_.contains(stage))
      copies_.emplace(stage, stage_of(copy_of(*stage, stage->axes[d])).definition());
    return copies_.at(stage);
  }

  const Cut& cut_;
  std::int64_t begin_;
  std::int64_t length_;
  std::map<Key, Key> copies_;
};

// Adds the sum of the earlier slices, if any. Only the last slice goes through the stage's body.
Tensor running_total(Definition sum, const std::vector<Tensor>& earlier, bool is_last) {
  const Var own = sum.reduction->results[0];
  const Expr total =
      earlier.empty() ? Expr(own) : earlier.back()({sum.axes.begin(), sum.axes.end()}) + own;
  if (is_last) {
    sum.body = ir::substitute_all(sum.body, {{own, total}});
  } else {
    sum.name += "_so_far";
    sum.types = {total->type};
    sum.body = {total};
  }
  return stage_of(std::move(sum));
}

Tensor concatenation(const Definition& whole, const Var& axis, const std::vector<Tensor>& parts,
                     std::int64_t length) {
  const Index own(whole.axes.begin(), whole.axes.end());
  Expr value;
  for (std::int64_t i = std::ssize(parts); i-- > 0;) {
    const Expr element = parts[i](ir::substitute_all(own, {{axis, axis - i * length}}));
    value = value.defined() ? select(axis < (i + 1) * length, element, value) : element;
  }
  return stage_of({whole.name, whole.shape, whole.types, whole.axes, std::nullopt, {value}});
}

}  // namespace

std::optional<Slices> in_slices(const std::vector<Key>& sums, const std::set<Key>& large) {
  const auto is_simple = [&](const Key& sum) {
    const auto is_large = [&](const Expr& e) { return large.contains(tensor_of(e).definition()); };
    return sum->body.size() == 1 && std::ranges::none_of(reads_of({.body = sum->body}), is_large);
  };
  const std::optional<Cut> cut =
      std::ranges::all_of(sums, is_simple) ? choose_cut(sums, large) : std::nullopt;
  if (!cut) return std::nullopt;

  const std::int64_t length = ((cut->length - 1) / (most_slices * tile) + 1) * tile;
  Slices slices;
  std::vector<std::vector<Tensor>> parts(sums.size());
  for (std::int64_t begin = 0; begin < cut->length; begin += length) {
    Slice slice(*cut, begin, std::min(length, cut->length - begin));
    const bool is_last = begin + length >= cut->length;
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const Var& axis = cut->axes[i];
      const bool adds = !ir::is_among(axis, sums[i]->axes);
      Definition own = slice.copy_of(*sums[i], axis);
      const Tensor part =
          adds ? running_total(std::move(own), parts[i], is_last) : stage_of(std::move(own));
      parts[i].push_back(part);
      if (!adds || !is_last) slices.parts.push_back(part);
      if (!is_last) continue;
      slices.formulas.emplace_back(Tensor(sums[i], 0),
                                   adds ? part : concatenation(*sums[i], axis, parts[i], length));
    }
  }
  return slices;
}

}  // namespace warpfold::tensor
