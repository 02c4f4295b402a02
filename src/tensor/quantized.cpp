#include "tensor/quantized.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "arith/simplify.h"
#include "ir/target_info.h"
#include "tensor/index.h"
#include "tensor/reads.h"

namespace warpfold::tensor {
namespace {

using ir::Op;

constexpr int sign_bit = 0x80;
constexpr std::int64_t widest_difference = 255;

bool is_code(DType type) { return type == u8 || type == i8; }

// Without the casts to wider types.
Expr bare(const Expr& e) {
  const bool widens = e->op == Op::cast && !is_code(e->type) &&
                      (e->type == f32 || (e->type.is_signed() && e->args[0]->type.is_integer()));
  return widens ? bare(e->args[0]) : e;
}

std::optional<double> literal(const Expr& e) {
  const Expr simple = arith::simplify(e);
  if (simple->op != Op::constant) return std::nullopt;
  return simple->type.is_float() ? simple->real : static_cast<double>(simple->integer);
}

// As an i32, if all its values are those of a code of this type.
std::optional<Expr> as_zero(const Expr& e, DType type) {
  if (bare(e)->type == type) return cast(i32, bare(e));
  const std::optional<double> value = literal(e);
  if (!value || *value != std::floor(*value) || value < literal(lowest(type)) ||
      value > literal(highest(type))) {
    return std::nullopt;
  }
  return ir::constant(i32, static_cast<std::int64_t>(*value));
}

bool has_zero(const Quantized& factor) { return !ir::is_constant(factor.zero, 0); }

bool has_instruction(DType left, DType right, const Target& target) {
  const auto takes = [&](const auto& unit) { return unit.left == left && unit.right == right; };
  const auto takes_either_way = [&](const ir::DotUnit& unit) {
    return takes(unit) || (unit.left == right && unit.right == left);
  };
  return std::ranges::any_of(target.info().matrix_units, takes) ||
         std::ranges::any_of(target.info().dot_units, takes_either_way);
}

// Makes stages out of expressions over one stage's axes.
class Splitter {
 public:
  explicit Splitter(const Definition& stage) : stage_(stage) {}

  // A read of a stage that has only the axes that `e` uses.
  Expr shared(const std::string& name, const Expr& e) const {
    const Expr simple = arith::simplify(e);
    return simple->args.empty() || simple->op == Op::read ? simple
                                                          : add(name, simple, false, false);
  }
  Expr summed(const std::string& name, const Expr& term, bool all_axes = false) const {
    return add(name, term, true, all_axes);
  }

 private:
  Expr add(const std::string& name, const Expr& e, bool sums, bool all_axes) const {
    Shape shape;
    Index used;
    for (std::size_t d = 0; d < stage_.axes.size(); ++d) {
      if (!all_axes && !ir::uses(e, stage_.axes[d])) continue;
      shape.push_back(stage_.shape[d]);
      used.push_back(stage_.axes[d]);
    }
    return compute(name, shape, [&](const Index& i) {
      ir::ExprMap<Expr> values;
      for (std::size_t d = 0; d < i.size(); ++d) values[used[d]] = i[d];
      if (!sums) return ir::substitute(e, values);
      std::vector<Var> depth;
      for (const ReduceAxis& axis : stage_.reduction->axes) {
        const Var& own = depth.emplace_back(reduce_axis(axis.var.name(), axis.extent));
        values[axis.var] = ir::is_constant(axis.begin, 0) ? Expr(own) : own + axis.begin;
      }
      return reduce_sum(ir::substitute(e, values), depth);
    })(used);
  }

