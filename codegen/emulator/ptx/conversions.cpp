// cvt, and the conversions between float formats that other instructions make inside.
#include <algorithm>
#include <limits>

#include "codegen/emulator/ptx/integers.h"
#include "codegen/emulator/ptx/reals.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using Kind = Type::Kind;
using types::f32;
using types::f64;

double largest_finite(Type element) {
  switch (element.kind) {
    case Kind::e4m3: return 448;
    case Kind::e5m2: return E5m2::decode(E5m2::infinity - 1);
    case Kind::tf32: return Tf32::decode(Tf32::infinity - 1);
    case Kind::bfloat: return BFloat::decode(BFloat::infinity - 1);
    default: return Half::decode(Half::infinity - 1);
  }
}

Value as_double(Decoder& d, Value real) {
  return real.width == Width::wide ? real : d.map([](float x) { return double{x}; }, real);
}

Value double_constant(Decoder& d, double value) {
  return d.constant(Width::wide, std::bit_cast<u64>(value));
}

template <class Format>
Value encode(Decoder& d, Value real, Rounding mode) {
  return d.map_slowly(
      [](double x, u32 way) { return Format::encode(x, static_cast<Rounding>(way)); },
      as_double(d, real), d.word(static_cast<u32>(mode)));
}

Value round_to_integer(Decoder& d, Value real, Rounding mode) {
  return by_precision(real, [&]<class T>(T) {
    return d.map_slowly(
        [](T x, u32 way) {
          switch (static_cast<Rounding>(way)) {
            case Rounding::toward_zero: return canonical(std::trunc(x));
            case Rounding::down: return canonical(std::floor(x));
            case Rounding::up: return canonical(std::ceil(x));
            default: return canonical(std::rint(x));
          }
        },
        real, d.word(static_cast<u32>(mode)));
  });
}

u64 greatest(Type integer) { return ~u64{0} >> (64 - integer.bits + integer.is_signed()); }
s64 least(Type integer) { return integer.is_signed() ? static_cast<s64>(~greatest(integer)) : 0; }

/// `wide` has 64 bits.
Value clamp_to(Decoder& d, Value wide, bool is_signed, Type to) {
  return d.map_slowly(
      [](u64 x, u32 has_sign, s64 low, u64 high) -> u64 {
        if (has_sign && static_cast<s64>(x) < 0) return std::max(static_cast<s64>(x), low);
        return std::min(x, high);
      },
      wide, d.word(is_signed), d.constant(Width::wide, least(to)),
      d.constant(Width::wide, greatest(to)));
}

Value integer_from_integer(Decoder& d, Value value, Type to, Type from) {
  if (d.take("sat")) value = clamp_to(d, widen(d, value, from), from.is_signed(), to);
  if (to.bits == 64) return widen(d, value, from);
  value = value.width == Width::wide ? low_word(d, value) : extend(d, value, from);
  return extend(d, value, to);
}

Value integer_from_float(Decoder& d, Value bits, Type to, Type from) {
  const auto mode = static_cast<Rounding>(d.take_one("rni rzi rmi rpi"));
  d.take("sat");  // It saturates anyway.
  const Value whole =
      round_to_integer(d, real_of(d, bits, from, 0, from == f32 && d.take("ftz")), mode);
  const u64 top_bit = u64{1} << (to.bits - 1);
  const u64 for_nan = from != f64 && to.bits != 64 ? 0 : to.is_signed() ? -top_bit : top_bit;
  const Value wide = d.map_slowly(
      [](double x, s64 low, u64 high, u64 nan) -> u64 {
        if (std::isnan(x)) return nan;
        if (x < 0) return x <= static_cast<double>(low) ? low : static_cast<s64>(x);
        return x >= static_cast<double>(high) ? high : static_cast<u64>(x);
      },
      as_double(d, whole), d.constant(Width::wide, least(to)),
      d.constant(Width::wide, greatest(to)), d.constant(Width::wide, for_nan));
  return to.bits == 64 ? wide : low_word(d, wide);
}

