// What the instructions on floats share. In a computation a half is held as an f32.
#pragma once

#include <cmath>
#include <functional>

#include "codegen/emulator/floats.h"
#include "codegen/emulator/ptx/decoder.h"

namespace warpfold::codegen::emulator::ptx {

/// The chip has one f32 NaN for all its results, while an f64 keeps its payload as on the host.
inline float canonical(float x) { return std::isnan(x) ? std::bit_cast<float>(0x7fffffff) : x; }
inline double canonical(double x) { return x; }

/// Calls `make` with a float or a double, by the width of `value`.
template <class Make>
Value by_precision(Value value, const Make& make) {
  return value.width == Width::wide ? make(0.0) : make(0.0F);
}

/// `.rn`, `.rz`, `.rm` or `.rp`.
std::optional<Rounding> take_rounding(Decoder& d);
/// The instruction that `emit` adds rounds in this way.
Value with_rounding(Decoder& d, Rounding mode, const std::function<Value()>& emit);

/// Replaces a subnormal with zero, in the bits of one element of any float type.
Value flush(Decoder& d, Value bits, Type element);
/// Element `i` of a float of any type, as an f32 or an f64.
Value real_of(Decoder& d, Value bits, Type type, int i, bool flushed);
/// The bits of an f32 or an f64 as one element of any float type.
Value bits_of(Decoder& d, Value real, Type element, Rounding mode = Rounding::nearest_even);
/// `.sat`: into 0..1, with 0 for a NaN.
Value saturate(Decoder& d, Value real);
/// `.relu`: 0 for what is negative. A NaN stays.
Value rectify(Decoder& d, Value real);

}  // namespace warpfold::codegen::emulator::ptx
