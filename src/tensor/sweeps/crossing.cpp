#include "tensor/sweeps/crossing.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "arith/simplify.h"
#include "tensor/shapes.h"

namespace warpfold::tensor {
namespace {

bool is_one_wide_sum(const Sweep& sweep) {
  return !sweep.peak && sweep.wide_sum() != nullptr && sweep.crossing.empty();
}

const ReduceAxis* find_axis(const std::vector<ReduceAxis>& axes, const Expr& index) {
  const auto found = std::ranges::find_if(
      axes, [&](const ReduceAxis& axis) { return ir::equal(axis.var, index); });
  return found == axes.end() ? nullptr : &*found;
}

// Writes the formulas of one sweep, the guest, over the axes of another.
class Translation {
 public:
  Translation(const Sweep& host, const Sweep& guest) : host_(host), guest_(guest) {
    axes_ = guest.batch;
    axes_.insert(axes_.end(), guest.parts.begin(), guest.parts.end());
    axes_.insert(axes_.end(), {guest.row, guest.key});
    for (const ReduceAxis& axis : axes_) {
      if (ir::is_constant(axis.extent, 1)) values_[axis.var] = 0;
    }
    for (const ReduceAxis& axis : host.batch) {
      if (ir::is_constant(axis.extent, 1)) single_[axis.var] = places_[axis.var] = 0;
    }
  }

  std::optional<Sweep::CrossSum> run() {
    if (!match_axes() || !match_products() || !have_one_mask()) return std::nullopt;
    const Sweep::Sum& sum = *guest_.wide_sum();
    const Expr is_read = seen_by_some_row(guest_.mask, guest_.key, guest_.row);
    const Expr value = ir::is_true(is_read) ? sum.value : select(is_read, sum.value, 0);
    const ReduceAxis column{Var("column"), 0, guest_.column.extent};
    values_[guest_.column.var] = column.var;
    Sweep::CrossSum cross{{sum.symbol, translated(sum.weight), false, translated(value)},
                          column,
                          guest_.parts,
                          guest_.members[0]};
    cross.member.place.clear();
    for (const ReduceAxis& axis : host_.batch) cross.member.place.push_back(places_.at(axis.var));
    cross.member.place.insert(cross.member.place.end(), {guest_.row.var, guest_.column.var});
    return cross;
  }

 private:
  Expr translated(const Expr& e) const {
    const auto whole = [&](const Expr& node) {
      const auto found = joined_.find(node);
      return found != joined_.end() ? found->second : node;
    };
    return ir::rewrite(ir::substitute(e, values_), whole);
  }
  // These two can be compared.
  Expr of_host(const Expr& e) const { return arith::simplify(ir::substitute(e, single_)); }
  Expr of_guest(const Expr& e) const { return arith::simplify(translated(e)); }

  // Whether `index` takes each value of the host's axis once: as one axis, or as two joined.
  bool match(const ReduceAxis& axis, const Expr& index) {
    if (const ReduceAxis* own = find_axis(axes_, index)) {
      return same_size(own->extent, axis.extent) && values_.emplace(index, axis.var).second;
    }
    for (const ReduceAxis& outer : axes_) {
      for (const ReduceAxis& inner : axes_) {
        if (!inner.extent.constant() || !same_size(outer.extent * inner.extent, axis.extent) ||
            !arith::proves(index == outer.var * inner.extent + inner.var, {})) {
          continue;
        }
        const bool are_new = values_.emplace(outer.var, axis.var / inner.extent).second &&
                             values_.emplace(inner.var, axis.var % inner.extent).second;
        joined_[ir::substitute(index, values_)] = axis.var;
        return are_new;
      }
    }
    return false;
  }

  // The axes correspond where both read one product.
  bool match_axes() {
    const Expr& theirs = guest_.products[0].read;
    const auto own = std::ranges::find(host_.products, tensor_of(theirs),
                                       [](const Sweep::Product& p) { return tensor_of(p.read); });
    if (own == host_.products.end()) return false;
    std::vector<ReduceAxis> axes = host_.batch;
    axes.insert(axes.end(), {host_.row, host_.key});
    for (std::size_t d = 0; d < theirs->args.size(); ++d) {
      const ReduceAxis* axis = find_axis(axes, own->read->args[d]);
      if (axis == nullptr || places_.contains(axis->var)) continue;
      if (!match(*axis, theirs->args[d])) return false;
      places_[axis->var] = theirs->args[d];
    }
    const auto has_value = [&](const ReduceAxis& axis) { return values_.contains(axis.var); };
    return places_.size() == axes.size() && std::ranges::all_of(axes_, has_value) &&
           ir::equal(places_.at(host_.row.var), guest_.key.var) &&
           ir::equal(places_.at(host_.key.var), guest_.row.var);
  }

