// DFT, STFT, their windows and mel bands. A transform of any length takes O(n log n) steps.
#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <numbers>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

constexpr std::int64_t longest_transform = std::int64_t{1} << 24;
/// Each is one pass over the data.
constexpr std::array<std::int64_t, 7> radices{4, 2, 3, 5, 7, 11, 13};

/// A complex number is a Tuple of its two parts, and a complex tensor is two Tensors.
using Signal = std::function<Tuple(const Expr& position, const Index& batch)>;

Tuple times(const Tuple& a, const Tuple& b) {
  return {a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]};
}

Tuple conjugate(const Tuple& z) { return {z[0], -z[1]}; }
Tuple read(const Tensors& z, const Index& i) { return {z[0](i), z[1](i)}; }

Tuple only_if(const Expr& condition, const Tuple& z) {
  return {select(condition, z[0], 0), select(condition, z[1], 0)};
}

/// exp(-2 pi i k / n). Quarter turns are exact.
std::complex<double> root_of_unity(std::int64_t k, std::int64_t n) {
  constexpr std::array<std::complex<double>, 4> quarters{{{1, 0}, {0, -1}, {-1, 0}, {0, 1}}};
  const std::int64_t fourths = k % n * 4;
  const double rest = static_cast<double>(fourths % n) / static_cast<double>(n);
  return quarters.at(fourths / n) * std::polar(1.0, -rest * std::numbers::pi / 2);
}

bool is_smooth(std::int64_t n) {
  for (const std::int64_t radix : radices) {
    while (n % radix == 0) n /= radix;
  }
  return n == 1;
}

/// Forward transforms, in f32 or f64. Their stages have the batch's axes last, so that a step is
/// the same for all the elements of a vector.
class Fourier {
 public:
  Fourier(const Call& c, DType real) : c_(c), real_(real) {}

  Signal transform(const Signal& x, std::int64_t n, const Shape& batch) const {
    return is_smooth(n) ? by_radices(x, n, batch) : by_convolution(x, n, batch);
  }

 private:
  Tensors table(const Integers& shape,
                const std::function<std::complex<double>(std::int64_t)>& entry) const {
    std::array<Reals, 2> parts;
    const auto count = static_cast<std::int64_t>(checked_bytes(shape, f64)) / f64.bytes();
    for (std::int64_t k = 0; k < count; ++k) {
      const std::complex<double> z = entry(k);
      parts[0].push_back(z.real());
      parts[1].push_back(z.imag());
    }
    return {c_.context.constant(Array::from_values(shape, real_, parts[0])),
            c_.context.constant(Array::from_values(shape, real_, parts[1]))};
  }

  /// Stockham's algorithm. After each pass, element (k, j) is frequency k of the samples j,
  /// j + m, j + 2m and so on, where m is the size of that second axis.
  Signal by_radices(const Signal& x, std::int64_t n, const Shape& batch) const {
    Tensors z = compute("samples", joined({1, n}, batch),
                        [&](const Index& i) { return x(i[1], part(i, 2)); });
    std::int64_t done = 1;
    for (const std::int64_t radix : radices) {
      for (; n / done % radix == 0; done *= radix) {
        const std::int64_t length = done * radix;
        const std::int64_t left = n / length;
        const Tensors turns = table({radix - 1, length}, [&](std::int64_t k) {
          return root_of_unity((k / length + 1) * (k % length), length);
        });
        z = compute("butterflies", joined({length, left}, batch), [&](const Index& i) {
          const auto term = [&](std::int64_t p) {
            return read(z, joined({i[0] % done, i[1] + p * left}, part(i, 2)));
          };
          Tuple sum = term(0);
          for (std::int64_t p = 1; p < radix; ++p) {
            const Tuple turned = times(term(p), read(turns, {p - 1, i[0]}));
            sum = {sum[0] + turned[0], sum[1] + turned[1]};
          }
          return sum;
        });
      }
    }
    return [z](const Expr& k, const Index& at) { return read(z, joined({k, 0}, at)); };
  }