/// Exact, or else odd in its last place, so that it can be rounded to fewer bits as if it were
/// exact.
double to_odd(u64 bits, bool is_signed) {
  const bool negative = is_signed && static_cast<s64>(bits) < 0;
  u64 magnitude = negative ? -bits : bits;
  if (magnitude >> 53 != 0 && magnitude % 2048 != 0) magnitude = magnitude / 2048 * 2048 | 2048;
  return negative ? -static_cast<double>(magnitude) : static_cast<double>(magnitude);
}

Value float_from_integer(Decoder& d, Value value, Type to, Type from) {
  const auto mode = static_cast<Rounding>(d.take_one("rn rz rm rp"));
  if (to == f32) d.take("ftz");  // No integer is subnormal.
  const Value is_signed = d.word(from.is_signed());
  Value real;
  if (to == f32 && (from.is_signed() ? from.bits <= 32 : from.bits < 32)) {
    value = extend(d, value, from);
    real = with_rounding(d, mode,
                         [&] { return d.map([](s32 x) { return static_cast<float>(x); }, value); });
  } else if (to == f64) {
    value = widen(d, value, from);
    real = with_rounding(d, mode, [&] {
      return d.map_slowly(
          [](u64 x, u32 has_sign) {
            const s64 upper = has_sign ? static_cast<s64>(x) >> 32 : static_cast<s64>(x >> 32);
            return static_cast<double>(upper) * 0x1p32 + static_cast<double>(static_cast<u32>(x));
          },
          value, is_signed);
    });
  } else {
    real = d.map_slowly([](u64 x, u32 has_sign) { return to_odd(x, has_sign != 0); },
                        widen(d, value, from), is_signed);
  }
  return bits_of(d, d.take("sat") ? saturate(d, real) : real, to, mode);
}

/// `.rna` rounds to nearest, and a tie away from zero.
Value tf32_away_from_zero(Decoder& d, Value real, bool finite) {
  return d.map_slowly(
      [](float x, u32 saturates) {
        const u32 bits = (std::bit_cast<u32>(x) + (std::isfinite(x) ? 0x1000 : 0)) & ~0x1fffU;
        return saturates && std::isinf(std::bit_cast<float>(bits)) ? bits - 0x2000 : bits;
      },
      real, d.word(finite));
}

void convert_floats(Decoder& d, Type to, Type from) {
  const bool away = to.kind == Kind::tf32 && d.take("rna");
  const int integral = d.take_any("rni rzi rmi rpi");
  const std::optional<Rounding> mode = take_rounding(d);
  if (!mode && !away && to.bits < from.bits) d.malformed("needs a rounding modifier");
  const bool ftz = (to == f32 || from == f32) && d.take("ftz");
  const bool sat = d.take("sat");
  const bool relu = d.take("relu");
  const bool finite =
      to.bits == 8 ? d.take_one("satfinite") == 0 : to != f32 && to != f64 && d.take("satfinite");
  if (to.bits == 8 || from.bits == 8) d.needs(89);
  if (relu || to.count == 2 || to.kind == Kind::tf32)
    d.needs(to.kind == Kind::tf32 && !away ? 90 : 80);

  Value results[2];
  for (int i = 0; i < to.count; ++i) {
    // Of two separate sources, the first goes to the upper half.
    const int operand = from.count == 1 ? to.count - i : 1;
    Value real = real_of(d, d.source(d.operand(operand), from, true), from, i % from.count,
                         ftz && from == f32);
    if (integral >= 0) real = round_to_integer(d, real, static_cast<Rounding>(integral));
    if (sat) real = saturate(d, real);
    if (relu) real = rectify(d, real);
    if (finite && !away) {
      real = d.map_slowly([](double x, double limit) { return std::clamp(x, -limit, limit); },
                          as_double(d, real), double_constant(d, largest_finite(to)));
    }
    results[i] = away ? tf32_away_from_zero(d, real, finite)
                      : bits_of(d, real, to.element(), mode.value_or(Rounding::nearest_even));
    if (ftz && to == f32) results[i] = flush(d, results[i], f32);
  }
  const Value value = to.count == 1 ? results[0] : pack(d, results[0], results[1], to.bits);
  d.assign(d.operand(0), to, value, true);
}

