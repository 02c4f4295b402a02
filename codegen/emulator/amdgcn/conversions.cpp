// The vector unit's conversions between types.
#include <algorithm>

#include "codegen/emulator/amdgcn/bits.h"
#include "codegen/emulator/amdgcn/operations.h"
#include "codegen/emulator/floats.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using std::int16_t;
using std::int32_t;
using std::int8_t;
using std::uint16_t;
using std::uint8_t;

/// Truncates and saturates. A NaN gives zero.
template <class To>
Word to_integer(double x) {
  using Limits = std::numeric_limits<To>;
  return std::isnan(x) ? 0 : static_cast<To>(std::clamp<double>(x, Limits::min(), Limits::max()));
}

/// Two values that saturate to the type `To`, side by side.
template <class To>
Word pack(double low, double high) {
  constexpr int bits = 8 * sizeof(To);
  return field(to_integer<To>(low), 0, bits) | field(to_integer<To>(high), 0, bits) << bits;
}

template <int byte>
void add_from_byte(Operations& t) {
  t.add("v_cvt_f32_ubyte" + std::to_string(byte), "f=u",
        [](Word x) { return static_cast<float>(field(x, 8 * byte, 8)); });
}

void add_between_floats(Operations& t) {
  const auto same = [](float x) { return quieted(x); };
  t.add("v_cvt_f16_f32", "h=f", same);
  t.add("v_cvt_f32_f16", "f=h", same);
  t.add("v_cvt_f32_bf16", "f=g", same);
  t.add("v_cvt_f32_f64", "f=d", [](double x) { return static_cast<float>(x); });
  t.add("v_cvt_f64_f32", "d=f", [](float x) { return double{x}; });
  t.add("v_cvt_pk_f16_f32", "u=ff",
        [](float low, float high) { return Half::encode(low) | Half::encode(high) << 16; });
  t.add("v_cvt_pk_bf16_f32", "u=ff",
        [](float low, float high) { return BFloat::encode(low) | BFloat::encode(high) << 16; });
  t.add("v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32", "u=ff", [](float low, float high) {
    return Half::encode(low, Rounding::toward_zero) | Half::encode(high, Rounding::toward_zero)
                                                          << 16;
  });
}

void add_from_integers(Operations& t) {
  const auto from_signed = [](int32_t x) { return static_cast<float>(x); };
  t.add("v_cvt_f32_i32", "f=u", from_signed);
  t.add("v_cvt_f16_i16", "h=s", from_signed);
  t.add("v_cvt_f16_u16", "h=w", from_signed);
  t.add("v_cvt_f32_u32", "f=u", [](Word x) { return static_cast<float>(x); });
  t.add("v_cvt_f64_i32", "d=u", [](int32_t x) { return static_cast<double>(x); });
  t.add("v_cvt_f64_u32", "d=u", [](Word x) { return static_cast<double>(x); });
  add_from_byte<0>(t);
  add_from_byte<1>(t);
  add_from_byte<2>(t);
  add_from_byte<3>(t);
}

void add_to_integers(Operations& t) {
  t.add("v_cvt_i32_f32", "u=f", [](float x) { return to_integer<int32_t>(x); });
  t.add("v_cvt_u32_f32", "u=f", [](float x) { return to_integer<Word>(x); });
  t.add("v_cvt_i32_f64", "u=d", [](double x) { return to_integer<int32_t>(x); });
  t.add("v_cvt_u32_f64", "u=d", [](double x) { return to_integer<Word>(x); });
  t.add("v_cvt_i16_f16", "s=h", [](float x) { return to_integer<int16_t>(x); });
  t.add("v_cvt_u16_f16", "w=h", [](float x) { return to_integer<uint16_t>(x); });
  t.add("v_cvt_flr_i32_f32 v_cvt_floor_i32_f32", "u=f",
        [](float x) { return to_integer<int32_t>(std::floor(x)); });
  t.add("v_cvt_rpi_i32_f32 v_cvt_nearest_i32_f32", "u=f",
        [](float x) { return to_integer<int32_t>(std::floor(x + 0.5)); });
}

void add_between_integers(Operations& t) {
  const auto same = [](Word x) { return x; };
  t.add("v_cvt_i32_i16", "u=s", same);
  t.add("v_cvt_u32_u16", "u=w", same);
  t.add("v_cvt_pk_i16_i32", "u=uu", [](int32_t a, int32_t b) { return pack<int16_t>(a, b); });
  t.add("v_cvt_pk_u16_u32", "u=uu", [](Word a, Word b) { return pack<uint16_t>(a, b); });
  t.add("v_sat_pk_u8_i16", "w=u",
        [](int32_t x) { return pack<uint8_t>(extract(x, 0, 16), x >> 16); });
  t.add("v_ashr_pk_i8_i32", "w=uuu",
        [](int32_t a, int32_t b, Word by) { return pack<int8_t>(a >> by % 32, b >> by % 32); });
  t.add("v_ashr_pk_u8_i32", "w=uuu",
        [](int32_t a, int32_t b, Word by) { return pack<uint8_t>(a >> by % 32, b >> by % 32); });
}

}  // namespace

void add_conversions(Operations& table) {
  add_between_floats(table);
  add_from_integers(table);
  add_to_integers(table);
  add_between_integers(table);
}

}  // namespace warpfold::codegen::emulator::amdgcn
