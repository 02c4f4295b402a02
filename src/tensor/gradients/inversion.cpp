#include "tensor/gradients/inversion.h"

#include <algorithm>
#include <limits>

#include "arith/simplify.h"

namespace warpfold::tensor::autodiff {
namespace {

using arith::Polynomial;
using ir::Op;

// A split usually removes its division, but the simplifier does not promise so.
constexpr int most_splits = 8;

bool is_division(const Expr& e) { return e->op == Op::div || e->op == Op::mod; }

// `index`, which is over the unknowns, must equal `target`, which is over the element's axes.
struct Equation {
  Expr index;
  Expr target;
};

// An index as `base + sum(stride * unknown)`.
struct LinearIndex {
  struct Part {
    Axis axis;
    Polynomial stride;
  };
  Polynomial base;
  std::vector<Part> parts;

  Expr all_but(const Part& left_out) const {
    Polynomial sum;
    for (const Part& part : parts) {
      if (&part != &left_out) sum = sum + part.stride * Polynomial::of(part.axis.var);
    }
    return sum.to_expr();
  }
};

class Solver {
 public:
  Solver(const Index& index, const Axes& element, const Axes& domain)
      : index_(index),
        element_(element),
        unknowns_(domain),
        facts_(facts_of(concatenated(domain, element))) {
    for (std::size_t d = 0; d < index.size(); ++d) equations_.push_back({index[d], element[d].var});
  }

  // Indices that are just an axis.
  void solve_plain_indices() {
    for (std::size_t i = 0; i < equations_.size();) {
      const Equation equation = equations_[i];
      if (find_unknown(equation.index) == unknowns_.end()) {
        ++i;
        continue;
      }
      equations_.erase(equations_.begin() + i);
      assign(equation.index, equation.target);
    }
  }

  // Returns whether what is left can be the destinations of a scatter.
  bool solve_arithmetic() {
    join_reshaped_dimensions();
    int splits = 0;
    while (solve_a_linear_index() || (splits++ < most_splits && split_an_unknown())) {
    }
    return std::ranges::all_of(equations_, [&](const Equation& equation) {
      return equation.target->op == Op::variable || !uses_any(equation.index, unknowns_);
    });
  }

  Inversion apply(const Terms& terms) {
    for (const Axis& axis : Axes(unknowns_)) {
      if (axis.extent.constant() == 1) assign(axis.var, 0);
    }
    Inversion inversion{.summed = unknowns_};
    std::vector<Expr> last_tests;  // The terms' own guards protect the reads in these.
    for (const auto& [index, target] : equations_) {
      if (uses_any(index, unknowns_)) {
        inversion.destinations.push_back({target, index});
      } else if (has_read(index)) {
        last_tests.push_back(names_element(index, target));
      } else {
        tests_.push_back(target == index);
      }
    }
    // An empty domain must fail these tests, so nothing is assumed of its sizes.
    const arith::Facts facts = facts_of(concatenated(element_, unknowns_));
    const auto with_simple_indices = [&](const Expr& e) {
      return ir::rewrite(e, [&](const Expr& node) {
        const bool is_arithmetic = node->type == index_type && !node->args.empty();
        return is_arithmetic ? arith::simplify(node, facts) : node;
      });
    };
    const Terms by_element =
        transformed(terms, [&](const Expr& e) { return at_element(e, inversion.destinations); });
    for (const Term& term : transformed(substituted(by_element, solved_), with_simple_indices)) {
      Terms kept{{term.coefficient, term.factors, {}}};
      for (const Expr& test : tests_) kept = guarded(kept, arith::simplify(test, facts));
      for (const Expr& test : joined(term.guards, last_tests)) {
        for (const Expr& part : arith::conjuncts(test)) {
          if (!arith::proves(part, facts)) kept = guarded(kept, part);
        }
      }
      add_terms(inversion.terms, kept);
    }
    return inversion;
  }

 private:
  Axes::iterator find_unknown(const Expr& e) {
    return std::ranges::find_if(unknowns_,
                                [&](const Axis& axis) { return ir::equal(axis.var, e); });
  }

  // Where a term reads by one of the indices that were solved, it reads at the element itself.
  Expr at_element(const Expr& e, const std::vector<Destination>& scattered) const {
    return ir::rewrite(e, [&](const Expr& node) {
      if (node->op != Op::read) return node;
      Index index = node->args;
      for (std::size_t d = 0; d < std::min(index.size(), index_.size()); ++d) {
        const auto is_it = [&](const Destination& to) {
          return ir::equal(to.axis, element_[d].var);
        };
        if (!index[d]->args.empty() && ir::equal(index[d], index_[d]) && !has_read(index[d]) &&
            std::ranges::none_of(scattered, is_it) &&
            arith::same_shape({tensor_of(node).shape()[d]}, {element_[d].extent})) {
          index[d] = element_[d].var;
        }
      }
      return ir::with_args(node, index);
    });
  }

  // Whether an index from data is `target`. Twice as many 32-bit comparisons fit a vector.
  Expr names_element(const Expr& index, const Expr& target) const {
    const auto most = facts_.upper_bound(target);
    if (!most || *most >= std::numeric_limits<std::int32_t>::max()) return target == index;
    return cast(i32, target) == cast(i32, min(max(index, -1), *most + 1));
  }

