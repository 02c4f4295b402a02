// Integer arithmetic. Values of 16 bits are computed as words.
#include "codegen/emulator/ptx/integers.h"

#include <algorithm>
#include <limits>

namespace warpfold::codegen::emulator::ptx {
namespace {

constexpr std::string_view integers = "u16 u32 u64 s16 s32 s64";
constexpr std::string_view integers_or_pairs = "u16 u32 u64 s16 s32 s64 u16x2 s16x2";
constexpr std::string_view words_or_wider = "u32 u64 s32 s64";
constexpr Type signed_word{Type::Kind::integer, 32};

s32 saturated(s64 x) { return static_cast<s32>(std::clamp<s64>(x, INT32_MIN, INT32_MAX)); }

/// `combine(a, b)` of operands 1 and 2, or of each half of a packed type.
template <class Combine>
Value by_halves(Decoder& d, Type type, const Combine& combine) {
  const Value a = d.source(1, type);
  const Value b = d.source(2, type);
  if (type.count == 1) return combine(a, b);
  d.needs(90);
  const Value low = combine(a, b);
  return pack(d, low, combine(extract(d, a, 16, 1), extract(d, b, 16, 1)), 16);
}

Value sum(Decoder& d, Type type, Value a, Value b) {
  return by_width(type, [&]<class T>(T) { return d.map([](T x, T y) { return x + y; }, a, b); });
}

Value saturated_sum(Decoder& d, Value a, Value b) {
  return d.map_slowly([](s32 x, s32 y) { return saturated(s64{x} + y); }, a, b);
}

/// Assigns `a + b` or `a - b`, taking in the carry flag if the opcode says so, and setting it for
/// `.cc`.
void add_with_carry(Decoder& d, Type type, Value a, Value b, bool subtract, bool carry_out) {
  const Value flag = d.implicit("carry", Width::word);
  const Value in = d.statement().opcode.ends_with('c') ? flag : d.word(0);
  const Value minus = d.word(subtract ? 1 : 0);
  const Value total = by_width(type, [&]<class T>(T) {
    return d.map_slowly([](T x, T y, u32 c, u32 less) { return less ? x - y - c : x + y + c; }, a,
                        b, in, minus);
  });
  if (carry_out) {
    d.copy(flag, by_width(type, [&]<class T>(T) {
             return d.map_slowly(
                 [](T x, T y, u32 c, u32 less) -> u32 {
                   const __uint128_t wide = x;
                   return (less ? wide - y - c : wide + y + c) >> 8 * sizeof(T) & 1;
                 },
                 a, b, in, minus);
           }));
  }
  d.result(type, total);
}

void decode_add_or_sub(Decoder& d) {
  const bool subtract = d.statement().opcode.starts_with("sub");
  const bool carry_out = d.take("cc");
  if (carry_out || d.statement().opcode.ends_with('c')) {
    const Type type = d.take_type(words_or_wider);
    return add_with_carry(d, type, d.source(1, type), d.source(2, type), subtract, carry_out);
  }
  const Type type = d.take_type(subtract ? integers : integers_or_pairs);
  const bool saturate = type == signed_word && d.take("sat");
  d.result(type, by_halves(d, type, [&](Value a, Value b) {
             if (!subtract) return saturate ? saturated_sum(d, a, b) : sum(d, type, a, b);
             if (saturate)
               return d.map_slowly([](s32 x, s32 y) { return saturated(s64{x} - y); }, a, b);
             return by_width(
                 type, [&]<class T>(T) { return d.map([](T x, T y) { return x - y; }, a, b); });
           }));
}

enum class Part : u8 { low, high, whole };

Value product(Decoder& d, Type type, Part part) {
  if (part == Part::low) {
    return by_width(type, [&]<class T>(T) {
      return d.map([](T x, T y) { return x * y; }, d.source(1, type), d.source(2, type));
    });
  }
  const Value a = extended(d, 1, type);
  const Value b = extended(d, 2, type);
  if (type.bits == 64) {
    if (part == Part::whole) d.not_emulated("a product of 128 bits");
    return type.is_signed()
               ? d.map_slowly([](s64 x, s64 y) -> s64 { return __int128_t{x} * y >> 64; }, a, b)
               : d.map_slowly([](u64 x, u64 y) -> u64 { return __uint128_t{x} * y >> 64; }, a, b);
  }
  const Value whole = type.bits == 16    ? d.map([](u32 x, u32 y) { return x * y; }, a, b)
                      : type.is_signed() ? d.map([](s32 x, s32 y) { return s64{x} * y; }, a, b)
                                         : d.map([](u32 x, u32 y) { return u64{x} * y; }, a, b);
  return part == Part::whole ? whole : extract(d, whole, type.bits, 1);
}

/// Of the low 24 bits of each operand. The high part starts at bit 16.
Value product_of_24_bits(Decoder& d, Type type, Part part) {
  const Type narrow{type.kind, 24};
  return d.map_slowly([](s32 x, s32 y, u32 shift) -> s32 { return s64{x} * y >> shift; },
                      extend(d, d.source(1, type), narrow), extend(d, d.source(2, type), narrow),
                      d.word(part == Part::high ? 16 : 0));
}

void decode_mul_or_mad(Decoder& d) {
  const std::string_view opcode = d.statement().opcode;
  const bool short_operands = opcode.ends_with("24");
  const bool carry_out = (opcode == "mad" || opcode == "madc") && d.take("cc");
  const bool carries = carry_out || opcode == "madc";
  const auto part =
      static_cast<Part>(d.take_one(short_operands || carries ? "lo hi" : "lo hi wide"));
  Type type = d.take_type(short_operands ? "u32 s32" : carries ? words_or_wider : integers);
  const Value value = short_operands ? product_of_24_bits(d, type, part) : product(d, type, part);
  if (part == Part::whole) type.bits *= 2;
  if (opcode.starts_with("mul")) return d.result(type, value);

  const Value addend = d.source(3, type);
  if (carries) return add_with_carry(d, type, value, addend, false, carry_out);
  const bool saturate = type == signed_word && part == Part::high && d.take("sat");
  d.result(type, saturate ? saturated_sum(d, value, addend) : sum(d, type, value, addend));
}

/// PTX leaves division by zero to the chip, which gives all ones.
void decode_div_or_rem(Decoder& d) {
  const Type type = d.take_type(integers);
  d.result(type, by_width_and_sign(type, [&]<class T>(T) {
             return d.map_slowly(
                 [](T x, T y, u32 remainder) -> T {
                   if (y == 0) return ~T{0};
                   if (std::is_signed_v<T> && y == ~T{0})
                     return remainder ? 0 : -std::make_unsigned_t<T>(x);
                   return remainder ? x % y : x / y;
                 },
                 extended(d, 1, type), extended(d, 2, type), d.word(d.statement().opcode == "rem"));
           }));
}

Value extreme_of(Decoder& d, Type type, Value a, Value b, bool greatest) {
  return by_width_and_sign(type, [&]<class T>(T) {
    return greatest ? d.map([](T x, T y) { return x > y ? x : y; }, a, b)
                    : d.map([](T x, T y) { return x < y ? x : y; }, a, b);
  });
}

void decode_min_or_max(Decoder& d) {
  const Type type = d.take_type(integers_or_pairs);
  const Type element = type.element();
  const bool relu = type.is_signed() && type.total_bits() == 32 && d.take("relu");
  if (relu) d.needs(90);
  d.result(type, by_halves(d, type, [&](Value a, Value b) {
             const Value value = extreme_of(d, element, extend(d, a, element),
                                            extend(d, b, element), d.statement().opcode == "max");
             return relu ? extreme_of(d, element, value, d.word(0), true) : value;
           }));
}

void decode_neg_or_abs(Decoder& d) {
  const Type type = d.take_type("s16 s32 s64");
  const Value a = extended(d, 1, type);
  const Value negated =
      by_width(type, [&]<class T>(T) { return d.map([](T x) { return -x; }, a); });
  d.result(type, d.statement().opcode == "neg" ? negated : extreme_of(d, type, a, negated, true));
}

void decode_sad(Decoder& d) {
  const Type type = d.take_type(integers);
  const Value a = extended(d, 1, type);
  const Value b = extended(d, 2, type);
  d.result(type, by_width(type, [&]<class T>(T) {
             return d.map_slowly([](T most, T least, T c) { return most - least + c; },
                                 extreme_of(d, type, a, b, true), extreme_of(d, type, a, b, false),
                                 d.source(3, type));
           }));
}

/// dp4a multiplies four bytes by four bytes, and dp2a two halves by two of four bytes.
void decode_dot_product(Decoder& d) {
  const int count = d.statement().opcode == "dp4a" ? 4 : 2;
  const int first = count == 2 ? 2 * d.take_one("lo hi") : 0;
  const Type a_type{d.take_type("u32 s32").kind, 32 / count};
  const Type b_type{d.take_type("u32 s32").kind, 8};
  const Value a = d.source(1, types::b32);
  const Value b = d.source(2, types::b32);
  Value total = d.source(3, types::b32);
  for (int i = 0; i < count; ++i) {
    total = d.map([](u32 x, u32 y, u32 z) { return x * y + z; },
                  extend(d, extract(d, a, a_type.bits, i), a_type),
                  extend(d, extract(d, b, 8, first + i), b_type), total);
  }
  d.result(types::b32, total);
}

}  // namespace

void add_integer_arithmetic(Opcodes& table) {
  for (const char* name : {"add", "addc", "sub", "subc"}) table.any[name] = decode_add_or_sub;
  for (const char* name : {"mul", "mul24", "mad", "madc", "mad24"}) {
    table.any[name] = decode_mul_or_mad;
  }
  table.any["div"] = table.any["rem"] = decode_div_or_rem;
  table.any["min"] = table.any["max"] = decode_min_or_max;
  table.any["neg"] = table.any["abs"] = decode_neg_or_abs;
  table.any["sad"] = decode_sad;
  table.any["dp4a"] = table.any["dp2a"] = decode_dot_product;
}

}  // namespace warpfold::codegen::emulator::ptx
