#include "tensor/one_pass.h"

#include <algorithm>
#include <functional>

namespace warpfold::tensor {
namespace {

using ir::Op;

// A one-pass reduction, and how the results of the two passes follow from its own.
struct Form {
  Reducer reducer;
  Tuple values;
  std::function<Expr(const Tuple& results)> first;
  // The sum of `term` over the row, where `shift` is the first stage's value. Undefined if the
  // results do not give it.
  std::function<Expr(const Tuple& results, const Expr& term, const Expr& shift)> second;
};

// Keeps (peak, sum of exp(x - peak)), and rescales the sum whenever the peak rises. The peak skips
// NaN, and the sum keeps it.
Form online_softmax(const Expr& x, const Expr& term, bool peak_keeps_nan) {
  const auto exponential = term->op == Op::exp ? exp : fast_exp;
  const auto merge = [&](const Tuple& a, const Tuple& b) {
    const Expr rises = b[0] > a[0];
    // Equal peaks are not subtracted, as they may be infinite.
    const Expr scale = exponential(select(a[0] == b[0], 0, -abs(b[0] - a[0])));
    return Tuple{select(rises, b[0], a[0]),
                 fma(select(rises, a[1], b[1]), scale, select(rises, b[1], a[1]))};
  };
  return {{{lowest(x->type), cast(x->type, 0)}, merge, Symmetry::commutative},
          {x, cast(x->type, 1)},
          [=](const Tuple& r) { return peak_keeps_nan ? select(is_nan(r[1]), r[1], r[0]) : r[0]; },
          [=](const Tuple& r, const Expr& other, const Expr& shift) {
            // The sum is zero only in an empty row.
            const Expr sum = select(r[1] == 0, r[1], r[1] * exponential(r[0] - shift));
            return ir::equal(other, term) ? sum : Expr();
          }};
}

// Chan's form of Welford's update. It keeps the count, the mean as an origin and a small offset,
// the sum of squared deviations, and a plain sum, which alone is right if an element is infinite.
Form running_moments(const Expr& x, const Expr& distance) {
  const auto merge = [](const Tuple& a, const Tuple& b) {
    const Expr count = a[0] + b[0];
    const Expr share = b[0] / max_number(count, 1);
    const Expr far = b[1] - a[1];
    const Expr near = b[2] - a[2];
    const Expr origin = fma(share, far, a[1]);
    // The offset takes up what the origin lost in rounding.
    const Expr offset = fma(share, far, a[1] - origin) + fma(share, near, a[2]);
    const Expr gap = far + near;
    return Tuple{count, origin, offset, fma(gap * a[0], gap * share, a[3] + b[3]), a[4] + b[4]};
  };
  const Expr zero = cast(x->type, 0);
  return {{Tuple(5, zero), merge, Symmetry::commutative},
          {cast(x->type, 1), x, zero, zero, x},
          [](const Tuple& r) {
            const Expr sum = r[0] * (r[1] + r[2]);
            return select(abs(sum) < highest(sum->type), sum, r[4]);
          },
          [=](const Tuple& r, const Expr& term, const Expr& shift) -> Expr {
            const Expr gap = select(r[0] == 0, zero, r[1] - shift + r[2]);
            if (ir::equal(term, distance)) return r[0] * gap;
            return ir::equal(term, distance * distance) ? fma(r[0] * gap, gap, r[3]) : Expr();
          }};
}

bool is_plain_reduction(const Definition& stage) {
  return stage.is_reduce() && ir::is_true(stage.reduction->where) &&
         stage.reduction->initial.empty();
}

// Whether the reduction is a sum of each of its values.
bool only_adds(const ir::Combiner& combiner) {
  for (std::size_t i = 0; i < combiner.result.size(); ++i) {
    if (combiner.single_op(i) != Op::add) return false;
  }
  return true;
}

// The axes of `second` for those of `first`, if the two have the same.
std::optional<ir::ExprMap<Expr>> matching_axes(const Definition& first, const Definition& second) {
  const auto same = [](const ReduceAxis& a, const ReduceAxis& b) {
    return ir::equal(a.begin, b.begin) && ir::equal(a.extent, b.extent);
  };
  const std::vector<ReduceAxis>& reduced = first.reduction->axes;
  if (!std::ranges::equal(first.shape, second.shape, ir::equal) ||
      !std::ranges::equal(reduced, second.reduction->axes, same)) {
    return std::nullopt;
  }
  ir::ExprMap<Expr> axes;
  for (std::size_t d = 0; d < first.axes.size(); ++d) axes[first.axes[d]] = second.axes[d];
  for (std::size_t k = 0; k < reduced.size(); ++k) {
    axes[reduced[k].var] = second.reduction->axes[k].var;
  }
  return axes;
}

std::optional<Form> form_for(const ir::Combiner& first, const Expr& x, const Expr& distance,
                             const Tuple& terms) {
  const auto op = first.single_op(0);
  for (const Expr& term : terms) {
    if (op == Op::add && ir::equal(term, distance * distance)) return running_moments(x, distance);
    if ((op == Op::max || op == Op::max_number) && ir::equal(first.identity[0], lowest(x->type)) &&
        (ir::equal(term, exp(distance)) || ir::equal(term, fast_exp(distance)))) {
      return online_softmax(x, term, op == Op::max);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Definition> one_pass_form(const Definition& key, const Definition& first,
                                        const Definition& second) {
  if (!is_plain_reduction(first) || !is_plain_reduction(second) || first.body.size() != 1 ||
      first.reduction->values.size() != 1 || !only_adds(*second.reduction->combiner)) {
    return std::nullopt;
  }
  auto names = matching_axes(first, second);
  const DType type = first.reduction->values[0]->type;
  if (!names || (type != f32 && type != f64) || first.types[0] != type) return std::nullopt;

  const Tuple& terms = second.reduction->values;
  const auto reads_first = [&](const Expr& e) {
    return e->op == Op::read && e->source.get() == &key;
  };
  Expr shift;
  for (const Expr& term : terms) {
    ir::visit(term, [&](const Expr& e) {
      if (reads_first(e) && std::ranges::equal(e->args, second.axes, ir::equal)) shift = e;
    });
  }
  if (!shift.defined()) return std::nullopt;
  const Expr x = ir::substitute(first.reduction->values[0], *names);
  const std::optional<Form> form = form_for(*first.reduction->combiner, x, x - shift, terms);
  if (!form) return std::nullopt;

  Definition merged{.name = "stats", .shape = second.shape, .axes = second.axes};
  merged.reduction = {
      .combiner = form->reducer.combiner(), .values = form->values, .axes = second.reduction->axes};
  Tuple results;
  for (std::size_t i = 0; i < form->values.size(); ++i) {
    results.push_back(merged.reduction->results.emplace_back("reduced", type));
  }
  (*names)[first.reduction->results[0]] = form->first(results);
  const Expr value = ir::substitute(first.body[0], *names);
  merged.body = {value};
  merged.types = first.types;

  ir::ExprMap<Expr> sums;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const Expr sum = form->second(results, terms[i], value);
    if (!sum.defined()) {
      return first.reduction->combiner->single_op(0) == Op::add ? std::optional(merged)
                                                                : std::nullopt;
    }
    sums[second.reduction->results[i]] = sum;
  }
  // The merged stage takes the place of the first, where later stages are not yet computed.
  const auto reads_a_stage = [&](const Expr& e) {
    return e->op == Op::read && !ir::equal(e, shift) && !tensor_of(e).definition()->is_input();
  };
  for (const Expr& body : second.body) {
    if (ir::contains(body, reads_a_stage)) return std::nullopt;
    merged.body.push_back(ir::rewrite(ir::substitute(body, sums), [&](const Expr& e) {
      return ir::equal(e, shift) ? value : e;
    }));
    merged.types.push_back(body->type);
  }
  return merged;
}

}  // namespace warpfold::tensor