  bool match_products() {
    return std::ranges::all_of(guest_.products, [&](const Sweep::Product& theirs) {
      const auto own = std::ranges::find_if(host_.products, [&](const Sweep::Product& p) {
        return ir::equal(of_host(p.read), of_guest(theirs.read));
      });
      return own != host_.products.end() && values_.emplace(theirs.symbol, own->symbol).second;
    });
  }

  bool have_one_mask() const {
    ir::ExprSet own;
    ir::ExprSet theirs;
    for (const Expr& e : host_.mask) own.insert(of_host(e));
    for (const Expr& e : guest_.mask) theirs.insert(of_guest(e));
    return own.size() == theirs.size() &&
           std::ranges::all_of(own, [&](const Expr& e) { return theirs.contains(e); });
  }

  const Sweep& host_;
  const Sweep& guest_;
  std::vector<ReduceAxis> axes_;  // The guest's, but for its column.
  ir::ExprMap<Expr> values_;      // Of the guest's axes and products.
  ir::ExprMap<Expr> joined_;      // Of its indices that join two axes.
  ir::ExprMap<Expr> single_;      // Zero, for the host's axes of size 1.
  ir::ExprMap<Expr> places_;      // The guest's index for each of the host's axes.
};

// The positions of the other sweeps that one must wait for.
std::set<std::size_t> awaited(const Sweep& sweep, const std::vector<Sweep>& sweeps) {
  const auto sources = dependencies({{sweep.members[0].stage, 0}});
  std::set<std::size_t> positions;
  for (std::size_t i = 0; i < sweeps.size(); ++i) {
    for (const Sweep::Member& member : sweeps[i].members) {
      if (&sweeps[i] != &sweep && std::ranges::count(sources, member.stage) > 0)
        positions.insert(i);
    }
  }
  return positions;
}

}  // namespace

void cross_sweeps(std::vector<Sweep>& sweeps, const std::function<bool(const Sweep&)>& is_wanted) {
  if (std::ranges::count_if(sweeps, is_one_wide_sum) < 2) return;
  // Only sweeps that wait for the same ones are joined, so no two kernels can wait for each other.
  std::vector<std::set<std::size_t>> waits;
  for (const Sweep& sweep : sweeps) waits.push_back(awaited(sweep, sweeps));

  struct Plan {
    std::size_t host = 0;
    Sweep sweep;
    std::vector<std::size_t> guests;
  };
  std::vector<Plan> plans;
  for (std::size_t host = 0; host < sweeps.size(); ++host) {
    if (!is_one_wide_sum(sweeps[host]) || !sweeps[host].parts.empty()) continue;
    Plan plan{host, sweeps[host]};
    for (std::size_t i = 0; i < sweeps.size(); ++i) {
      if (i == host || !is_one_wide_sum(sweeps[i]) || waits[i] != waits[host]) continue;
      if (auto cross = Translation(sweeps[host], sweeps[i]).run()) {
        plan.sweep.crossing.push_back(std::move(*cross));
        plan.guests.push_back(i);
      }
    }
    if (!plan.guests.empty()) plans.push_back(std::move(plan));
  }

  // Of two that save as much, the one with fewer keys has less to keep in memory.
  std::ranges::sort(plans, {}, [](const Plan& p) {
    const auto keys = p.sweep.key.extent.constant();
    return std::tuple(-std::ssize(p.guests), !keys, keys, p.host);
  });
  std::set<std::size_t> taken;
  std::set<std::size_t, std::greater<>> guests;
  for (Plan& plan : plans) {
    const auto is_taken = [&](std::size_t i) { return taken.contains(i); };
    if (is_taken(plan.host) || std::ranges::any_of(plan.guests, is_taken) || !is_wanted(plan.sweep))
      continue;
    taken.insert(plan.host);
    taken.insert(plan.guests.begin(), plan.guests.end());
    guests.insert(plan.guests.begin(), plan.guests.end());
    sweeps[plan.host] = std::move(plan.sweep);
  }
  for (const std::size_t i : guests) sweeps.erase(sweeps.begin() + static_cast<std::ptrdiff_t>(i));
}

}  // namespace warpfold::tensor
