#include "tensor/tape.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <ranges>

#include "runtime/half.h"
#include "runtime/index_error.h"
#include "runtime/interrupt.h"

namespace warpfold::tensor {
namespace {

using ir::Op;

// Elements are copied to and from the low bytes of a word.
static_assert(std::endian::native == std::endian::little);

[[noreturn]] void unsupported(Op op) {
  throw InputError(fmt::format("a definition cannot use {}", ir::op_name(op)));
}

std::int64_t wrap(DType type, std::uint64_t bits) {
  if (type.is_bool()) return bits != 0 ? 1 : 0;
  const int spare = 64 - type.bits;
  return type.is_signed() ? static_cast<std::int64_t>(bits << spare) >> spare
                          : static_cast<std::int64_t>((bits << spare) >> spare);
}

double round_to(DType type, double x) {
  if (type == f64) return x;
  if (type == f32) return static_cast<float>(x);
  return runtime::float_from_bits(type, runtime::float_to_bits(type, x));
}

std::uint64_t to_bits(DType type, Value value) {
  return type.is_float() ? runtime::float_to_bits(type, value.real) : value.integer;
}

Value from_bits(DType type, std::uint64_t bits) {
  if (type.is_float()) {
    return {.real = runtime::float_from_bits(type, bits & (~std::uint64_t{0} >> (64 - type.bits)))};
  }
  return {.integer = wrap(type, bits)};
}

void store_at(char* address, DType type, Value value) {
  const std::uint64_t bits = to_bits(type, value);
  std::memcpy(address, &bits, type.bytes());
}

Value load_at(const char* address, DType type) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, address, type.bytes());
  return from_bits(type, bits);
}

double integer_to_real(std::int64_t value, DType from, DType to) {
  const bool negative = from.is_signed() && value < 0;
  std::uint64_t magnitude = negative ? 0 - static_cast<std::uint64_t>(value) : value;
  // Bits that a double would round away are gathered into one, so that `to` rounds only once.
  constexpr std::uint64_t lost = 0x7ff;
  if (to != f64 && magnitude >> 53 != 0 && (magnitude & lost) != 0) {
    magnitude = (magnitude & ~lost) | (lost + 1);
  }
  const auto real = static_cast<double>(magnitude);
  return round_to(to, negative ? -real : real);
}

std::int64_t real_to_integer(double x, DType to) {
  if (to.is_bool()) return x != 0 ? 1 : 0;
  if (std::isnan(x)) return 0;
  const int width = to.bits - (to.is_signed() ? 1 : 0);
  const auto most = static_cast<std::int64_t>(~std::uint64_t{0} >> (64 - width));
  if (x >= std::ldexp(1.0, width)) return most;
  if (x >= 0) return static_cast<std::int64_t>(static_cast<std::uint64_t>(x));
  if (!to.is_signed()) return 0;
  return x <= -std::ldexp(1.0, width) ? -most - 1 : static_cast<std::int64_t>(x);
}

template <class T>
bool compare(Op op, T a, T b) {
  if (op == Op::eq) return a == b;
  if (op == Op::ne) return a != b;
  return op == Op::lt ? a < b : a <= b;
}

// Takes -0 to be less than +0.
double extreme(bool greatest, double a, double b) {
  const bool less = a == b ? std::signbit(a) : a < b;
  return less == greatest ? b : a;
}

double on_reals(Op op, double a, double b, double c) {
  switch (op) {
    case Op::add: return a + b;
    case Op::sub: return a - b;
    case Op::mul: return a * b;
    case Op::div: return a / b;
    case Op::min:
    case Op::max: return std::isunordered(a, b) ? a + b : extreme(op == Op::max, a, b);
    case Op::min_number:
    case Op::max_number:
      if (std::isunordered(a, b)) return std::isnan(a) ? b : a;
      return extreme(op == Op::max_number, a, b);
    case Op::neg: return -a;
    case Op::abs: return std::abs(a);
    case Op::floor: return std::floor(a);
    case Op::ceil: return std::ceil(a);
    case Op::round: return std::nearbyint(a);
    case Op::fma: return std::fma(a, b, c);
    case Op::sqrt: return std::sqrt(a);
    case Op::exp:
    case Op::fast_exp: return std::exp(a);
    case Op::exp2:
    case Op::fast_exp2: return std::exp2(a);
    case Op::expm1: return std::expm1(a);
    case Op::log: return std::log(a);
    case Op::log1p: return std::log1p(a);
    case Op::tanh: return std::tanh(a);
    case Op::erf: return std::erf(a);
    case Op::sin: return std::sin(a);
    case Op::cos: return std::cos(a);
    case Op::pow: return std::pow(a, b);
    case Op::fast_reciprocal: return 1 / a;
    default: unsupported(op);
  }
}

