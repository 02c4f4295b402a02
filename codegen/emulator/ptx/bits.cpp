// Logic, shifts, bit fields and byte permutations.
#include <algorithm>

#include "codegen/emulator/ptx/integers.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using types::b32;

template <class T>
constexpr u32 bits_in = 8 * sizeof(T);

/// The low `count` bits set, for any count.
template <class T>
T low_bits(u32 count) {
  return count >= bits_in<T> ? ~T{0} : (T{1} << count) - 1;
}

void decode_logic(Decoder& d) {
  const std::string_view opcode = d.statement().opcode;
  const Type type = d.take_type("pred b16 b32 b64");
  const Value a = d.source(1, type);
  const Value b = opcode == "not" ? d.constant(a.width, ~u64{0}) : d.source(2, type);
  if (type == types::pred) {
    const Logic function = opcode == "and"  ? Logic::both
                           : opcode == "or" ? Logic::either
                                            : Logic::differ;
    return d.result(type, logic(d, function, a, b));
  }
  d.result(type, by_width(type, [&]<class T>(T) {
             if (opcode == "and") return d.map([](T x, T y) { return x & y; }, a, b);
             if (opcode == "or") return d.map([](T x, T y) { return x | y; }, a, b);
             return d.map([](T x, T y) { return x ^ y; }, a, b);
           }));
}

void decode_cnot(Decoder& d) {
  const Type type = d.take_type("b16 b32 b64");
  d.result(type, by_width(type, [&]<class T>(T) {
             return d.map_slowly([](T x) { return T{x == 0}; }, extended(d, 1, type));
           }));
}

void decode_lop3(Decoder& d) {
  const int combine = d.take_any("and or");
  d.take_type("b32");
  const Value value = d.map(
      [](u32 a, u32 b, u32 c, u32 table) {
        const auto row = [&](int i) { return -(table >> i & 1); };
        const auto pick = [](u32 where, u32 set, u32 clear) {
          return (where & set) | (~where & clear);
        };
        return pick(a, pick(b, pick(c, row(7), row(6)), pick(c, row(5), row(4))),
                    pick(b, pick(c, row(3), row(2)), pick(c, row(1), row(0))));
      },
      d.source(1, b32), d.source(2, b32), d.source(3, b32), d.source(4, b32));
  if (combine < 0) return d.result(b32, value);
  const auto [number, predicate] = d.pair(d.operand(0));
  const Value any = d.map([](u32 x) { return x != 0; }, value);
  d.assign(predicate, types::pred,
           logic(d, combine == 0 ? Logic::both : Logic::either, any, d.source(5, types::pred)));
  d.assign(number, b32, value);
}

enum class Direction : u8 { left, right };

/// An amount past the width shifts everything out.
template <Direction direction, class T>
T shifted(T x, u32 amount) {
  if constexpr (std::is_signed_v<T>) return x >> std::min(amount, bits_in<T> - 1);
  if (amount >= bits_in<T>) return 0;
  return direction == Direction::left ? x << amount : x >> amount;
}

/// The usual case, in which the amount is a literal, is one that every host can vectorise.
template <Direction direction, class T>
void shift_by_literal(Executor& warp, const Instruction& instruction) {
  const View<T> values = warp.read<T>(instruction.source(0));
  const u32 amount = warp.read<u32>(instruction.source(1))[0] % bits_in<T>;
  Row<T> results;
  for (int lane = 0; lane < warp_size; ++lane)
    results[lane] = shifted<direction>(values[lane], amount);
  warp.write(instruction.result(), results);
}

template <Direction direction, class T>
Value shift(Decoder& d, Value value) {
  const Operand& amount = d.operand(2);
  if (amount.kind == Operand::Kind::integer && amount.value < bits_in<T>) {
    return d.compute(shift_by_literal<direction, T>, value.width, {value, d.source(amount, b32)});
  }
  return d.map_slowly([](T x, u32 n) { return shifted<direction>(x, n); }, value,
                      d.source(amount, b32));
}

