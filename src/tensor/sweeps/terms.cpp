#include "tensor/sweeps/terms.h"

#include <algorithm>
#include <limits>

#include "ir/matrix_unit.h"
#include "ir/typing.h"
#include "tensor/shapes.h"

namespace warpfold::tensor {
namespace {

using ir::Op;
using Renaming = ir::ExprMap<Expr>;

// More would crowd a GPU's registers.
constexpr std::size_t most_sums = 4;

bool is_read_among(const Expr& e, const StageSet& stages) {
  return e->op == Op::read && stages.contains(tensor_of(e).definition());
}

std::vector<Expr> reads_among(const Expr& term, const StageSet& stages) {
  std::vector<Expr> reads;
  ir::visit(term, [&](const Expr& e) {
    if (is_read_among(e, stages)) reads.push_back(e);
  });
  return reads;
}

bool depends_on(const Expr& e, const std::vector<Sweep::Member>& members) {
  std::vector<Tensor> sources;
  ir::visit(e, [&](const Expr& node) {
    if (node->op == Op::read) sources.push_back(tensor_of(node));
  });
  return std::ranges::any_of(dependencies(sources), [&](const auto& stage) {
    return std::ranges::count(members, stage, &Sweep::Member::stage) > 0;
  });
}

bool is_exponential(const Expr& e) { return e->op == Op::exp || e->op == Op::fast_exp; }
bool converts_floats(const Expr& e) { return e->op == Op::cast && e->args[0]->type.is_float(); }
Expr without_widening(const Expr& e) { return converts_floats(e) ? ir::unwidened(e) : e; }

std::int64_t length_of(const ReduceAxis& axis) {
  return axis.extent.constant().value_or(std::numeric_limits<std::int64_t>::max());
}

// The two factors of a read of a product, with the one that uses `key` on the right.
std::optional<Sweep::Product> product_of(const Expr& read, const Var& key) {
  const Definition& stage = *tensor_of(read).definition();
  const Expr term = ir::substitute(stage.reduction->values[0], ir::zipped(stage.axes, read->args));
  Sweep::Product product{Var("product", term->type), stage.reduction->axes[0], term->args[0],
                         term->args[1], read};
  if (ir::uses(product.left, key)) std::swap(product.left, product.right);
  if (ir::uses(product.left, key) || !ir::uses(product.right, key)) return std::nullopt;
  return product;
}

// Writes symbols for the products in `e`, and adds those that are new. Undefined if one cannot be
// computed for a tile of rows and keys.
Expr with_symbols(const Expr& e, const StageSet& products, Sweep& sweep) {
  bool fits = true;
  const Expr result = ir::rewrite(e, [&](const Expr& node) -> Expr {
    if (!is_read_among(node, products)) return node;
    const auto product = product_of(node, sweep.key.var);
    fits = fits && product && product->symbol->type == sweep.type &&
           !ir::uses(product->right, sweep.row.var) && !ir::uses(node, sweep.column.var);
    if (!fits) return node;
    const auto known = std::ranges::find_if(sweep.products, [&](const Sweep::Product& other) {
      return ir::equal(other.left, product->left) && ir::equal(other.right, product->right);
    });
    return (known != sweep.products.end() ? *known : sweep.products.emplace_back(*product)).symbol;
  });
  return fits ? result : Expr();
}

// A range of keys that differs from row to row is a mask over all the keys that a product has.
bool set_keys(Sweep& sweep, const ReduceAxis& axis, const std::vector<Expr>& reads) {
  for (const Expr& read : reads) {
    for (std::size_t d = 0; d < read->args.size(); ++d) {
      if (!ir::equal(read->args[d], axis.var)) continue;
      const Expr& size = tensor_of(read).shape()[d];
      const auto last = axis.extent.constant();
      sweep.key = {axis.var, 0, size};
      if (!ir::is_constant(axis.begin, 0)) sweep.mask.push_back(axis.begin <= axis.var);
      if (!same_size(axis.begin + axis.extent, size))
        sweep.mask.push_back(axis.var < axis.begin + axis.extent);
      // A range that may run past the product is an error for the plain form to report.
      return sweep.mask.empty() || !last || !size.constant() || *last <= *size.constant();
    }
  }
  return false;
}

// A term as `outer * (the product of factors)`, or zero unless `guard` and `outer_guard` hold.
struct Factors {
  // Takes `e` apart wherever `opens`, and moves out the parts that are `outside`.
  void add(const Expr& e) {
    if (is_outside(e)) {
      outer = outer * cast(outer->type, e);
    } else if (!opens(e) || !take_apart(e)) {
      inner.push_back(cast(outer->type, e));
    }
  }