/// Saturates two integers, and shifts them in below what a third has.
void decode_cvt_pack(Decoder& d) {
  d.take_one("sat");
  const int which = d.take_one("u2 s2 u4 s4 u8 s8 u16 s16");
  const Type to{which % 2 != 0 ? Kind::integer : Kind::natural, 2 << which / 2};
  const Type from = d.take_type("s32");
  Value packed = to.bits == 16 ? d.word(0) : d.source(3, d.take_type("b32"));
  for (const int operand : {1, 2}) {
    packed = d.map_slowly(
        [](u32 above, u64 x, u32 bits) -> u32 { return above << bits | (x & ((1U << bits) - 1)); },
        packed, clamp_to(d, widen(d, d.source(operand, from), from), true, to), d.word(to.bits));
  }
  d.result(types::b32, packed);
}

void decode_cvt(Decoder& d) {
  if (d.take("pack")) return decode_cvt_pack(d);
  const Type to =
      d.take_type("u8 u16 u32 u64 s8 s16 s32 s64 f16 bf16 f32 f64 tf32 f16x2 bf16x2 e4m3x2 e5m2x2");
  const Type from = d.take_type(to.kind == Kind::tf32 ? "f32"
                                : to.count == 2 ? "f32 f16x2 e4m3x2 e5m2x2"
                                                : "u8 u16 u32 u64 s8 s16 s32 s64 f16 bf16 f32 f64");
  if (to.kind == Kind::bfloat || from.kind == Kind::bfloat)
    d.needs(to == f32 || from == f32 ? 80 : 90);
  if (to.is_float() && from.is_float()) return convert_floats(d, to, from);
  const Value value = d.source(d.operand(1), from, true);
  const Value result = to.is_float()     ? float_from_integer(d, value, to, from)
                       : from.is_float() ? integer_from_float(d, value, to, from)
                                         : integer_from_integer(d, value, to, from);
  d.assign(d.operand(0), to, result, true);
}

}  // namespace

Value real_of(Decoder& d, Value bits, Type type, int i, bool flushed) {
  if (type.count > 1) bits = extract(d, bits, type.bits, i);
  if (flushed) bits = flush(d, bits, type.element());
  if (type.kind == Kind::bfloat) return d.map([](u32 x) { return x << 16; }, bits);
  if (type.kind == Kind::e4m3) return d.map_slowly([](u32 x) { return E4m3::decode(x); }, bits);
  if (type.kind == Kind::e5m2) return d.map_slowly([](u32 x) { return E5m2::decode(x); }, bits);
  return type.bits == 16 ? d.map([](u32 x) { return canonical(Half::decode(x)); }, bits) : bits;
}

Value bits_of(Decoder& d, Value real, Type element, Rounding mode) {
  if (element == f64) return as_double(d, real);
  if (element == f32) {
    if (real.width == Width::word) return real;
    return with_rounding(
        d, mode, [&] { return d.map([](double x) { return static_cast<float>(x); }, real); });
  }
  switch (element.kind) {
    case Kind::bfloat: return encode<BFloat>(d, real, mode);
    case Kind::tf32: return d.map([](u32 x) { return x << 13; }, encode<Tf32>(d, real, mode));
    case Kind::e5m2: return encode<E5m2>(d, real, mode);
    case Kind::e4m3:
      return d.map_slowly([](double x) { return E4m3::encode(x); }, as_double(d, real));
    default: return encode<Half>(d, real, mode);
  }
}

void add_conversions(Opcodes& table) { table.any["cvt"] = decode_cvt; }

}  // namespace warpfold::codegen::emulator::ptx
