#include "driver/check/samples.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <set>

#include "arith/simplify.h"
#include "driver/check/compare.h"
#include "driver/check/formulas.h"
#include "runtime/half.h"
#include "runtime/index_error.h"
#include "scheduling/graph.h"
#include "tensor/definition.h"
#include "tensor/reference.h"

namespace warpfold::driver {
namespace {

using Role = ir::ProgramParameter::Role;

constexpr std::int64_t usual_limit = 100;

double value_named(const std::string& name, const CheckOptions& options) {
  const auto found = options.sizes.find(name);
  if (found != options.sizes.end()) return found->second;
  throw InputError(fmt::format(
      "cannot generate inputs without a value for {}. Give it in the option sizes, which takes "
      "scalars too, or give the inputs",
      name));
}

std::int64_t integer_named(const std::string& name, const CheckOptions& options) {
  const double value = value_named(name, options);
  if (std::abs(value) < 0x1p63 && value == std::floor(value))
    return static_cast<std::int64_t>(value);
  throw InputError(fmt::format("{} must be an integer of at most 64 bits, not {}", name, value));
}

std::vector<std::int64_t> sizes_of(const std::vector<Expr>& shape, const CheckOptions& options) {
  std::vector<std::int64_t> sizes;
  for (const Expr& size : shape) {
    const Expr known = ir::rewrite(size, [&](const Expr& e) {
      if (e->op != ir::Op::variable) return e;
      return ir::constant(e.type(), integer_named(e->name, options));
    });
    sizes.push_back(ir::as_integer(arith::simplify(known)).value());
  }
  return sizes;
}

/// Whether a stage keeps a running product of floats, which overflows unless they are near 1.
bool multiplies(const Operator& op) {
  if (op.variants().empty()) return false;
  return std::ranges::any_of(op.variants()[0].schedule.graph().stages, [](const auto& node) {
    const auto& reduction = node.definition.reduction;
    return reduction && !node.definition.is_fold() && !reduction->results[0]->type.is_integer() &&
           reduction->combiner->single_op(0) == ir::Op::mul;
  });
}

/// Integers lie in `0 .. limit - 1`, or with no limit in a small range about zero. The last is the
/// largest, so that a lone length, or the last of some offsets, makes its loop run.
void randomize(const Array& array, std::optional<std::int64_t> limit, bool factors,
               std::mt19937_64& random) {
  const DType type = array.type();
  const int value_bits = std::min(type.bits - (type.is_signed() ? 1 : 0), 62);
  const std::int64_t count = std::min(limit.value_or(usual_limit), std::int64_t{1} << value_bits);
  const std::int64_t least = !limit && type.is_signed() ? -count / 2 : 0;
  for (std::int64_t i = 0, size = array.size(); i < size; ++i) {
    const auto below = [&](std::int64_t end) -> std::int64_t { return random() % end; };
    // Multiples of 1/64 up to 4 fit every float type but fp8, and long sums of them are exact in
    // f32.
    const auto real = [&] {
      const double value = static_cast<double>(below(512) - 256) / 64;
      return factors ? std::copysign(0.75 + std::abs(value) / 8, value) : value;
    };
    const std::uint64_t bits = type.is_float()  ? runtime::float_to_bits(type, real())
                               : type.is_bool() ? below(2)
                                                : least + (i + 1 < size ? below(count) : count - 1);
    std::memcpy(array.data<std::byte>() + i * type.bytes(), &bits, type.bytes());
  }
}

/// The limits worth trying for indices, lengths and offsets, the largest first.
std::vector<std::int64_t> candidate_limits(const std::vector<Array>& arrays) {
  std::set<std::int64_t, std::greater<>> limits{1};
  for (const Array& array : arrays) {
    for (const std::int64_t size : array.shape()) {
      limits.insert(size + 1);
      // An index may be scaled, or added to another.
      for (std::int64_t part = size; part > 0; part /= 2) limits.insert(part);
    }
  }
  limits.insert(usual_limit);
  return {limits.begin(), limits.end()};
}

/// Gives each of `integers` the widest range with which `in_range` holds, or else zeros. They first
/// narrow together, since a failure does not say which of them caused it.
void fit_integers(const std::vector<Array>& integers, const std::vector<std::int64_t>& limits,
                  std::uint64_t seed, const std::function<bool()>& in_range) {
  const auto generate = [&](std::size_t i, std::int64_t limit) {
    std::mt19937_64 random(seed + i + 1);
    randomize(integers[i], limit, false, random);
  };
  const auto common = std::ranges::find_if(limits, [&](std::int64_t limit) {
    for (std::size_t i = 0; i < integers.size(); ++i) generate(i, limit);
    return in_range();
  });
  if (common == limits.end() || integers.size() == 1) return;
  for (std::size_t i = 0; i < integers.size(); ++i) {
    const auto own = std::find_if(limits.begin(), common, [&](std::int64_t limit) {
      generate(i, limit);
      return in_range();
    });
    generate(i, *own);
  }
}

bool reads_in_range(const Operator& op, const Samples& samples) {
  try {
    tensor::evaluate(formulas_of(op), samples.arguments);
    return true;
  } catch (const runtime::IndexError&) {
    return false;
  }
}

template <class Visit>
void for_each_element(const Array& view, const Visit& visit) {
  const auto walk = [&](const auto& self, std::byte* at, std::size_t axis) -> void {
    if (axis == view.shape().size()) return visit(at);
    for (std::int64_t i = 0; i < view.shape()[axis]; ++i) {
      self(self, at + i * view.strides()[axis] * view.type().bytes(), axis + 1);
    }
  };
  if (view.size() > 0) walk(walk, view.data<std::byte>(), 0);
}

}  // namespace

Samples generate_samples(const Operator& op, const ir::Program& program,
                         const CheckOptions& options,
                         const std::function<bool(const Samples&)>& runs_in_range) {
  Samples samples;
  for (const ir::ProgramParameter& parameter : program.parameters) {
    if (parameter.role == Role::scalar) continue;
    samples.arrays.emplace_back(sizes_of(parameter.shape, options), parameter.type());
  }
  std::mt19937_64 random(options.seed);
  std::vector<Array> integers;
  auto array = samples.arrays.begin();
  for (const ir::ProgramParameter& parameter : program.parameters) {
    if (parameter.role == Role::scalar) {
      const std::string name = parameter.scalar.name();
      samples.arguments.push_back(parameter.scalar.type().is_float()
                                      ? Argument(value_named(name, options))
                                      : Argument(integer_named(name, options)));
      continue;
    }
    if (parameter.role == Role::input) {
      randomize(parts_of(*array), std::nullopt, multiplies(op), random);
      if (array->type().is_integer() && !array->type().is_bool()) integers.push_back(*array);
    }
    samples.arguments.emplace_back(*array++);
  }
  if (program.error_word && !integers.empty()) {
    fit_integers(integers, candidate_limits(samples.arrays), options.seed, [&] {
      return op.variants().empty() ? runs_in_range(samples) : reads_in_range(op, samples);
    });
  }
  return samples;
}

std::vector<std::string> unknown_sizes(const ir::Program& program, const CheckOptions& options) {
  std::set<std::string> known;
  for (const Var& scalar : ir::scalars_of(program)) known.insert(scalar.name());
  known.erase(ir::cpu_threads().name());
  std::vector<std::string> notes;
  for (const auto& [name, value] : options.sizes) {
    if (known.contains(name)) continue;
    notes.push_back(fmt::format("sizes gives {}, but the operator has no such size or scalar{}{}",
                                name, known.empty() ? "" : ", only ", fmt::join(known, ", ")));
  }
  return notes;
}

void spoil(const Array& view, std::uint64_t seed) {
  const int bytes = view.type().bytes();
  const int pattern = view.type().is_bool() ? static_cast<int>(seed % 2) : seed % 2 ? 0xde : 0x5e;
  for_each_element(view, [&](std::byte* at) { std::memset(at, pattern, bytes); });
}

void fill(const Array& view, const Array& values) {
  const int bytes = view.type().bytes();
  const std::byte* next = values.data<std::byte>();
  for_each_element(view, [&](std::byte* at) {
    std::memcpy(at, next, bytes);
    next += bytes;
  });
}

}  // namespace warpfold::driver