std::uint64_t divide(Op op, DType type, std::int64_t a, std::int64_t b) {
  const bool wants_quotient = op == Op::div || op == Op::trunc_div;
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  if (b == 0) return 0;
  if (!type.is_signed()) return wants_quotient ? x / y : x % y;
  if (b == -1) return wants_quotient ? 0 - x : 0;
  const bool step_down = (op == Op::div || op == Op::mod) && a % b != 0 && (a < 0) != (b < 0);
  return wants_quotient ? a / b - (step_down ? 1 : 0) : a % b + (step_down ? b : 0);
}

std::uint64_t on_integers(Op op, DType type, std::int64_t a, std::int64_t b) {
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  switch (op) {
    case Op::add: return x + y;
    case Op::sub: return x - y;
    case Op::mul: return x * y;
    case Op::div:
    case Op::mod:
    case Op::trunc_div:
    case Op::trunc_mod: return divide(op, type, a, b);
    case Op::min:
    case Op::max: return (type.is_signed() ? a < b : x < y) == (op == Op::min) ? x : y;
    case Op::bit_and: return x & y;
    case Op::bit_or: return x | y;
    case Op::bit_xor: return x ^ y;
    case Op::bit_not: return type.is_bool() ? x ^ 1 : ~x;
    case Op::shl: return x << (y % type.bits);
    case Op::shr: return type.is_signed() ? a >> (y % type.bits) : x >> (y % type.bits);
    case Op::neg: return 0 - x;
    case Op::abs: return a < 0 ? 0 - x : x;
    default: unsupported(op);
  }
}

Value plus_dot(DType type, Value sum, std::uint64_t left, std::uint64_t right) {
  for (int bit = 0; bit < u32.bits; bit += type.is_float() ? 16 : 8) {
    if (type.is_float()) {
      sum.real +=
          from_bits(bf16, left >> bit & 0xffff).real * from_bits(bf16, right >> bit & 0xffff).real;
    } else {
      sum.integer += wrap(u8, left >> bit) * wrap(i8, right >> bit);
    }
  }
  return type.is_float() ? Value{.real = round_to(type, sum.real)}
                         : Value{.integer = wrap(type, sum.integer)};
}

}  // namespace

Value convert(Value value, DType from, DType to) {
  if (to.is_float()) {
    return {.real = from.is_float() ? round_to(to, value.real)
                                    : integer_to_real(value.integer, from, to)};
  }
  return {.integer = from.is_float() ? real_to_integer(value.real, to) : wrap(to, value.integer)};
}

void store(const Array& array, std::int64_t offset, Value value) {
  char* const element = array.data<char>() + offset * array.type().bytes();
  const DType part = array.type().part();
  store_at(element, part, value);
  if (array.type().is_complex()) store_at(element + part.bytes(), part, {.real = value.imaginary});
}

Tape::Tape(const Tuple& expressions, const Environment& environment)
    : in_f64_(environment.in_f64),
      tracks_errors_(environment.errors),
      results_(expressions.size()) {
  std::unordered_map<const ir::Node*, const Step*> step_of;
  const auto add_step = [&](const Expr& e) {
    if (step_of.contains(e.node())) return;
    Step step{.expr = e, .value = {e->integer, e->real}};
    for (const Expr& arg : e->args) step.operands.push_back(step_of.at(arg.node()));
    if (e->op == Op::variable) step.variable = environment.variable(e);
    if (e->op == Op::read) step.tensor = environment.tensor(e);
    if (e->op == Op::read && tracks_errors_) step.errors = environment.errors(e);
    step_of[e.node()] = steps_.emplace_back(std::make_unique<Step>(std::move(step))).get();
  };
  for (const Expr& e : expressions) {
    ir::visit(e, add_step);
    roots_.push_back(step_of.at(e.node()));
  }
}