void decode_shl(Decoder& d) {
  const Type type = d.take_type("b16 b32 b64");
  d.result(type, by_width(type, [&]<class T>(T) {
             return shift<Direction::left, T>(d, d.source(1, type));
           }));
}

void decode_shr(Decoder& d) {
  const Type type = d.take_type("b16 b32 b64 u16 u32 u64 s16 s32 s64");
  d.result(type, by_width_and_sign(type, [&]<class T>(T) {
             return shift<Direction::right, T>(d, extended(d, 1, type));
           }));
}

/// Operand `i`, brought into 0..32 by `.clamp` or into 0..31 by `.wrap`.
Value bounded_amount(Decoder& d, int i, bool wrap) {
  return wrap ? d.map([](u32 n) { return n & 31; }, d.source(i, b32))
              : d.map([](u32 n) { return std::min(n, 32U); }, d.source(i, b32));
}

void decode_shf(Decoder& d) {
  const int right = d.take_one("l r");
  const Value amount = bounded_amount(d, 3, d.take_one("clamp wrap") == 1);
  d.result(d.take_type("b32"), d.map_slowly(
                                   [](u32 low, u32 high, u32 n, u32 rightward) -> u32 {
                                     return (u64{high} << 32 | low) >> (rightward ? n : 32 - n);
                                   },
                                   d.source(1, b32), d.source(2, b32), amount, d.word(right)));
}

void decode_popc_or_clz(Decoder& d) {
  const Type type = d.take_type("b32 b64");
  d.result(b32, by_width(type, [&]<class T>(T) {
             return d.statement().opcode == "popc"
                        ? d.map_slowly([](T x) { return std::popcount(x); }, d.source(1, type))
                        : d.map_slowly([](T x) { return std::countl_zero(x); }, d.source(1, type));
           }));
}

void decode_brev(Decoder& d) {
  const Type type = d.take_type("b32 b64");
  d.result(type, by_width(type, [&]<class T>(T) {
             return d.map_slowly(
                 [](T x) {
                   T reversed = 0;
                   for (u32 i = 0; i < bits_in<T>; ++i, x >>= 1) reversed = reversed << 1 | (x & 1);
                   return reversed;
                 },
                 d.source(1, type));
           }));
}

/// Finds the highest bit that is not a copy of the sign.
void decode_bfind(Decoder& d) {
  const Value as_shift = d.word(d.take("shiftamt"));
  const Type type = d.take_type("u32 u64 s32 s64");
  d.result(b32, by_width(type, [&]<class T>(T) {
             return d.map_slowly(
                 [](T x, u32 is_signed, u32 from_top) -> u32 {
                   if (is_signed && x >> (bits_in<T> - 1)) x = ~x;
                   if (x == 0) return ~0U;
                   return from_top ? std::countl_zero(x) : std::bit_width(x) - 1;
                 },
                 d.source(1, type), d.word(type.is_signed()), as_shift);
           }));
}

/// Finds the nth set bit from a base, upward or downward.
void decode_fns(Decoder& d) {
  d.result(d.take_type("b32"), d.map_slowly(
                                   [](u32 mask, u32 base, s32 n) {
                                     if (n == 0)
                                       return base < 32 && (mask >> base & 1) != 0 ? base : ~0U;
                                     const s32 step = n > 0 ? 1 : -1;
                                     for (u32 at = base; at < 32; at += step) {
                                       if ((mask >> at & 1) != 0) n -= step;
                                       if (n == 0) return at;
                                     }
                                     return ~0U;
                                   },
                                   d.source(1, b32), d.source(2, b32), d.source(3, b32)));
}

