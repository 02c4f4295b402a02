#include "onnx/host.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "arith/fold.h"
#include "graph/on_exit.h"
#include "runtime/half.h"
#include "tensor/reads.h"
#include "tensor/reference.h"

namespace warpfold::graph::onnx {
namespace {

using ir::Op;

constexpr std::int64_t most_steps = std::int64_t{1} << 19;
constexpr int most_depth = 1000;
/// f32 holds whole numbers up to twice this, so rounding a quotient cannot reach the next one.
constexpr std::int64_t largest_numerator = std::int64_t{1} << 23;
constexpr std::int64_t largest_denominator = 1024;

/// A size that a run reads is clamped to this, which no memory holds and no loop reaches.
constexpr std::int64_t largest_size = std::int64_t{1} << 48;

/// The nearest integer round the value catches this, if it may be deferred.
struct OnDevice : InputError {
  using InputError::InputError;
};

bool is_constant(const Expr& e) { return e->op == Op::constant; }
bool holds_sizes(DType type) { return type == index_type || type == i64 || type == i32; }

Expr as_index(const Expr& e) { return is_constant(e) && e->type.is_integer() ? e->integer : e; }

/// `e` has only constant operands.
Expr fold(const Expr& e) {
  if (Expr folded = arith::fold(e); is_constant(folded)) return folded;
  const Tensor scalar = compute("scalar", {}, [&](const std::vector<Expr>&) { return e; });
  const Expr value = element_of(tensor::evaluate({scalar}, {}).at(0), 0);
  return e->type.is_index() ? as_index(value) : value;
}

/// Whether a glance at the stages behind it shows that a number is never negative.
bool is_natural(const Expr& e, int& budget) {
  const auto holds = [&](const Expr& part) { return is_natural(part, budget); };
  if (--budget < 0) return false;
  if (e->type.is_bool()) return true;
  switch (e->op) {
    case Op::constant: return e->integer >= 0 && e->real >= 0;
    case Op::variable: return e->type.is_index();
    case Op::abs: return true;
    case Op::cast: return (e->type.bits >= 32 || e->type.is_float()) && holds(e->args[0]);
    case Op::max: return holds(e->args[1]) || holds(e->args[0]);
    case Op::select: return holds(e->args[1]) && holds(e->args[2]);
    case Op::add:
    case Op::mul:
    case Op::min:
    case Op::ceil:
    case Op::floor: return std::ranges::all_of(e->args, holds);
    case Op::read: break;
    default: return false;
  }
  const tensor::Definition& stage = *tensor::tensor_of(e).definition();
  if (stage.is_input() || stage.is_fold()) return false;
  if (!stage.reduction) return holds(stage.body[e->integer]);
  const tensor::Reduction& reduction = *stage.reduction;
  const std::optional<Op> op = reduction.combiner->single_op(0);
  return (op == Op::add || op == Op::max) && reduction.initial.empty() &&
         holds(
             ir::substitute(stage.body[e->integer], {{reduction.results[0], reduction.values[0]}}));
}

}  // namespace

/// A symbolic float, as exporters write in `floor(size * 0.5)`.
struct Host::Fraction {
  Expr numerator;
  std::int64_t denominator = 1;