  void assign(const Expr& unknown, const Expr& value) {
    const auto axis = find_unknown(unknown);
    const ir::ExprMap<Expr> change{{unknown, value}};
    tests_.push_back(0 <= value && value < axis->extent);
    unknowns_.erase(axis);
    for (auto& entry : solved_) entry.second = ir::substitute(entry.second, change);
    for (Equation& equation : equations_) equation.index = ir::substitute(equation.index, change);
    tests_ = ir::substitute_all(tests_, change);
    solved_.insert(*change.begin());
  }

  // `x(p / n, p % n)` is one equation: `p` is the element's position in those dimensions.
  void join_reshaped_dimensions() {
    const auto dimension = [&](const Equation& equation) {
      return std::ranges::find_if(
          element_, [&](const Axis& axis) { return ir::equal(axis.var, equation.target); });
    };
    const auto divides = [](const Equation& e) { return ir::contains(e.index, is_division); };
    for (std::size_t first = 0; first < equations_.size(); ++first) {
      if (!divides(equations_[first])) continue;
      Equation whole = equations_[first];
      for (std::size_t last = first + 1; last < equations_.size(); ++last) {
        const Expr& size = dimension(equations_[last])->extent;
        whole = {arith::simplify(whole.index * size + equations_[last].index, facts_),
                 whole.target * size + equations_[last].target};
        if (divides(whole)) continue;
        equations_[first] = whole;
        equations_.erase(equations_.begin() + first + 1, equations_.begin() + last + 1);
        break;
      }
    }
  }

  bool is_size(const Expr& e) const { return !uses_any(e, unknowns_) && !uses_any(e, element_); }

  std::optional<LinearIndex> as_linear(const Expr& index) const {
    if (has_read(index)) return std::nullopt;
    LinearIndex linear{Polynomial::of(index), {}};
    for (const Axis& axis : unknowns_) {
      if (!linear.base.uses(axis.var)) continue;
      const auto line = arith::as_linear(linear.base, axis.var);
      if (!line || !is_size(line->stride.to_expr())) return std::nullopt;
      linear.base = line->base;
      linear.parts.push_back({axis, line->stride});
    }
    return linear.parts.empty() ? std::nullopt : std::optional(linear);
  }

  bool solve_a_linear_index() {
    for (Equation& equation : equations_) {
      if (!uses_any(equation.index, unknowns_)) continue;
      equation.index = arith::simplify(equation.index, facts_);
      const auto linear = as_linear(equation.index);
      if (linear && (solve_digit(equation, *linear) || solve_window(equation, *linear)))
        return true;
    }
    return false;
  }

  // In `i * n + j` with `0 <= j < n`, `i` is the quotient, and `j` must equal the remainder.
  bool solve_digit(Equation& equation, const LinearIndex& linear) {
    const Expr position = equation.target - linear.base.to_expr();
    for (const LinearIndex::Part& part : linear.parts) {
      const Expr stride = part.stride.to_expr();
      const Expr rest = linear.all_but(part);
      if (!arith::proves(0 <= rest && rest < stride, facts_)) continue;
      equation = {rest, position % stride};
      assign(part.axis.var, position / stride);
      return true;
    }
    return false;
  }

  // Where windows overlap, the longest axis is solved for, and the taps are left to be summed over.
  bool solve_window(Equation& equation, const LinearIndex& linear) {
    const auto length = [](const LinearIndex::Part& part) {
      if (!part.stride.terms.empty()) return std::int64_t{-1};
      return arith::simplify(part.axis.extent).constant().value_or(arith::Range::unbounded);
    };
    const LinearIndex::Part& longest = *std::ranges::max_element(linear.parts, {}, length);
    if (length(longest) < 0) return false;
    const std::int64_t stride = longest.stride.constant;
    const Expr position =
        (equation.target - linear.base.to_expr() - linear.all_but(longest)) * (stride < 0 ? -1 : 1);
    equation = {0, 0};
    tests_.push_back(position % std::abs(stride) == 0);
    assign(longest.axis.var, position / std::abs(stride));
    return true;
  }

  // An unknown in `i / n` or `i % n` becomes two, which are that quotient and that remainder.
  bool split_an_unknown() {
    Expr division;
    const auto is_splittable = [&](const Expr& e) {
      division = e;
      return is_division(e) && find_unknown(e->args[0]) != unknowns_.end() && is_size(e->args[1]) &&
             arith::proves(e->args[1] > 0, facts_);
    };
    if (std::ranges::none_of(equations_, [&](const Equation& equation) {
          return !has_read(equation.index) && ir::contains(equation.index, is_splittable);
        })) {
      return false;
    }
    const Expr& size = division->args[1];
    const auto whole = find_unknown(division->args[0]);
    const Axes parts{{Var("group"), arith::simplify((whole->extent + size - 1) / size)},
                     {Var("member"), size}};
    unknowns_.insert(whole, parts.begin(), parts.end());
    for (const Axis& part : parts) facts_.bind(part.var, 0, part.extent);
    assign(division->args[0], parts[0].var * size + parts[1].var);
    return true;
  }

  Index index_;
  Axes element_;
  Axes unknowns_;
  arith::Facts facts_;  // They hold wherever some point reads some element.
  std::vector<Equation> equations_;
  ir::ExprMap<Expr> solved_;
  std::vector<Expr> tests_;  // Of indices alone: whether the solution is a point of the domain.
};

}  // namespace

Inversion invert(const Index& index, const Axes& element, const Axes& domain, const Terms& terms) {
  Solver plain(index, element, domain);
  plain.solve_plain_indices();
  Solver full = plain;
  return (full.solve_arithmetic() ? full : plain).apply(terms);
}

}  // namespace warpfold::tensor::autodiff
