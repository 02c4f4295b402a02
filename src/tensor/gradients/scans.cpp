// Gradients through scans. With the state `h(t) = combine(h(t - 1), v(t))`, the gradient of the
// state is its seed plus that of the next state times the derivative of `combine`. That is a linear
// recurrence, and so a scan the other way. It divides by nothing, so zeros need no care.
#include <fmt/core.h>

#include <algorithm>

#include "tensor/gradients/adjoints.h"

namespace warpfold::tensor::autodiff {
namespace {

using ir::Op;

// The recurrence carries a square matrix of this order.
constexpr std::size_t most_coupled_values = 4;

// Composes maps `x -> matrix * x + offset`, each given as the matrix's rows and then the offset.
Reducer affine_maps(std::size_t order, DType type) {
  Tuple identity;
  for (std::size_t i = 0; i < order * order + order; ++i) {
    identity.push_back(ir::constant(type, i < order * order && i / order == i % order ? 1 : 0));
  }
  return {identity, [order](const Tuple& first, const Tuple& then) {
            const auto row_times = [&](std::size_t row, std::size_t start, std::size_t step) {
              Expr sum = then[row * order] * first[start];
              for (std::size_t k = 1; k < order; ++k) {
                sum = sum + then[row * order + k] * first[start + k * step];
              }
              return sum;
            };
            Tuple both;
            for (std::size_t i = 0; i < order * order; ++i) {
              both.push_back(row_times(i / order, i % order, order));
            }
            for (std::size_t row = 0; row < order; ++row) {
              both.push_back(row_times(row, order * order, 1) + then[order * order + row]);
            }
            return both;
          }};
}

class ScanRule {
 public:
  ScanRule(const Definition& stage, const std::vector<Terms>& seeds, Adjoints& adjoints)
      : stage_(stage),
        scan_(*stage.scan()),
        combiner_(*stage.reduction->combiner),
        axes_(axes_of(stage)),
        seeds_(seeds),
        adjoints_(adjoints) {}

  void apply() {
    for (std::size_t i = 0; i < seeds_.size(); ++i) {
      if (seeds_[i].empty()) continue;
      if (combiner_.single_op(i) == Op::add) {
        through_sum(i);
      } else {
        coupled_.push_back(i);
      }
    }
    if (!coupled_.empty()) through_recurrence();
  }

 private:
  void through_sum(std::size_t i) {
    const Expr& value = stage_.reduction->values[i];
    const Expr seed = expression_of(seeds_[i], working_type(value->type));
    const Expr total = scanned_back(Reducer::sum(seed->type), {seed}, scan_.exclusive)[0];
    adjoints_.add({stage_.name, value}, {{1, {{total, 1, may_mask(seeds_[i])}}, {}}}, axes_);
  }

  // Reads a new stage, which scans `values` the other way.
  Tuple scanned_back(const Reducer& reducer, const Tuple& values, bool exclusive) const {
    Tuple reads;
    for (const Tensor& result : stage_over("d_" + stage_.name, axes_, [&](const auto& own) {
           return scan(reducer, ir::substitute_all(values, own), Var(own.at(scan_.axis)),
                       {.exclusive = exclusive, .reverse = !scan_.reverse});
         })) {
      reads.push_back(result(point_of(axes_)));
    }
    return reads;
  }

  // `e` at the scan's next step, or zero at its last.
  Expr at_next_step(const Expr& e) const {
    const Var& t = scan_.axis;
    const Expr length = std::ranges::find_if(axes_, [&](const Axis& axis) {
                          return ir::equal(axis.var, t);
                        })->extent;
    return select(scan_.reverse ? t > 0 : t + 1 < length,
                  ir::substitute(e, {{t, scan_.reverse ? t - 1 : t + 1}}),
                  ir::constant(e->type, 0));
  }

  // As in torch.cummax, the later of equal values is the one that counts.
  Expr step_formula(std::size_t i) const {
    const Var& a = combiner_.earlier[i];
    const Var& b = combiner_.later[i];
    switch (combiner_.single_op(i).value_or(Op::select)) {
      case Op::max: return select(b >= a || is_nan(b), b, a);
      case Op::min: return select(b <= a || is_nan(b), b, a);
      case Op::max_number: return select(b >= a, b, a);
      case Op::min_number: return select(b <= a, b, a);
      default: return combiner_.result[i];
    }
  }