  /// Bluestein's algorithm: a convolution with a chirp, by transforms of a longer, smooth length.
  Signal by_convolution(const Signal& x, std::int64_t n, const Shape& batch) const {
    std::int64_t m = 2 * n - 1;
    while (m % 16 != 0 || !is_smooth(m)) ++m;
    const Tensors chirp = table({n}, [&](std::int64_t k) { return root_of_unity(k * k, 2 * n); });
    const Signal filter = by_radices(
        [&](const Expr& k, const Index&) {
          const Expr distance = min(k, m - k);
          return only_if(distance < n, conjugate(read(chirp, {distance})));
        },
        m, {});
    const Signal spectrum = by_radices(
        [&](const Expr& k, const Index& at) {
          return only_if(k < n, times(x(k, at), read(chirp, {k})));
        },
        m, batch);
    const Signal convolved = by_radices(
        [&](const Expr& k, const Index& at) {
          return conjugate(times(spectrum(k, at), filter(k, {})));
        },
        m, batch);
    return [=](const Expr& k, const Index& at) {
      const Tuple z = times(conjugate(convolved(k, at)), read(chirp, {k}));
      return Tuple{z[0] / m, z[1] / m};
    };
  }

  const Call& c_;
  DType real_;
};

std::int64_t transform_length(const Call& c, const Expr& length) {
  const std::int64_t n = c.sizes.constant(length);
  expect(n > 0 && n <= longest_transform, "its length must be from 1 to {}, not {}",
         longest_transform, n);
  return n;
}

/// Whether a signal's last axis holds an imaginary part after the real one.
bool is_complex(const Call& c, const Tensor& x) {
  const std::int64_t parts = c.sizes.constant(x.shape().back());
  expect(parts == 1 || parts == 2, "its signal's last axis must have one or two parts");
  return parts == 2;
}

Tuple element(const Tensor& x, const Index& i, bool complex) {
  const Expr real = widen(x(joined(i, {0})));
  return {real, complex ? widen(x(joined(i, {1}))) : number(real.type(), 0)};
}

/// As ONNX stores it: `length` values along `axis`, with their parts on a last axis.
Tensor stored(const Call& c, const Signal& z, const Shape& batch, int axis, std::int64_t length,
              int parts) {
  return c.compute(joined(inserted(batch, axis, length), {parts}), [&](const Index& i) {
    const Tuple value = z(i[axis], without(part(i, 0, i.size() - 1), axis));
    return cast(c[0].type(), select(i.back() == 0, value[0], value[1]));
  });
}

Tensor dft(const Call& c) {
  const Tensor x = c.floats(0, 2);
  const std::int64_t named = c.opset < 20 ? c.whole("axis", 1) : c.has(2) ? c.integer(2) : -2;
  const int axis = position(named, x.rank());
  expect(axis < x.rank() - 1, "its last axis holds the parts, and cannot be transformed");
  const bool complex = is_complex(c, x);
  const bool inverse = c.flag("inverse");
  const bool half = c.flag("onesided");
  expect(!half || inverse || !complex, "a complex signal has no one-sided transform");
  const Expr& given = x.shape()[axis];
  const bool mirrors = half && inverse;
  const std::int64_t n = transform_length(c, c.has(1)  ? c.integer(1)
                                             : mirrors ? 2 * given - 2
                                                       : given);
  const Shape batch = without(part(x.shape(), 0, x.rank() - 1), axis);
  // The inverse is the conjugate of the transform of the conjugate.
  const Signal input = [&](const Expr& k, const Index& at) {
    const Expr from = mirrors ? min(k, n - k) : k;
    const Tuple z = only_if(from < given, element(x, inserted(at, axis, from), complex));
    return inverse ? Tuple{z[0], select(from == k, -z[1], z[1])} : z;
  };
  const Signal y = Fourier(c, wide_type(x.type())).transform(input, n, batch);
  if (!inverse) return stored(c, y, batch, axis, half ? n / 2 + 1 : n, 2);
  const Signal scaled = [&](const Expr& k, const Index& at) {
    const Tuple z = y(k, at);
    return Tuple{z[0] / n, -z[1] / n};
  };
  return stored(c, scaled, batch, axis, n, half ? 1 : 2);
}

