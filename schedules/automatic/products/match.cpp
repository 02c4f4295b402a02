#include "schedules/automatic/products/match.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <ranges>
#include <unordered_map>

#include "arith/simplify.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using tensor::Definition;
using tensor::ReduceAxis;

// What an expression depends on: a bit for each of the stage's axes, and the two bits below.
using Uses = std::uint64_t;
constexpr int most_axes = 62;
constexpr Uses any_axis = (Uses{1} << most_axes) - 1;
constexpr Uses any_depth = Uses{1} << most_axes;
constexpr Uses costly = any_depth << 1;  // A read or a math function, which is worth reusing.

bool is_unit(const ReduceAxis& axis) { return axis.extent.constant() == 1; }
bool is_read(const Expr& e) { return e->op == Op::read; }

// The distinct parts of a stage's terms, with what each depends on.
class Terms {
 public:
  explicit Terms(const Definition& stage) {
    ir::ExprMap<Uses> axes;
    for (std::size_t d = 0; d < stage.axes.size(); ++d) axes[stage.axes[d]] = Uses{1} << d;
    for (const ReduceAxis& axis : stage.reduction->axes) axes[axis.var] = any_depth;
    const auto add = [&](const Expr& e) {
      Uses uses = is_read(e) || ir::is_costly(e) ? costly : 0;
      if (e->op == Op::variable) uses = axes[e];
      for (const Expr& arg : e->args) uses |= of(arg);
      if (uses_.emplace(e.node(), uses).second) parts_.push_back(e);
    };
    for (const Expr& value : stage.reduction->values) ir::visit(value, add);
    std::ranges::reverse(parts_);
  }

  Uses of(const Expr& part) const { return uses_.at(part.node()); }
  /// Each comes before its operands.
  const std::vector<Expr>& parts() const { return parts_; }

  /// The operands of the outermost operation that gives each of two an axis of its own, or failing
  /// that, one of them. The second has an axis that the first lacks.
  std::optional<std::pair<Expr, Expr>> find_join() const {
    std::optional<std::pair<Expr, Expr>> with_vector;
    for (const Expr& part : parts_) {
      for (const Expr& a : part->args) {
        for (const Expr& b : part->args) {
          const auto [p, q] = std::pair(of(a), of(b));
          if ((p & q & ~any_axis) != (any_depth | costly) || (q & ~p) == 0) continue;
          if ((p & ~q) != 0) return std::pair(a, b);
          if (!with_vector) with_vector = {a, b};
        }
      }
    }
    return with_vector;
  }

 private:
  std::vector<Expr> parts_;
  std::unordered_map<const ir::Node*, Uses> uses_;
};

// A factor is computed ahead of the terms, so no select round it guards its reads any longer. They
// give 0 where they are out of range. Undefined if the factor has such errors of its own to report.
Expr hoisted(const Expr& factor, Definition stage) {
  bool is_unguarded = false;
  for (const Expr& value : stage.reduction->values) {
    scheduling::rewrite_guarded(value, true, [&](const Expr& e, const Expr& guard) {
      is_unguarded |= ir::is_true(guard) && ir::equal(e, factor);
      return e;
    });
  }
  if (is_unguarded) return factor;
  if (ir::contains(factor, scheduling::is_out_of_range)) return {};
  stage.reduction->values = {factor};
  stage.body = {stage.reduction->results[0]};
  scheduling::check_reads(stage);
  return ir::rewrite(stage.reduction->values[0], [](const Expr& e) {
    return scheduling::is_out_of_range(e) ? ir::constant(e->type, 0) : e;
  });
}

// Replaces by a symbol the largest part of `operand` through which the terms make all their reads
// along both the depth and the axes in `own`.
std::optional<Factor> extract_factor(Definition& stage, const Terms& terms, const Expr& operand,
                                     Uses own) {
  std::vector<Expr> parts;
  ir::visit(operand, [&](const Expr& e) { parts.push_back(e); });
  for (const Expr& part : std::views::reverse(parts)) {
    if (terms.of(part) != terms.of(operand) || part->type.is_index()) continue;
    Factor factor{.symbol = Var("factor", part->type)};
    Definition rest = stage;
    for (Expr& value : rest.reduction->values) {
      value =
          ir::rewrite(value, [&](const Expr& e) { return ir::equal(e, part) ? factor.symbol : e; });
    }
    const Terms left_over(rest);
    const auto is_missed = [&](const Expr& e) {
      return is_read(e) && (left_over.of(e) & any_depth) != 0 && (left_over.of(e) & own) != 0;
    };
    if (std::ranges::any_of(left_over.parts(), is_missed)) continue;
    factor.value = hoisted(part, stage);
    if (!factor.value.defined()) return std::nullopt;
    int most = 0;
    ir::visit(part, [&](const Expr& e) {
      if (!is_read(e) || (terms.of(e) & any_depth) == 0) return;
      if (const int count = std::popcount(terms.of(e)); count > most) {
        most = count;
        factor.read = e;
      }
    });
    for (std::size_t d = 0; d < stage.axes.size(); ++d) {
      if ((own >> d & 1) == 0) continue;
      factor.axes.push_back({stage.axes[d], 0, arith::simplify(stage.shape[d])});
    }
    stage = std::move(rest);
    return factor;
  }
  return std::nullopt;
}