  // The gradient of each of `operands`, from that of value `i` of their combination.
  std::vector<Terms> through_step(std::size_t i, const Terms& seed,
                                  const std::vector<Var>& operands) const {
    std::vector<Terms> gradients(operands.size());
    const auto is_operand = [&](const Expr& leaf) { return ir::is_among(leaf, operands); };
    for (const auto& [leaf, terms] : chain_rule({stage_.name, step_formula(i)}, seed, is_operand)) {
      const auto own = std::ranges::find_if(operands, std::bind_front(ir::ExprEqual(), leaf));
      gradients[own - operands.begin()] = terms;
    }
    return gradients;
  }

  // The combiner's operands at each step: the state before it, and its values.
  ir::ExprMap<Expr> operands() const {
    Definition exclusive = stage_;
    std::get<Scan>(exclusive.reduction->kind).exclusive = true;
    const Reduction& reduction = *stage_.reduction;
    const std::vector<Tensor> before =
        reduced_like(exclusive, stage_.name + "_before", reduction.combiner, reduction.values, {});
    ir::ExprMap<Expr> operands = ir::zipped(combiner_.later, reduction.values);
    for (std::size_t i = 0; i < before.size(); ++i) {
      operands[combiner_.earlier[i]] = before[i](point_of(axes_));
    }
    return operands;
  }

  void through_recurrence() {
    // `slopes[k][j]` is the derivative of the value `coupled_[k]` by value `j` of the state before.
    std::vector<std::vector<Terms>> slopes;
    DType type = f32;
    while (slopes.size() < coupled_.size()) {
      const std::size_t i = coupled_[slopes.size()];
      if (combiner_.identity[i]->type == f64) type = f64;
      slopes.push_back(through_step(i, {Term()}, combiner_.earlier));
      for (std::size_t j = 0; j < seeds_.size(); ++j) {
        if (!slopes.back()[j].empty() && std::ranges::count(coupled_, j) == 0)
          coupled_.push_back(j);
      }
    }
    const std::size_t order = coupled_.size();
    if (order > most_coupled_values) {
      refuse(stage_.name, fmt::format("its scan couples {} values, and the most is {}", order,
                                      most_coupled_values));
    }

    const ir::ExprMap<Expr> at_step = operands();
    Tuple maps;
    for (const std::size_t j : coupled_) {
      for (const std::vector<Terms>& slope : slopes) {
        maps.push_back(at_next_step(expression_of(substituted(slope[j], at_step), type)));
      }
    }
    for (const std::size_t j : coupled_) {
      const bool is_done = combiner_.single_op(j) == Op::add;
      const Expr seed = expression_of(is_done ? Terms() : seeds_[j], type);
      maps.push_back(scan_.exclusive ? at_next_step(seed) : seed);
    }
    const Tuple states = part(scanned_back(affine_maps(order, type), maps, false), order * order);

    std::vector<Terms> gradients(seeds_.size());
    for (std::size_t k = 0; k < order; ++k) {
      const Terms state{{1, {{states[k], 1, true}}, {}}};
      const std::vector<Terms> parts = through_step(coupled_[k], state, combiner_.later);
      for (std::size_t j = 0; j < parts.size(); ++j) add_terms(gradients[j], parts[j]);
    }
    for (std::size_t j = 0; j < gradients.size(); ++j) {
      adjoints_.add({stage_.name, stage_.reduction->values[j]}, substituted(gradients[j], at_step),
                    axes_);
    }
  }

  const Definition& stage_;
  const Scan& scan_;
  const ir::Combiner& combiner_;
  Axes axes_;
  const std::vector<Terms>& seeds_;
  Adjoints& adjoints_;
  std::vector<std::size_t> coupled_;  // The values whose gradients the recurrence carries.
};

}  // namespace

void add_through_scan(const Definition& stage, const std::vector<Terms>& seeds,
                      Adjoints& adjoints) {
  ScanRule(stage, seeds, adjoints).apply();
}

}  // namespace warpfold::tensor::autodiff