Tensor stft(const Call& c) {
  const Tensor x = c.floats_of_rank(0, 3);
  const bool complex = is_complex(c, x);
  const bool half = c.flag("onesided", true);
  expect(!half || !complex, "a complex signal has no one-sided transform");
  const std::int64_t step = modest(c.integer(1));
  expect(step > 0, "its frame_step must be positive");
  const Expr& samples = x.shape()[1];
  const std::int64_t n = transform_length(c, c.has(3)   ? c.integer(3)
                                             : c.has(2) ? element_count(c[2].shape())
                                                        : samples);
  const Tensor window = c.optional(2, x, {n});
  c.sizes.require(samples >= n, "its signal is shorter than a frame");
  const Shape frames{x.shape()[0], c.sizes.simplify((samples - n) / step + 1)};
  const Signal input = [&](const Expr& k, const Index& at) {
    Tuple z = element(x, {at[0], at[1] * step + k}, complex);
    for (int p = 0; c.has(2) && p < (complex ? 2 : 1); ++p) z[p] = z[p] * widen(window(k));
    return z;
  };
  const Signal y = Fourier(c, wide_type(x.type())).transform(input, n, frames);
  return stored(c, y, frames, 2, half ? n / 2 + 1 : n, 2);
}

Tensor mel_weights(const Call& c) {
  const std::int64_t bands = modest(c.integer(0));
  const std::int64_t n = transform_length(c, c.integer(1));
  const auto rate = static_cast<double>(c.integer(2));
  const double low = c.host.constant(cast(f64, c.scalar(3)))->real;
  const double high = c.host.constant(cast(f64, c.scalar(4)))->real;
  const auto bin_of = [&](double hertz) {
    return std::floor(static_cast<double>(n + 1) * hertz / rate);
  };
  const std::int64_t bins = n / 2 + 1;
  expect(bands >= 0 && bands <= longest_transform && rate > 0 && low >= 0 && low <= high &&
             bin_of(high) < static_cast<double>(bins) + 1,
         "its bands must lie in order, from 0 to half the sample rate");
  // The corners of the triangles are evenly spaced in mels.
  const double first = std::log1p(low / 700);
  const double step = (std::log1p(high / 700) - first) / static_cast<double>(bands + 2);
  Reals places(bands + 2);
  for (std::size_t k = 0; k < places.size(); ++k) {
    places[k] = bin_of(700 * std::expm1(first + static_cast<double>(k) * step));
  }
  const DType type = element_type(c.whole("output_datatype", 1));
  const DType real = type == f64 ? f64 : f32;
  const Tensor corners = c.context.constant(Array::from_values({bands + 2}, real, places));
  return c.compute({bins, bands}, [&](const Index& i) {
    const Expr bin = cast(real, i[0]);
    const Expr peak = corners(i[1] + 1);
    const Expr foot = select(bin < peak, corners(i[1]), corners(i[1] + 2));
    const Expr on_slope = abs(bin - peak) < abs(foot - peak);
    return cast(type, select(bin == peak, 1, select(on_slope, (bin - foot) / (peak - foot), 0)));
  });
}

/// `a0 - a1 cos(t) + a2 cos(2t)`, over one turn.
Tensor cosine_window(const Call& c, double a0, double a1, double a2) {
  const Expr size = c.host.evaluate(cast(i64, c.scalar(0)));
  c.sizes.require(size >= 0, "its size is negative");
  const DType type = element_type(c.whole("output_datatype", 1));
  const DType real = type == f64 ? f64 : f32;
  return c.compute({size}, [&](const Index& i) {
    const Expr period = cast(real, c.flag("periodic", true) ? size : size - 1);
    const Expr t = cast(real, i[0]) * (2 * std::numbers::pi) / period;
    return cast(type, a0 - a1 * cos(t) + a2 * cos(2 * t));
  });
}

Tensor blackman_window(const Call& c) { return cosine_window(c, 0.42, 0.5, 0.08); }
Tensor hann_window(const Call& c) { return cosine_window(c, 0.5, 0.5, 0); }

Tensor hamming_window(const Call& c) {
  if (c.opset < 29) return cosine_window(c, 25.0 / 46, 21.0 / 46, 0);
  return cosine_window(c, c.real("alpha", 0.54), c.real("beta", 0.46), 0);
}

const Family family({
    {"DFT", {17, 19}, 2, "axis inverse onesided", dft},
    {"DFT", {20}, 3, "inverse onesided", dft},
    {"MelWeightMatrix", {17}, 5, "output_datatype", mel_weights},
    {"STFT", {17}, 4, "onesided", stft},
    {"BlackmanWindow", {17}, 1, "output_datatype periodic", blackman_window},
    {"HammingWindow", {17}, 1, "output_datatype periodic alpha@29 beta@29", hamming_window},
    {"HannWindow", {17}, 1, "output_datatype periodic", hann_window},
});

}  // namespace
}  // namespace warpfold::graph::onnx