const std::vector<Value>& Tape::run() {
  runtime::poll_interrupt();
  for (const auto& step : steps_) {
    execute(*step);
    if (tracks_errors_) step->value.error = error_of(*step);
  }
  for (std::size_t i = 0; i < roots_.size(); ++i) {
    if (const Step* bad = roots_[i]->bad_read) {
      if (bad->variable != nullptr) throw runtime::IndexError(*bad->variable->failure);
      std::vector<std::int64_t> indices;
      for (const Step* index : bad->operands) indices.push_back(index->value.integer);
      throw runtime::IndexError(
          fmt::format("in `{}`, the index [{}] is out of range for {}, whose shape is [{}]",
                      bad->expr.to_string(), fmt::join(indices, ", "), bad->expr->name,
                      fmt::join(bad->tensor.shape(), ", ")));
    }
    results_[i] = roots_[i]->value;
  }
  return results_;
}

void Tape::read(Step& step) {
  const Array& tensor = step.tensor;
  std::int64_t offset = 0;
  for (std::size_t d = 0; d < step.operands.size(); ++d) {
    const std::int64_t index = step.operands[d]->value.integer;
    if (index < 0 || index >= tensor.shape()[d]) {
      step.bad_read = &step;
      return;
    }
    offset += index * tensor.strides()[d];
  }
  const char* const element = tensor.data<char>() + offset * tensor.type().bytes();
  const DType part = tensor.type().part();
  step.value = load_at(element, part);
  if (step.errors != nullptr) step.value.error = step.errors[offset];
  if (tensor.type().is_complex()) step.value.imaginary = load_at(element + part.bytes(), part).real;
}

void Tape::execute(Step& step) const {
  const Op op = step.expr->op;
  const auto& operands = step.operands;
  if (op == Op::constant) return;
  if (op == Op::variable) {
    step.value = *step.variable;
    step.bad_read = step.value.failure != nullptr ? &step : nullptr;
    return;
  }
  if (op == Op::select) {
    const Step& taken = *operands[operands[0]->value.integer != 0 ? 1 : 2];
    step.bad_read = operands[0]->bad_read != nullptr ? operands[0]->bad_read : taken.bad_read;
    step.value = taken.value;
    return;
  }
  step.bad_read = nullptr;
  for (const Step* operand : operands) {
    step.bad_read = operand->bad_read;
    if (step.bad_read != nullptr) return;
  }
  if (op == Op::read) return read(step);
  if (operands.empty()) unsupported(op);

  const DType to = step.expr->type;
  const DType from = operands[0]->expr->type;
  const Value a = operands[0]->value;
  const Value b = operands[operands.size() > 1 ? 1 : 0]->value;
  if (op == Op::cast) {
    const bool widens = from.is_float() && to.is_float() && to.bits > from.bits;
    step.value = widens ? a : convert(a, from, to);
  } else if (op == Op::pack) {
    std::uint64_t word = 0;
    for (const Step* part : std::views::reverse(operands)) {
      word = word << from.bits | (to_bits(from, part->value) & ((1U << from.bits) - 1));
    }
    step.value = from_bits(to, word);
  } else if (op == Op::dot) {
    step.value = plus_dot(to, a, b.integer, operands[2]->value.integer);
  } else if (op == Op::complex) {
    step.value = {.real = a.real, .imaginary = b.real};
  } else if (op == Op::real || op == Op::imag) {
    step.value.real = op == Op::real ? a.real : a.imaginary;
  } else if (op == Op::bitcast) {
    step.value = from_bits(to, to_bits(from, a));
  } else if (ir::is_comparison(op)) {
    const bool holds = from.is_float()    ? compare(op, a.real, b.real)
                       : from.is_signed() ? compare(op, a.integer, b.integer)
                                          : compare<std::uint64_t>(op, a.integer, b.integer);
    step.value.integer = holds ? 1 : 0;
  } else if (!to.is_float()) {
    step.value.integer = wrap(to, on_integers(op, to, a.integer, b.integer));
  } else if (const double c = operands.back()->value.real; op == Op::fma && to == f32 && !in_f64_) {
    // Through a double it would round twice.
    step.value.real =
        std::fma(static_cast<float>(a.real), static_cast<float>(b.real), static_cast<float>(c));
  } else {
    step.value.real = round_to(in_f64_ ? f64 : to, on_reals(op, a.real, b.real, c));
  }
}

}  // namespace warpfold::tensor