  const Definition& stage_;
};

Expr count_terms(const Definition& stage) {
  Expr count = 1;
  for (const ReduceAxis& axis : stage.reduction->axes) count = count * max(axis.extent, 0);
  return arith::simplify(count);
}

}  // namespace

Expr resigned(const Expr& code) {
  const Expr flipped = bitcast(u8, code) ^ sign_bit;
  return code->type == u8 ? bitcast(i8, flipped) : flipped;
}

Quantized Quantized::resigned() const {
  const int shift = code->type == u8 ? -sign_bit : sign_bit;
  const Expr moved = zero->op == Op::constant ? ir::constant(i32, zero->integer + shift)
                                              : cast(i32, tensor::resigned(bare(zero)));
  return {tensor::resigned(code), moved, scale, mask};
}

Expr Quantized::value() const {
  Expr e = cast(i32, code);
  if (has_zero(*this)) e = e - zero;
  if (scale.defined()) e = cast(f32, e) * scale;
  return ir::is_true(mask) ? e : select(mask, e, ir::constant(e->type, 0));
}

std::optional<Quantized> as_quantized(const Expr& whole) {
  const Expr e = bare(whole);
  if (is_code(e->type)) return Quantized{e, ir::constant(i32, 0)};
  if (e->type != f32 && !e->type.is_signed()) return std::nullopt;
  if (e->op == Op::select && literal(e->args[2]) == 0) {
    std::optional<Quantized> inside = as_quantized(e->args[1]);
    if (inside) inside->mask = arith::both(e->args[0], inside->mask);
    return inside;
  }
  if (e->op == Op::sub && is_code(bare(e->args[0])->type)) {
    const Expr code = bare(e->args[0]);
    const std::optional<Expr> zero = as_zero(e->args[1], code->type);
    return zero ? std::optional(Quantized{code, *zero}) : std::nullopt;
  }
  for (int side = 0; side < 2 && e->op == Op::mul && e->type == f32; ++side) {
    std::optional<Quantized> centred = as_quantized(e->args[side]);
    if (!centred || centred->scale.defined() || !ir::is_true(centred->mask)) continue;
    centred->scale = e->args[1 - side];
    return centred;
  }
  return std::nullopt;
}

std::optional<QuantizedFactors> quantized_factors(const Definition& stage) {
  if (!reduces_a_box(stage)) return std::nullopt;
  const Reduction& reduction = *stage.reduction;
  const Expr& term = reduction.values[0];
  if (reduction.values.size() > 1 || reduction.combiner->single_op(0) != Op::add ||
      !reduction.initial.empty() || term->op != Op::mul ||
      (term->type != i32 && term->type != f32) || ir::contains(term, Op::call)) {
    return std::nullopt;
  }
  const std::optional<Quantized> left = as_quantized(term->args[0]);
  const std::optional<Quantized> right = as_quantized(term->args[1]);
  return left && right ? std::optional(QuantizedFactors{*left, *right}) : std::nullopt;
}

bool sums_in_integers(const Definition& stage, const QuantizedFactors& factors) {
  const Reduction& reduction = *stage.reduction;
  for (const Quantized& factor : factors) {
    for (const Expr& e : {factor.zero, factor.scale}) {
      const auto varies = [&](const ReduceAxis& axis) { return ir::uses(e, axis.var); };
      if (e.defined() && std::ranges::any_of(reduction.axes, varies)) return false;
      // Outside its mask, a factor's reads may be out of range.
      const auto is_masked_too = [&](const Var& axis) {
        return ir::uses(e, axis) && ir::uses(factor.mask, axis);
      };
      if (e.defined() && std::ranges::any_of(stage.axes, is_masked_too)) return false;
    }
  }
  constexpr std::int64_t most_terms =
      std::numeric_limits<std::int32_t>::max() / (widest_difference * widest_difference);
  const std::int64_t terms = count_terms(stage).constant().value_or(most_terms + 1);
  // Integers wrap in either form.
  return terms > 0 && (reduction.values[0]->type == i32 || terms <= most_terms);
}

std::array<bool, 2> choose_signs(const QuantizedFactors& factors, const Target& target,
                                 const std::function<double(const Quantized&)>& cost_of_sums) {
  std::array<bool, 2> best{};
  double least = std::numeric_limits<double>::infinity();
  for (const auto flips : {std::array{false, false}, {true, false}, {false, true}, {true, true}}) {
    const Quantized left = flips[0] ? factors[0].resigned() : factors[0];
    const Quantized right = flips[1] ? factors[1].resigned() : factors[1];
    const double cost = (has_zero(left) ? cost_of_sums(factors[1]) : 0) +
                        (has_zero(right) ? cost_of_sums(factors[0]) : 0);
    if (cost >= least || !has_instruction(left.code->type, right.code->type, target)) continue;
    least = cost;
    best = flips;
  }
  return best;
}

Tensor integer_product(const Definition& stage, const QuantizedFactors& factors) {
  const auto padded = [](const Quantized& f) {
    if (ir::is_true(f.mask)) return cast(i32, f.code);
    const Expr zero =
        f.zero->op == Op::constant ? ir::constant(f.code->type, f.zero->integer) : bare(f.zero);
    return cast(i32, select(f.mask, f.code, zero));
  };
  const auto& [left, right] = factors;
  const Splitter split(stage);
  Expr sum = split.summed("codes", padded(left) * padded(right), true);
  if (has_zero(left)) {
    const Expr sums = split.summed("column_sums", padded(right));
    const Expr centred = has_zero(right) ? sums - cast(i32, count_terms(stage)) * right.zero : sums;
    sum = sum - split.shared("offsets", left.zero * centred);
  }
  if (has_zero(right)) sum = sum - right.zero * split.summed("row_sums", padded(left));

  const Var& result = stage.reduction->results[0];
  sum = cast(result->type, sum);
  if (left.scale.defined() && right.scale.defined()) {
    sum = sum * split.shared("scales", left.scale * right.scale);
  } else if (left.scale.defined() || right.scale.defined()) {
    sum = sum * (left.scale.defined() ? left : right).scale;
  }
  Definition whole = stage;
  for (Expr& value : whole.body) value = ir::substitute(value, {{result, sum}});
  whole.reduction.reset();
  return stage_of(std::move(whole));
}

}  // namespace warpfold::tensor