  /// Whether the float has this very value, not merely the same floor and ceiling.
  bool exact() const { return std::has_single_bit(static_cast<std::uint64_t>(denominator)); }
};

Expr element_of(const Array& array, std::int64_t position) {
  const DType type = array.type();
  std::uint64_t bits = 0;
  std::memcpy(&bits, array.data<char>() + position * type.bytes(), type.bytes());
  return type.is_float() ? ir::real_constant(type, runtime::float_from_bits(type, bits))
                         : ir::constant(type, static_cast<std::int64_t>(bits));
}

void Host::add_source(const Tensor& placeholder, std::function<Array()> values, bool is_input) {
  sources_[placeholder.definition()] = {std::move(values), is_input};
}

void Host::in_body(const std::function<void()>& work) {
  const OnExit forget([&, outer = known_] { known_ = outer; });
  work();
}

bool Host::reads_data(const Expr& e) {
  const auto is_data = [&](const Definition& stage) {
    const auto source = sources_.find(stage);
    return source != sources_.end() ? source->second.is_input : stage->is_input();
  };
  return ir::contains(e, [&](const Expr& part) {
    if (part->op != Op::read) return false;
    const Tensor tensor = tensor::tensor_of(part);
    const auto [entry, is_new] = is_data_.try_emplace(tensor.definition());
    if (is_new) entry->second = std::ranges::any_of(tensor::dependencies({tensor}), is_data);
    return entry->second;
  });
}

Expr Host::condition(const Expr& e) {
  try {
    if (!reads_data(e)) return evaluate(e);
  } catch (const OnDevice&) {
    return e;
  }
  return e;
}

Expr Host::evaluate(const Expr& e) {
  Values known;
  depth_ = 0;
  try {
    const Expr value = evaluate(e, known);
    return value->type == u64 && value->integer < 0 ? highest(index_type) : as_index(value);
  } catch (const OnDevice&) {
    if (deferral_ == Deferral::nothing || !e->type.is_integer()) throw;
    return size_for(e);
  }
}

Expr Host::constant(const Expr& e) {
  const OnExit resume(
      [&, usual = std::exchange(deferral_, Deferral::nothing)] { deferral_ = usual; });
  return fixed(evaluate(e));
}

Expr Host::fixed(const Expr& value) {
  if (is_constant(value)) return value;
  if (sizes_.depends_on_data(value)) {
    throw OnDevice(
        fmt::format("it needs the value of {} before the model runs, but that depends on the data",
                    value.to_string()));
  }
  if (!value->type.is_float()) return ir::constant(value->type, sizes_.constant(value));
  std::vector<Expr> args;
  for (const Expr& arg : value->args) args.push_back(fixed(arg));
  return fold(ir::with_args(value, std::move(args)));
}

Expr Host::as_size(const Expr& value) {
  const auto [entry, is_new] = known_.sizes.try_emplace(value);
  if (!is_new) return entry->second;
  return entry->second = new_size(value, sizes_.upper_bound(value).value_or(largest_size));
}

Expr Host::new_size(const Expr& value, std::int64_t most) {
  Var size = builder_.size_from(compute("size", {}, [&] { return value; }), most);
  sizes_.add_computed(size, most);
  return size;
}

// Sizes are never negative, so a number that may be is the difference of two.
Expr Host::size_for(const Expr& value) {
  const auto [entry, is_new] = known_.sizes.try_emplace(value);
  if (!is_new) return entry->second;
  has_deferred_ = true;
  const auto size_of = [&](const Expr& part) { return new_size(max(part, 0), largest_size); };
  const Expr clamped = select(value > largest_size, largest_size, cast(i64, value));
  const Expr positive = size_of(clamped);
  int budget = 100;
  return entry->second = is_natural(value, budget)
                             ? positive
                             : positive - size_of(-max(clamped, -largest_size));
}

bool Host::is_deferred(const Tensor& tensor, const std::vector<Expr>& index) {
  if (deferral_ == Deferral::nothing) return false;
  const tensor::Definition& stage = *tensor.definition();
  const auto is_one = [](const Expr& size) { return size.constant() == 1; };
  const bool is_scalar = deferral_ == Deferral::scalars && std::ranges::all_of(stage.shape, is_one);
  const bool defers =
      stage.is_input() ? is_scalar || tensor.type().is_float() : stage.reduction.has_value();
  return defers && reads_data(tensor(index));
}

Expr Host::read(const Tensor& tensor, const std::vector<Expr>& index) {
  const int depth = depth_;
  try {
    if (is_deferred(tensor, index)) {
      has_deferred_ = true;
      throw OnDevice("it needs the value of " + tensor.name() + " before the model runs");
    }
    Integers position;
    for (const Expr& i : index) position.push_back(fixed(i)->integer);
    return element(tensor, position);
  } catch (const OnDevice&) {
    if (deferral_ == Deferral::nothing || !tensor.type().is_integer()) throw;
    depth_ = depth;
    return size_for(tensor(index));
  }
}

Expr Host::evaluate(const Expr& e, Values& known) {
  if (is_constant(e)) return e;
  if (const auto found = known.find(e); found != known.end()) return found->second;
  if (e->op == Op::variable) return e;
  if (++steps_ > most_steps || ++depth_ > most_depth) {
    throw InputError("a shape or an axis takes too long to work out");
  }
  std::vector<Expr> args;
  Expr value;
  for (const Expr& arg : e->args) {
    args.push_back(evaluate(arg, known));
    if (e->op == Op::select && is_constant(args[0])) {
      value = evaluate(e->args[ir::is_true(args[0]) ? 1 : 2], known);
      break;
    }
  }
  if (e->op == Op::read) {
    value = read(tensor::tensor_of(e), args);
  } else if (!value.defined()) {
    value = apply(e, std::move(args));
  }
  --depth_;
  return known[e] = value;
}

Expr Host::apply(const Expr& e, std::vector<Expr> args) {
  const Op op = e->op;
  const DType type = e->type;
  const auto typed = [&](const Expr& value) {
    const Expr simple = sizes_.simplify(value);
    if (!type.is_bool()) return is_constant(simple) ? ir::constant(type, simple->integer) : simple;
    const std::optional<bool> decided = sizes_.decide(simple);
    return decided ? Expr(*decided) : simple;
  };

  if (!std::ranges::all_of(args, is_constant)) {
    const DType from = e->args.back()->type;
    const bool arithmetic =
        ir::is_arithmetic(op) || ir::is_comparison(op) || op == Op::select || op == Op::neg;
    const bool logic = type.is_bool() && ir::is_bitwise(op);
    if (logic || (arithmetic && holds_sizes(from))) {
      std::ranges::transform(args, args.begin(), as_index);
      // Sizes are worked out with floor division, which is the same for these signs.
      if (op != Op::trunc_div && op != Op::trunc_mod) return typed(ir::make(op, args));
      if (sizes_.decide(args[0] >= 0).value_or(false) && sizes_.decide(args[1] >= 0) == true) {
        return typed(op == Op::trunc_div ? args[0] / args[1] : args[0] % args[1]);
      }
    } else if (op == Op::abs && holds_sizes(type)) {
      return typed(sizes_.larger(args[0], -args[0]));
    } else if (op == Op::cast && type.is_bool() && holds_sizes(from)) {
      return typed(args[0] != 0);
    } else if (op == Op::cast && holds_sizes(type)) {
      if (holds_sizes(from)) return args[0];
      if (from.is_bool()) return select(args[0], 1, 0);
      const std::optional<Fraction> f = fraction(args[0]);
      if (f && (f->denominator == 1 || sizes_.decide(f->numerator >= 0) == true)) {
        return typed(f->numerator / f->denominator);
      }
    } else if (type == f32 || type == f64) {
      // Each step is kept only if it is a fraction, so that no float formula grows long.
      if (Expr real = ir::with_args(e, args); fraction(real)) return real;
    }
  }
  for (std::size_t i = 0; i < args.size(); ++i) {
    args[i] = fixed(args[i]);
    if (args[i]->type.is_index()) args[i] = ir::constant(e->args[i]->type, args[i]->integer);
  }
  return fold(ir::with_args(e, std::move(args)));
}

std::optional<Host::Fraction> Host::fraction(const Expr& real) {
  if (real->type == index_type) return Fraction{real};
  if ((real->type != f32 && real->type != f64) || ++steps_ > most_steps) return std::nullopt;
  if (is_constant(real)) {
    for (std::int64_t by = 1; by <= largest_denominator; by *= 2) {
      const double scaled = real->real * static_cast<double>(by);
      if (scaled == std::floor(scaled) && std::abs(scaled) < largest_numerator) {
        return Fraction{static_cast<std::int64_t>(scaled), by};
      }
    }
    return std::nullopt;
  }
  const std::optional<Fraction> a = fraction(real->args.front());
  const std::optional<Fraction> b = real->args.size() > 1 ? fraction(real->args[1]) : a;
  if (!a || !b) return std::nullopt;
  const auto& [p, q] = *a;
  const auto& [r, s] = *b;
  const bool rounds = real->op == Op::floor || real->op == Op::ceil;
  if (!rounds && !(a->exact() && b->exact())) return std::nullopt;
  Fraction result;
  switch (real->op) {
    case Op::cast: result = *a; break;
    case Op::floor: result = {p / q}; break;
    case Op::ceil: result = {ceil_div(p, q)}; break;
    case Op::add: result = {p * s + r * q, q * s}; break;
    case Op::sub: result = {p * s - r * q, q * s}; break;
    case Op::mul: result = {p * r, q * s}; break;
    case Op::div:
      if (r.constant().value_or(0) <= 0) return std::nullopt;
      result = {p * s, q * *r.constant()};
      break;
    default: return std::nullopt;
  }
  if (result.denominator > largest_denominator) return std::nullopt;
  result.numerator = sizes_.simplify(result.numerator);
  const Expr fits = result.numerator < largest_numerator && result.numerator > -largest_numerator;
  if (sizes_.decide(fits) == false) return std::nullopt;
  sizes_.require(fits, "a size is too large for the float arithmetic that is done on it");
  return result;
}

Expr Host::element(const Tensor& tensor, const Integers& index) {
  const tensor::Definition& definition = *tensor.definition();
  Values known;
  for (std::size_t axis = 0; axis < index.size(); ++axis) {
    const Expr& size = tensor.shape()[axis];
    if (index[axis] < 0 || index[axis] >= size.constant().value_or(0)) {
      sizes_.require(Expr(index[axis]) >= 0 && Expr(index[axis]) < size,
                     "a shape or an axis is read from index {} of a list of {}", index[axis],
                     size.to_string());
    }
  }
  if (const auto source = sources_.find(tensor.definition()); source != sources_.end()) {
    const Array array = source->second.values();
    std::int64_t position = 0;
    for (std::size_t i = 0; i < index.size(); ++i)
      position = position * array.shape()[i] + index[i];
    return element_of(array, position);
  }
  if (definition.is_input() || definition.is_scatter() || definition.is_fold() ||
      definition.moved_to.defined()) {
    throw OnDevice(fmt::format(
        "a shape or an axis depends on the result of {}, which only the device computes",
        definition.name));
  }

  const std::tuple key(tensor.definition(), tensor.component(), index, deferral_);
  if (known_.elements.contains(key)) return known_.elements.at(key);
  for (std::size_t i = 0; i < index.size(); ++i) known[definition.axes[i]] = index[i];
  if (definition.reduction) {
    const Tuple results = combine(definition, known);
    for (std::size_t i = 0; i < results.size(); ++i) {
      known[definition.reduction->results[i]] = results[i];
    }
  }
  return known_.elements[key] = evaluate(definition.body.at(tensor.component()), known);
}

Tuple Host::combine(const tensor::Definition& definition, const Values& axes) {
  const tensor::Reduction& reduction = definition.reduction.value();
  const ir::Combiner& combiner = *reduction.combiner;
  const auto evaluate_all = [&](Tuple tuple, Values known) {
    for (Expr& e : tuple) e = evaluate(e, known);
    return tuple;
  };
  std::vector<tensor::ReduceAxis> loops = reduction.axes;
  if (const tensor::Scan* scan = definition.scan()) {
    const Var& axis = scan->axis;
    const auto place = std::ranges::find(definition.axes, axis.node(), &Var::node);
    const Expr& size = definition.shape.at(place - definition.axes.begin());
    const Expr own = scan->exclusive ? 0 : 1;
    loops = {scan->reverse ? tensor::ReduceAxis{axis, axis + 1 - own, size - axis - 1 + own}
                           : tensor::ReduceAxis{axis, 0, axis + own}};
  }

  Tuple total =
      evaluate_all(reduction.initial.empty() ? combiner.identity : reduction.initial, axes);
  const std::function<void(std::size_t, Values)> loop = [&](std::size_t level, Values known) {
    if (level < loops.size()) {
      const Tuple bounds = evaluate_all({loops[level].begin, loops[level].extent}, axes);
      const std::int64_t begin = fixed(bounds[0])->integer;
      const std::int64_t extent = fixed(bounds[1])->integer;
      for (std::int64_t i = 0; i < extent; ++i) {
        known[loops[level].var] = begin + i;
        loop(level + 1, known);
      }
    } else if (ir::is_true(fixed(evaluate(reduction.where, known)))) {
      Values operands;
      for (std::size_t i = 0; i < total.size(); ++i) {
        operands[combiner.earlier[i]] = total[i];
        operands[combiner.later[i]] = evaluate(reduction.values[i], known);
      }
      total = evaluate_all(combiner.result, std::move(operands));
    }
  };
  loop(0, axes);
  return total;
}

}  // namespace warpfold::graph::onnx