void decode_bfe(Decoder& d) {
  const Type type = d.take_type("u32 u64 s32 s64");
  d.result(type, by_width_and_sign(type, [&]<class T>(T) {
             return d.map_slowly(
                 [](T x, u32 start, u32 length) -> T {
                   using Bits = std::make_unsigned_t<T>;
                   const Bits mask = low_bits<Bits>(length & 0xff);
                   const Bits field = shifted<Direction::right>(x, start & 0xff) & mask;
                   const bool negative = std::is_signed_v<T> && field > mask / 2;
                   return negative ? field | ~mask : field;
                 },
                 d.source(1, type), d.source(2, b32), d.source(3, b32));
           }));
}

void decode_bfi(Decoder& d) {
  const Type type = d.take_type("b32 b64");
  d.result(type, by_width(type, [&]<class T>(T) {
             return d.map_slowly(
                 [](T field, T x, u32 start, u32 length) {
                   const T mask =
                       shifted<Direction::left>(low_bits<T>(length & 0xff), start & 0xff);
                   return (x & ~mask) | (shifted<Direction::left>(field, start & 0xff) & mask);
                 },
                 d.source(1, type), d.source(2, type), d.source(3, b32), d.source(4, b32));
           }));
}

void decode_szext(Decoder& d) {
  const Value length = bounded_amount(d, 2, d.take_one("clamp wrap") == 1);
  const Type type = d.take_type("u32 s32");
  d.result(type, d.map_slowly(
                     [](u32 x, u32 n, u32 is_signed) {
                       const u32 mask = low_bits<u32>(n);
                       return is_signed && (x & mask) > mask / 2 ? x | ~mask : x & mask;
                     },
                     d.source(1, type), length, d.word(type.is_signed())));
}

void decode_bmsk(Decoder& d) {
  const bool wrap = d.take_one("clamp wrap") == 1;
  d.result(d.take_type("b32"), d.map_slowly(
                                   [](u32 start, u32 length) {
                                     return shifted<Direction::left>(low_bits<u32>(length), start);
                                   },
                                   bounded_amount(d, 1, wrap), bounded_amount(d, 2, wrap)));
}

void decode_prmt(Decoder& d) {
  d.take_type("b32");
  Value selectors = d.source(3, b32);
  if (const int mode = d.take_any("f4e b4e rc8 ecl ecr rc16"); mode >= 0) {
    // Each mode has four patterns, of which the low two bits choose one.
    static constexpr u64 patterns[] = {0x6543'5432'4321'3210, 0x0123'7012'6701'5670,
                                       0x3333'2222'1111'0000, 0x3333'3222'3211'3210,
                                       0x3210'2210'1110'0000, 0x3232'1010'3232'1010};
    selectors = d.map_slowly([](u64 all, u32 which) -> u32 { return all >> 16 * (which & 3); },
                             d.constant(Width::wide, patterns[mode]), selectors);
  }
  d.result(b32, d.map_slowly(
                    [](u32 a, u32 b, u32 selector) {
                      u32 result = 0;
                      for (int i = 0; i < 4; ++i, selector >>= 4) {
                        u32 byte = (u64{b} << 32 | a) >> 8 * (selector & 7) & 0xff;
                        if ((selector & 8) != 0) byte = byte >= 0x80 ? 0xff : 0;
                        result |= byte << 8 * i;
                      }
                      return result;
                    },
                    d.source(1, b32), d.source(2, b32), selectors));
}

}  // namespace

void add_bit_operations(Opcodes& table) {
  for (const char* name : {"and", "or", "xor", "not"}) table.any[name] = decode_logic;
  table.any.insert({{"cnot", decode_cnot},
                    {"lop3", decode_lop3},
                    {"shl", decode_shl},
                    {"shr", decode_shr},
                    {"shf", decode_shf},
                    {"popc", decode_popc_or_clz},
                    {"clz", decode_popc_or_clz},
                    {"brev", decode_brev},
                    {"bfind", decode_bfind},
                    {"fns", decode_fns},
                    {"bfe", decode_bfe},
                    {"bfi", decode_bfi},
                    {"szext", decode_szext},
                    {"bmsk", decode_bmsk},
                    {"prmt", decode_prmt}});
}

}  // namespace warpfold::codegen::emulator::ptx