  bool take_apart(const Expr& e) {
    const auto guarded = as_guarded(e);
    if (e->op == Op::mul) {
      add(e->args[0]);
    } else if (converts_floats(e)) {
      rounds = rounds || ir::is_half(e->args[0]->type);
    } else if (e->op == Op::neg) {
      outer = -outer;
    } else if (e->op == Op::div && is_outside(e->args[1])) {
      outer = outer / cast(outer->type, e->args[1]);
    } else if (guarded && is_outside(e->args[0])) {
      outer_guard.insert(outer_guard.end(), guarded->second.begin(), guarded->second.end());
    } else if (guarded && includes(mask, guarded->second)) {
      guard.insert(guard.end(), guarded->second.begin(), guarded->second.end());
      if (ir::uses(e, column)) value_guard = guard;
    } else {
      return false;
    }
    add(guarded ? guarded->first : e->args[e->op == Op::mul ? 1 : 0]);
    return true;
  }

  // The product of the factors that use the column, or that do not. Undefined if there is none.
  Expr product(bool of_value) const {
    Expr all;
    for (const Expr& factor : inner) {
      if (ir::uses(factor, column) == of_value) all = all.defined() ? all * factor : factor;
    }
    return all;
  }

  Expr result() const {
    return outer_guard.empty() ? outer : select(all_of(outer_guard), outer, 0);
  }