void find_layout(Factor& factor, const AxisList& depth) {
  const AxisList own = without_units(factor.axes);
  if (!own.empty()) factor.axes = own;
  if (!factor.read.defined()) return;
  for (const Expr& index : factor.read->args) {
    const bool in_depth = uses_any(index, without_units(depth));
    if (in_depth || uses_any(index, own)) factor.along_depth = !uses_any(index, own);
    factor.slides |= in_depth && uses_any(index, own);
  }
}

// Sliding axes go outermost, so that the tests for padding change seldom. The others follow the
// dimensions of a factor that lies along the depth.
void order_depth(MatchedProduct& product) {
  const Factor& model = product.left.along_depth ? product.left : product.right;
  const auto rank = [&](const ReduceAxis& axis) {
    int dimension = 0;
    for (const Factor* factor : {&product.left, &product.right}) {
      for (int d = 0; factor->read.defined() && d < std::ssize(factor->read->args); ++d) {
        const Expr& index = factor->read->args[d];
        if (!ir::uses(index, axis.var)) continue;
        if (uses_any(index, factor->axes)) return -1;
        if (factor == &model) dimension = d;
      }
    }
    return dimension;
  };
  std::multimap<int, ReduceAxis> sorted;
  for (const ReduceAxis& axis : product.depth) sorted.emplace(rank(axis), axis);
  std::ranges::copy(sorted | std::views::values, product.depth.begin());
}

// The position in the result of the factor's last axis; lower if it has size 1.
std::ptrdiff_t last_position(const Factor& factor, const Definition& stage) {
  if (factor.axes.empty()) return -2 * most_axes;
  const auto is_last = [&](const Var& axis) { return ir::equal(axis, factor.axes.back().var); };
  return std::ranges::find_if(stage.axes, is_last) - stage.axes.begin() -
         (is_unit(factor.axes.back()) ? most_axes : 0);
}

// A matrix of one row may be read at row 0, and not by the result's axis. It is still a matrix.
void find_single_row(Factor& factor, const Definition& stage, Uses used) {
  const auto is_zero = [](const Expr& index) { return ir::is_constant(index, 0); };
  if (!factor.read.defined() || std::ranges::none_of(factor.read->args, is_zero)) return;
  for (std::size_t d = stage.axes.size(); d-- > 0 && factor.axes.empty();) {
    if (stage.shape[d].constant() == 1 && (used >> d & 1) == 0)
      factor.axes = {{stage.axes[d], 0, 1}};
  }
}

}  // namespace

AxisList without_units(AxisList axes) {
  std::erase_if(axes, is_unit);
  return axes;
}

Expr size_of(const AxisList& axes) {
  Expr size = 1;
  for (const ReduceAxis& axis : axes) size = size * axis.extent;
  return arith::simplify(size);
}

bool uses_any(const Expr& e, const AxisList& axes) {
  return std::ranges::any_of(axes, [&](const ReduceAxis& axis) { return ir::uses(e, axis.var); });
}

bool is_sum_of_products(const MatchedProduct& product) {
  const tensor::Reduction& reduction = *product.definition.reduction;
  const Expr& term = reduction.values[0];
  const std::array<Expr, 2> symbols{product.left.symbol, product.right.symbol};
  return reduction.values.size() == 1 && reduction.combiner->single_op(0) == Op::add &&
         term->op == Op::mul && std::ranges::is_permutation(term->args, symbols, ir::equal);
}

std::optional<MatchedProduct> match_product(const Definition& definition) {
  if (!reduces_a_box(definition) || definition.axes.size() > most_axes) return std::nullopt;
  const Terms terms(definition);
  const auto join = terms.find_join();
  if (!join) return std::nullopt;
  const Uses p = terms.of(join->first);
  const Uses q = terms.of(join->second);
  Definition stage = definition;
  // The second goes first, as a vector may also appear inside the matrix's formula.
  std::optional<Factor> right = extract_factor(stage, terms, join->second, q & ~p);
  std::optional<Factor> left =
      right ? extract_factor(stage, terms, join->first, p & ~q) : std::nullopt;
  if (!left) return std::nullopt;

  AxisList depth = stage.reduction->axes;
  for (ReduceAxis& axis : depth) {
    axis.extent = arith::simplify(depth.size() > 1 ? max(axis.extent, 0) : axis.extent);
  }
  find_single_row(*left, stage, p | q);
  for (Factor* factor : {&*left, &*right}) find_layout(*factor, depth);
  if (last_position(*left, stage) > last_position(*right, stage)) std::swap(left, right);
  MatchedProduct product{std::move(stage), *left, *right, std::move(depth)};
  if (definition.reduction->combiner->symmetry != Symmetry::ordered) order_depth(product);
  return product;
}

}  // namespace warpfold::ops
