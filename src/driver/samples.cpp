#include "driver/samples.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "arith/simplify.h"
#include "runtime/half.h"
#include "scheduling/graph.h"
#include "tensor/definition.h"

namespace warpfold::driver {
namespace {

using Role = ir::ProgramParameter::Role;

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

/// A row-major complex array as a real one, with a last axis for its two parts.
Array parts_of(const Array& array) {
  if (!array.type().is_complex()) return array;
  std::vector<std::int64_t> shape = array.shape();
  shape.push_back(2);
  return Array::view(array.data(), std::move(shape), array.type().part());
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

/// `indices` is the size of the smallest axis if integers may be used as indices, or else 0.
void randomize(const Array& array, std::int64_t indices, bool factors, std::mt19937_64& random) {
  const DType type = array.type();
  for (std::int64_t i = 0; i < array.size(); ++i) {
    const auto below = [&](std::int64_t count) -> std::int64_t { return random() % count; };
    // Multiples of 1/64 up to 4 fit every float type, and long sums of them are exact in f32.
    const auto real = [&] {
      const double value = static_cast<double>(below(512) - 256) / 64;
      return factors ? std::copysign(0.75 + std::abs(value) / 8, value) : value;
    };
    const std::uint64_t bits = type.is_float()  ? runtime::float_to_bits(type, real())
                               : type.is_bool() ? below(2)
                               : indices > 0    ? below(std::min<std::int64_t>(indices, 100))
                                                : below(100) - (type.is_signed() ? 50 : 0);
    std::memcpy(array.data<std::byte>() + i * type.bytes(), &bits, type.bytes());
  }
}

std::uint64_t bits_at(const Array& array, std::int64_t element) {
  std::uint64_t bits = 0;
  const int bytes = array.type().bytes();
  std::memcpy(&bits, array.data<std::byte>() + element * bytes, bytes);
  return bits;
}

double real_at(const Array& array, std::int64_t element) {
  return runtime::float_from_bits(array.type(), bits_at(array, element));
}

std::string text_at(const Array& array, std::int64_t element) {
  const DType type = array.type();
  if (type == f64) return fmt::to_string(real_at(array, element));
  if (type.is_float()) return fmt::to_string(static_cast<float>(real_at(array, element)));
  const std::uint64_t bits = bits_at(array, element);
  const int unused = 64 - type.bits;
  return type.is_signed() ? fmt::to_string(static_cast<std::int64_t>(bits << unused) >> unused)
                          : fmt::to_string(bits);
}

/// A fault unless every element `agrees`. `other` introduces the value in `b`.
template <class Agrees>
std::optional<Fault> compare(Fault::Kind kind, const std::string& name, const Array& a,
                             const Array& b, std::string_view other, const Agrees& agrees) {
  std::int64_t count = 0;
  std::int64_t first = 0;
  for (std::int64_t i = a.size() - 1; i >= 0; --i) {
    if (agrees(i)) continue;
    ++count;
    first = i;
  }
  if (count == 0) return std::nullopt;
  std::vector<std::int64_t> position = a.shape();
  for (std::size_t d = 0; d < position.size(); ++d) {
    position[d] = first / a.strides()[d] % position[d];
  }
  return Fault{kind, fmt::format("{}[{}] is {}, but {} {} ({} of {} elements differ)", name,
                                 fmt::join(position, ", "), text_at(a, first), other,
                                 text_at(b, first), count, a.size())};
}

/// What the coarsest float type on the way to `output` allows.
double default_tolerance(const Tensor& output) {
  double tolerance = 0;
  for (const auto& definition : tensor::dependencies({output})) {
    if (definition->is_input()) continue;
    for (const DType whole : definition->types) {
      const DType type = whole.part();
      const double own = type == bf16 ? 0x1p-7 : type == f16 ? 0x1p-10 : type == f32 ? 2e-5 : 1e-12;
      if (type.is_float()) tolerance = std::max(tolerance, own);
    }
  }
  return tolerance;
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
                         const CheckOptions& options) {
  Samples samples;
  std::int64_t smallest_axis = std::numeric_limits<std::int64_t>::max();
  for (const ir::ProgramParameter& parameter : program.parameters) {
    if (parameter.role == Role::scalar) continue;
    samples.arrays.emplace_back(sizes_of(parameter.shape, options), parameter.type());
    for (const std::int64_t size : samples.arrays.back().shape()) {
      smallest_axis = std::min(smallest_axis, size);
    }
  }
  std::mt19937_64 random(options.seed);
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
      randomize(parts_of(*array), program.error_word ? smallest_axis : 0, multiplies(op), random);
    }
    samples.arguments.emplace_back(*array++);
  }
  return samples;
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

std::optional<Fault> compare_seeds(const std::string& name, const Array& first,
                                   const Array& second) {
  if (first.type().is_complex()) return compare_seeds(name, parts_of(first), parts_of(second));
  std::optional<Fault> fault =
      compare(Fault::Kind::unstable_result, name, first, second, "with another seed",
              [&](std::int64_t i) { return bits_at(first, i) == bits_at(second, i); });
  if (fault) fault->message += ": it depends on an absent lane or on a value that was never set";
  return fault;
}

std::optional<Fault> compare_with_reference(const Tensor& output, const Array& actual,
                                            const Array& reference, const CheckOptions& options,
                                            double& error) {
  if (actual.type().is_complex()) {
    return compare_with_reference(output, parts_of(actual), parts_of(reference), options, error);
  }
  const auto fault_unless = [&](const auto& agrees) {
    return compare(Fault::Kind::wrong_result, output.name(), actual, reference,
                   "the reference gives", agrees);
  };
  const std::vector<double> got = actual.values();
  const std::vector<double> wanted = reference.values();
  const DType type = actual.type();
  const auto rounded = [&](double value) {
    return type.is_float() ? runtime::float_from_bits(type, runtime::float_to_bits(type, value))
                           : value;
  };
  double scale = 0;
  for (const double value : wanted) {
    if (std::abs(value) > scale && std::isfinite(rounded(value))) scale = std::abs(value);
  }
  const double usual = default_tolerance(output);
  const double underflow = type == f16 ? 0x1p-24 : type == f64 ? 1e-307 : 1e-37;
  const double relative = options.relative_tolerance.value_or(usual);
  const double absolute = options.absolute_tolerance.value_or(usual * scale + underflow);

  return fault_unless([&](std::int64_t i) {
    double difference = std::abs(got[i] - wanted[i]);
    const bool finite = std::isfinite(difference);
    if (!finite) {
      const bool same = std::isnan(wanted[i]) ? std::isnan(got[i]) : got[i] == rounded(wanted[i]);
      difference = same ? 0 : std::numeric_limits<double>::infinity();
    }
    error = std::max(error, scale > 0 ? difference / scale : difference);
    if (!type.is_float()) return bits_at(actual, i) == bits_at(reference, i);
    return finite ? difference <= absolute + relative * std::abs(wanted[i]) : difference == 0;
  });
}

}  // namespace warpfold::driver