  Expr outer;  // It starts as the sum of the rest.
  Var column;
  Mask mask;
  std::function<bool(const Expr&)> is_outside;
  std::function<bool(const Expr&)> opens;
  std::vector<Expr> inner;
  Mask guard;
  Mask value_guard;
  Mask outer_guard;
  bool rounds = false;
};

bool uses_row(const Sweep& sweep, const Mask& mask) {
  return std::ranges::any_of(mask, [&](const Expr& e) { return ir::uses(e, sweep.row.var); });
}

// Adds the sum of the factors, which are over the sweep's axes.
bool add_sum(Sweep& sweep, Sweep::Sum sum, const Factors& factors, const Mask& range,
             const StageSet& products) {
  const Expr weight = factors.product(false);
  sum.value = factors.product(true);
  if (weight.defined()) {
    sum.weight = with_symbols(assuming(weight, sweep.mask), products, sweep);
    if (!sum.weight.defined()) return false;
  }
  if (sum.value.defined()) {
    if (sweep.wide_sum() != nullptr || !reads_among(sum.value, products).empty() ||
        ir::uses(sum.value, sweep.row.var)) {
      return false;
    }
    sweep.rounds_weights =
        factors.rounds || (weight.defined() && ir::is_half(ir::unwidened(weight)->type));
    sweep.skips_values = uses_row(sweep, range) || uses_row(sweep, factors.value_guard);
  }
  sweep.sums.push_back(std::move(sum));
  return true;
}

// Chooses the key, the column and the row, and makes the reader's other axes the batch.
bool choose_axes(Sweep& sweep, const ProductReader& reader, const std::vector<Expr>& reads) {
  const Definition& stage = *reader.stage;
  sweep.parts = stage.reduction->axes;
  auto key = sweep.parts.end();
  for (auto axis = sweep.parts.begin(); axis != sweep.parts.end(); ++axis) {
    const auto splits = [&](const Expr& read) { return product_of(read, axis->var).has_value(); };
    if (std::ranges::all_of(reads, splits) &&
        (key == sweep.parts.end() || length_of(*axis) >= length_of(*key))) {
      key = axis;
    }
  }
  if (key == sweep.parts.end() || !set_keys(sweep, *key, reads)) return false;
  sweep.parts.erase(key);
  const auto is_box = [](const ReduceAxis& axis) {
    return ir::is_constant(axis.begin, 0) && axis.extent.constant();
  };
  if (!std::ranges::all_of(sweep.parts, is_box)) return false;

  for (std::size_t d = 0; d < stage.axes.size(); ++d) {
    const ReduceAxis axis{stage.axes[d], 0, stage.shape[d]};
    const auto picks = [&](const Expr& read) { return ir::uses(read, axis.var); };
    const auto picks_keys = [&](const Expr& read) {
      return ir::uses(product_of(read, sweep.key.var)->right, axis.var);
    };
    if (std::ranges::none_of(reads, picks)) {
      if (ir::uses(reader.term, axis.var)) sweep.column = axis;
    } else if (std::ranges::none_of(reads, picks_keys) && length_of(axis) >= length_of(sweep.row)) {
      sweep.row = axis;
    }
  }
  Sweep::Member& member = sweep.members.emplace_back(reader.stage);
  for (std::size_t d = 0; d < stage.axes.size(); ++d) {
    if (ir::is_among(stage.axes[d], {sweep.row.var, sweep.column.var})) continue;
    // Along such an axis, the same elements of a product would be computed again and again.
    const auto moves = [&](const Expr& index) {
      return ir::uses(index, stage.axes[d]) && !ir::contains(index, Op::div) &&
             !ir::contains(index, Op::mod);
    };
    if (stage.shape[d].constant() != 1 && std::ranges::none_of(reads[0]->args, moves)) return false;
    sweep.batch.push_back({stage.axes[d], 0, stage.shape[d]});
    member.place.push_back(stage.axes[d]);
  }
  for (const Var& axis : {sweep.row.var, sweep.column.var})
    member.place.push_back(ir::is_among(axis, stage.axes) ? Expr(axis) : Expr(0));
  return true;
}

// The axes of `sum` for those of `peak`, found where each reads its first product.
std::optional<Renaming> matching_axes(const ProductReader& peak, const ProductReader& sum,
                                      const StageSet& products) {
  const Expr model = reads_among(peak.term, products).at(0);
  const std::vector<Expr> reads = reads_among(sum.term, {tensor_of(model).definition()});
  if (reads.empty()) return std::nullopt;
  const Definition& first = *peak.stage;
  const Definition& second = *sum.stage;
  Renaming axes{{first.reduction->axes[0].var, second.reduction->axes[0].var}};
  for (std::size_t d = 0; d < first.axes.size(); ++d) {
    const auto is_it = [&](const Expr& index) { return ir::equal(index, first.axes[d]); };
    const auto place = std::ranges::find_if(model->args, is_it);
    if (place == model->args.end()) return std::nullopt;
    const Expr& index = reads[0]->args[place - model->args.begin()];
    const auto own = std::ranges::find_if(second.axes, std::bind_front(ir::equal, index));
    if (own == second.axes.end() ||
        !same_size(second.shape[own - second.axes.begin()], first.shape[d])) {
      return std::nullopt;
    }
    axes[first.axes[d]] = index;
  }
  const ReduceAxis& keys = first.reduction->axes[0];
  const ReduceAxis& own = second.reduction->axes[0];
  const bool same_range = same_size(ir::substitute(keys.begin, axes), own.begin) &&
                          same_size(ir::substitute(keys.extent, axes), own.extent);
  return same_range ? std::optional(axes) : std::nullopt;
}

}  // namespace

const Sweep::Sum* Sweep::wide_sum() const {
  const auto found = std::ranges::find_if(sums, [](const Sum& sum) { return sum.value.defined(); });
  return found == sums.end() ? nullptr : &*found;
}

std::optional<Sweep> start_sweep(const ProductReader& reader, const StageSet& products) {
  const std::vector<Expr> reads = reads_among(reader.term, products);
  Sweep sweep;
  if (reads.empty() || !choose_axes(sweep, reader, reads)) return std::nullopt;
  sweep.type = reads[0]->type;
  const Reduction& reduction = *reader.stage->reduction;
  const Op op = reduction.combiner->single_op(0).value_or(Op::call);
  const DType type = reader.term->type;
  const Mask range = sweep.mask;
  for (const Expr& condition :
       op == Op::add ? mask_of_weight(reader.term) : mask_of_score(reader.term)) {
    if (reads_among(condition, products).empty() && !ir::uses(condition, sweep.column.var))
      sweep.mask.push_back(condition);
  }

  if (op == Op::max || op == Op::max_number) {
    const Expr score = with_symbols(assuming(reader.term, sweep.mask), products, sweep);
    if (!score.defined() || !type.is_float() || type.bits > sweep.type.bits ||
        !ir::equal(reduction.combiner->identity[0], lowest(type)) || !sweep.parts.empty() ||
        ir::uses(score, sweep.column.var)) {
      return std::nullopt;
    }
    const Reducer reducer =
        op == Op::max ? Reducer::max(sweep.type) : Reducer::max_number(sweep.type);
    sweep.peak = {Var("peak", sweep.type), cast(sweep.type, score), reducer.combiner()};
    sweep.members[0].result = cast(type, sweep.peak->symbol);
    return sweep;
  }

  if (op != Op::add || type != sweep.type) return std::nullopt;
  const Var sum("sum", type);
  const auto has_column = [&](const Expr& e) { return ir::uses(e, sweep.column.var); };
  const auto is_outside = [&](const Expr& e) {
    const auto varies = [&](const ReduceAxis& axis) { return ir::uses(e, axis.var); };
    return has_column(e) && std::ranges::none_of(reduction.axes, varies);
  };
  const auto opens = [&](const Expr& e) {
    return has_column(e) && !reads_among(e, products).empty();
  };
  Factors factors{sum, sweep.column.var, sweep.mask, is_outside, opens};
  factors.add(reader.term);
  if (!add_sum(sweep, {sum}, factors, range, products)) return std::nullopt;
  sweep.members[0].result = factors.result();
  return sweep;
}

bool join_sweep(Sweep& sweep, const ProductReader& peak, const ProductReader& sum,
                const StageSet& products) {
  const Definition& stage = *sum.stage;
  if (stage.reduction->axes.size() != 1 || stage.reduction->combiner->single_op(0) != Op::add ||
      sum.term->type != sweep.type || sweep.sums.size() >= most_sums) {
    return false;
  }
  const std::optional<Renaming> to_own = matching_axes(peak, sum, products);
  if (!to_own) return false;
  Sweep joined = sweep;
  Sweep::Member member{sum.stage, ir::substitute_all(sweep.members[0].place, *to_own)};
  Renaming to_sweep;
  for (const auto& [theirs, own] : *to_own) to_sweep[own] = theirs;
  for (std::size_t d = 0; d < stage.axes.size(); ++d) {
    if (to_sweep.contains(stage.axes[d])) continue;
    if (!ir::is_constant(member.place.back(), 0) || sweep.wide_sum() != nullptr) return false;
    joined.column = {stage.axes[d], 0, stage.shape[d]};
    member.place.back() = stage.axes[d];
  }

  const Var symbol("sum", sweep.type);
  const auto is_outside = [&](const Expr& e) { return !ir::uses(e, sweep.key.var); };
  const auto opens = [&](const Expr& e) {
    return ir::contains(e, is_exponential) && !reads_among(e, products).empty();
  };
  Factors factors{symbol, joined.column.var, sweep.mask, is_outside, opens};
  factors.add(ir::substitute(sum.term, to_sweep));
  const Expr score = without_widening(assuming(peak.term, sweep.mask));
  const auto found = std::ranges::find_if(factors.inner, [&](const Expr& factor) {
    const Expr power = without_widening(factor);
    if (!is_exponential(power)) return false;
    const Expr gap = without_widening(power->args[0]);
    return gap->op == Op::sub && is_outside(gap->args[1]) &&
           ir::equal(without_widening(assuming(gap->args[0], sweep.mask)), score);
  });
  if (found == factors.inner.end()) return false;
  const Expr power = without_widening(*found);
  const Expr gap = without_widening(power->args[0]);
  factors.inner.erase(found);

  // Every key that the maximum leaves out must be hidden here too.
  Sweep ranged;
  set_keys(ranged, peak.stage->reduction->axes[0], reads_among(peak.term, products));
  Mask guards = ranged.mask;
  guards.insert(guards.end(), factors.guard.begin(), factors.guard.end());
  Mask hidden = factors.guard.empty() ? mask_of_score(gap) : Mask();
  hidden.insert(hidden.end(), guards.begin(), guards.end());
  const auto waits = [&](const Expr& e) { return depends_on(e, sweep.members); };
  if (!includes(hidden, sweep.mask) || std::ranges::any_of(factors.inner, waits) ||
      !add_sum(joined, {.symbol = symbol, .rescales = true}, factors, ranged.mask, products)) {
    return false;
  }
  if (sweep.sums.empty()) joined.peak->exponential = power->op;
  if (power->op == Op::exp) joined.peak->exponential = Op::exp;

  // The plain form gives NaN where every score is -inf, but 0 where there is no term at all.
  Expr has_terms = ir::substitute(stage.reduction->axes[0].extent, to_sweep) > 0;
  if (!factors.guard.empty()) {
    const auto is_count = [](const Sweep::Sum& other) { return !other.rescales; };
    if (std::ranges::none_of(joined.sums, is_count))
      joined.sums.push_back({Var("count", sweep.type)});
    has_terms = std::ranges::find_if(joined.sums, is_count)->symbol > 0;
  }
  const Expr repair = ir::make(power->op, {sweep.peak->symbol - cast(sweep.type, gap->args[1])});
  const Expr result = ir::substitute(factors.result(), {{symbol, symbol * repair}});
  member.result = ir::substitute(select(has_terms, result, 0), *to_own);
  joined.members.push_back(std::move(member));
  sweep = std::move(joined);
  return true;
}

}  // namespace warpfold::tensor
