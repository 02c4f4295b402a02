#include "driver/check/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/half.h"
#include "tensor/definition.h"

namespace warpfold::driver {
namespace {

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

/// For a half or an fp8 it is one unit in the last place.
double tolerance_of(DType type) {
  if (type.bits < f32.bits) return std::ldexp(1.0, -runtime::narrow_format(type).fraction_bits);
  return type == f32 ? 2e-5 : 1e-12;
}

/// What the coarsest float type on the way to `output` allows.
double default_tolerance(const Tensor& output) {
  double tolerance = 0;
  for (const auto& definition : tensor::dependencies({output})) {
    if (definition->is_input()) continue;
    for (const DType whole : definition->types) {
      const DType type = whole.part();
      if (type.is_float()) tolerance = std::max(tolerance, tolerance_of(type));
    }
  }
  return tolerance;
}

}  // namespace

Array parts_of(const Array& array) {
  if (!array.type().is_complex()) return array;
  std::vector<std::int64_t> shape = array.shape();
  shape.push_back(2);
  return Array::view(array.data(), std::move(shape), array.type().part());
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

std::optional<Fault> compare_with_reference(const Tensor& output, const Array& whole,
                                            const Reference& reference, const CheckOptions& options,
                                            double& error) {
  const Array actual = parts_of(whole);
  const Array expected = parts_of(reference.values);
  const int parts = whole.type().is_complex() ? 2 : 1;
  const auto fault_unless = [&](const auto& agrees) {
    return compare(Fault::Kind::wrong_result, output.name(), actual, expected,
                   "the reference gives", agrees);
  };
  const std::vector<double> got = actual.values();
  const std::vector<double> wanted = expected.values();
  const DType type = actual.type();
  const auto rounded = [&](double value) {
    return type.is_float() ? runtime::float_from_bits(type, runtime::float_to_bits(type, value))
                           : value;
  };
  double scale = 0;
  for (const double value : wanted) {
    if (std::abs(value) > scale && std::isfinite(rounded(value))) scale = std::abs(value);
  }
  const double usual = std::max(default_tolerance(output), reference.least_tolerance);
  const double underflow = type == f16 || type.is_fp8() ? runtime::float_from_bits(type, 1)
                           : type == f64                ? 1e-307
                                                        : 1e-37;
  const double relative = options.relative_tolerance.value_or(usual);
  // A running bound can grow without limit in a long recurrence, so the largest element caps it.
  const auto absolute = [&](std::int64_t i) {
    const double cap = usual * scale;
    const double own = reference.bounds ? reference.bounds->data<double>()[i / parts] : cap;
    return options.absolute_tolerance.value_or(std::fmin(own, cap) + underflow);
  };

  return fault_unless([&](std::int64_t i) {
    double difference = std::abs(got[i] - wanted[i]);
    const bool finite = std::isfinite(difference);
    if (!finite) {
      // In a format with no infinity, what is too large rounds to NaN.
      const double nearest = rounded(wanted[i]);
      const bool same = std::isnan(nearest) ? std::isnan(got[i]) : got[i] == nearest;
      difference = same ? 0 : std::numeric_limits<double>::infinity();
    }
    error = std::max(error, scale > 0 ? difference / scale : difference);
    if (!type.is_float()) return bits_at(actual, i) == bits_at(expected, i);
    return finite ? difference <= absolute(i) + relative * std::abs(wanted[i]) : difference == 0;
  });
}

std::optional<std::string> note_if_vacuous(const std::string& name, const Array& output) {
  if (output.size() == 0) return name + " is empty, so nothing of it was checked";
  const Array parts = parts_of(output);
  if (!parts.type().is_float()) return std::nullopt;
  bool all_nan = true;
  for (std::int64_t i = 0; i < parts.size(); ++i) {
    if (std::isfinite(real_at(parts, i))) return std::nullopt;
    all_nan = all_nan && std::isnan(real_at(parts, i));
  }
  return fmt::format("{} is all {}, so little of it was checked. Give inputs that keep it finite",
                     name, all_nan ? "NaN" : "infinite or NaN");
}

}  // namespace warpfold::driver
