// The vector unit's operations on integers and bits. One of 16 bits gets its sources widened.
#include <algorithm>
#include <array>
#include <cstring>

#include "codegen/emulator/amdgcn/bits.h"
#include "codegen/emulator/amdgcn/operations.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using std::int32_t;
using std::int64_t;
using std::uint64_t;

template <class Limit, class F, class... Arguments>
Compute saturating(int64_t (F::* /*call*/)(Arguments...) const) {
  return lanewise([](Arguments... arguments) {
    using Limits = std::numeric_limits<Limit>;
    return static_cast<Word>(std::clamp<int64_t>(F{}(arguments...), Limits::min(), Limits::max()));
  });
}

template <class F, class... Arguments>
Compute wrapping(int64_t (F::* /*call*/)(Arguments...) const) {
  return lanewise([](Arguments... arguments) { return static_cast<Word>(F{}(arguments...)); });
}

/// `F` gives the exact result, which wraps round or, with `clamp`, stays in the range of `Limit`.
template <class Limit, class F>
void add_exact(Operations& t, std::string_view names, const char* types, F /*function*/) {
  t.add(names, {types, wrapping(&F::operator()), saturating<Limit>(&F::operator())});
}

int64_t u24(Word x) { return field(x, 0, 24); }
int64_t i24(Word x) { return sign_extended(x, 24); }

void add_sums(Operations& t) {
  const auto sum = [](Word a, Word b) { return int64_t{a} + b; };
  const auto difference = [](Word a, Word b) { return int64_t{a} - b; };
  const auto reverse_difference = [](Word a, Word b) { return int64_t{b} - a; };
  const auto signed_sum = [](int32_t a, int32_t b) { return int64_t{a} + b; };
  const auto signed_difference = [](int32_t a, int32_t b) { return int64_t{a} - b; };
  add_exact<Word>(t, "v_add_u32 v_add_nc_u32", "u=uu", sum);
  add_exact<Word>(t, "v_sub_u32 v_sub_nc_u32", "u=uu", difference);
  add_exact<Word>(t, "v_subrev_u32 v_subrev_nc_u32", "u=uu", reverse_difference);
  add_exact<int32_t>(t, "v_add_i32 v_add_nc_i32", "u=uu", signed_sum);
  add_exact<int32_t>(t, "v_sub_i32 v_sub_nc_i32", "u=uu", signed_difference);
  add_exact<std::uint16_t>(t, "v_add_u16 v_add_nc_u16", "w=ww", sum);
  add_exact<std::uint16_t>(t, "v_sub_u16 v_sub_nc_u16", "w=ww", difference);
  add_exact<std::uint16_t>(t, "v_subrev_u16", "w=ww", reverse_difference);
  add_exact<std::int16_t>(t, "v_add_i16 v_add_nc_i16", "s=ss", signed_sum);
  add_exact<std::int16_t>(t, "v_sub_i16 v_sub_nc_i16", "s=ss", signed_difference);

  using Carried = Flagged<Word>;
  t.add("v_add_co_u32", "um=uu", [](Word a, Word b) { return Carried{a + b, a + b < a}; });
  t.add("v_sub_co_u32", "um=uu", [](Word a, Word b) { return Carried{a - b, a < b}; });
  t.add("v_subrev_co_u32", "um=uu", [](Word a, Word b) { return Carried{b - a, b < a}; });
  t.add("v_addc_co_u32 v_add_co_ci_u32", "um=uum", [](Word a, Word b, bool carry) {
    return Carried{a + b + carry, carry ? a >= ~b : a > ~b};
  });
  t.add("v_subb_co_u32 v_sub_co_ci_u32", "um=uum", [](Word a, Word b, bool borrow) {
    return Carried{a - b - borrow, borrow ? a <= b : a < b};
  });
  t.add("v_subbrev_co_u32 v_subrev_co_ci_u32", "um=uum", [](Word a, Word b, bool borrow) {
    return Carried{b - a - borrow, borrow ? b <= a : b < a};
  });

  t.add("v_add3_u32", "u=uuu", [](Word a, Word b, Word c) { return a + b + c; });
  t.add("v_xad_u32", "u=uuu", [](Word a, Word b, Word c) { return (a ^ b) + c; });
  t.add("v_add_lshl_u32", "u=uuu", [](Word a, Word b, Word c) { return (a + b) << c % 32; });
  t.add("v_lshl_add_u32", "u=uuu", [](Word a, Word b, Word c) { return (a << b % 32) + c; });
  t.add("v_lshl_add_u64", "q=quq", [](uint64_t a, Word b, uint64_t c) { return (a << b % 8) + c; });
}

void add_products(Operations& t) {
  const auto product = [](Word a, Word b) { return a * b; };
  t.add("v_mul_lo_u32", "u=uu", product);
  t.add("v_mul_lo_u16", "w=ww", product);
  t.add("v_mul_hi_u32", "u=uu", [](Word a, Word b) { return field(uint64_t{a} * b, 32, 32); });
  t.add("v_mul_hi_i32", "u=uu", [](int32_t a, int32_t b) { return field(int64_t{a} * b, 32, 32); });
  add_exact<Word>(t, "v_mul_u32_u24", "u=uu", [](Word a, Word b) { return u24(a) * u24(b); });
  add_exact<int32_t>(t, "v_mul_i32_i24", "u=uu", [](Word a, Word b) { return i24(a) * i24(b); });
  t.add("v_mul_hi_u32_u24", "u=uu", [](Word a, Word b) { return field(u24(a) * u24(b), 32, 32); });
  t.add("v_mul_hi_i32_i24", "u=uu", [](Word a, Word b) { return field(i24(a) * i24(b), 32, 32); });
  add_exact<Word>(t, "v_mad_u32_u24", "u=uuu",
                  [](Word a, Word b, Word c) { return u24(a) * u24(b) + c; });
  add_exact<int32_t>(t, "v_mad_i32_i24", "u=uuu",
                     [](Word a, Word b, int32_t c) { return i24(a) * i24(b) + c; });

  const auto mad = [](Word a, Word b, Word c) { return int64_t{a} * b + c; };
  const auto signed_mad = [](int32_t a, int32_t b, int32_t c) { return int64_t{a} * b + c; };
  add_exact<std::uint16_t>(t, "v_mad_u16 v_mad_legacy_u16", "w=www", mad);
  add_exact<std::int16_t>(t, "v_mad_i16 v_mad_legacy_i16", "s=sss", signed_mad);
  add_exact<Word>(t, "v_mad_u32_u16", "u=wwu", mad);
  add_exact<int32_t>(t, "v_mad_i32_i16", "u=ssu", signed_mad);

  // The flag is bit 64 of the exact result.
  t.add("v_mad_u64_u32 v_mad_co_u64_u32", "qm=uuq", [](Word a, Word b, uint64_t c) {
    const uint64_t sum = uint64_t{a} * b + c;
    return Flagged<uint64_t>{sum, sum < c};
  });
  t.add("v_mad_i64_i32 v_mad_co_i64_i32", "qm=uuQ", [](int32_t a, int32_t b, int64_t c) {
    int64_t sum = 0;
    const bool overflows = __builtin_add_overflow(int64_t{a} * b, c, &sum);
    return Flagged<int64_t>{sum, (sum < 0) != overflows};
  });
}

/// Sums over the fields of two words, each of `bits` bits and signed if `T` is.
template <class T, int bits>
void add_dot(Operations& t, const std::string& suffix) {
  const auto dot = [](T a, T b, T c) {
    int64_t sum = c;
    for (int at = 0; at < 32; at += bits)
      sum += int64_t{extract(a, at, bits)} * extract(b, at, bits);
    return sum;
  };
  const std::string stem = "v_dot" + std::to_string(32 / bits);
  add_exact<T>(t, stem + suffix, "u=uuu", dot);
  if (std::is_signed_v<T>) add_exact<T>(t, stem + "c" + suffix, "u+uuu", dot);
}

/// The bits of `immediate` say which sources are signed.
template <int bits, bool clamps>
void mixed_dot(const Sources& in, Word* out, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    int64_t sum = lane_value<int32_t>(in.lanes[2], lane);
    for (int at = 0; at < 32; at += bits) {
      const auto item = [&](int source) -> int64_t {
        const Word raw = field(in.lanes[source][lane], at, bits);
        return field(in.immediate, source, 1) != 0 ? int64_t{sign_extended(raw, bits)} : raw;
      };
      sum += item(0) * item(1);
    }
    out[lane] = static_cast<Word>(clamps ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum);
  }
}

template <int bits>
void add_distance(Operations& t) {
  add_exact<Word>(t, "v_sad_u" + std::to_string(bits), "u=uuu", [](Word a, Word b, Word c) {
    int64_t sum = c;
    for (int at = 0; at < 32; at += bits) {
      sum += std::abs(int64_t{field(a, at, bits)} - field(b, at, bits));
    }
    return sum;
  });
}

void add_fieldwise(Operations& t) {
  add_dot<int32_t, 16>(t, "_i32_i16");
  add_dot<Word, 16>(t, "_u32_u16");
  add_dot<int32_t, 8>(t, "_i32_i8");
  add_dot<Word, 8>(t, "_u32_u8");
  add_dot<int32_t, 4>(t, "_i32_i4");
  add_dot<Word, 4>(t, "_u32_u4");
  t.add("v_dot4_i32_iu8", {"u=uuu", mixed_dot<8, false>, mixed_dot<8, true>});
  t.add("v_dot8_i32_iu4", {"u=uuu", mixed_dot<4, false>, mixed_dot<4, true>});
  add_distance<8>(t);
  add_distance<16>(t);
  add_distance<32>(t);
}

template <class T>
void add_extremes(Operations& t) {
  constexpr bool is_signed = std::is_signed_v<T>;
  const auto add = [&](const std::string& name, int sources, auto function) {
    const std::string stem = name + (is_signed ? "_i" : "_u");
    const char narrow = is_signed ? 's' : 'w';
    t.add(stem + "32", "u=" + std::string(sources, 'u'), function);
    t.add(stem + "16", std::string{narrow, '='} + std::string(sources, narrow), function);
  };
  add("v_min", 2, [](T a, T b) { return std::min(a, b); });
  add("v_max", 2, [](T a, T b) { return std::max(a, b); });
  add("v_min3", 3, [](T a, T b, T c) { return std::min(std::min(a, b), c); });
  add("v_max3", 3, [](T a, T b, T c) { return std::max(std::max(a, b), c); });
  add("v_minmax", 3, [](T a, T b, T c) { return std::max(std::min(a, b), c); });
  add("v_maxmin", 3, [](T a, T b, T c) { return std::min(std::max(a, b), c); });
  add("v_med3", 3, [](T a, T b, T c) { return std::clamp(c, std::min(a, b), std::max(a, b)); });
}

/// `immediate` is a truth table, indexed by the three sources' bits with the first one's highest.
void any_logic(const Sources& in, Word* __restrict out, int lanes) {
  std::fill_n(out, lanes, 0);
  for (Word row = 0; row < 8; ++row) {
    if (field(in.immediate, static_cast<int>(row), 1) == 0) continue;
    for (int lane = 0; lane < lanes; ++lane) {
      const auto matches = [&](int i) { return in.lanes[i][lane] ^ (field(row, 2 - i, 1) - 1); };
      out[lane] |= matches(0) & matches(1) & matches(2);
    }
  }
}

void copy(const Sources& in, Word* __restrict out, int lanes) {
  std::memcpy(out, in.lanes[0], lanes * sizeof(Word));
}

void add_logic(Operations& t) {
  const auto both = [&](const std::string& stem, std::string types, Compute compute) {
    t.add(stem + "_b32", {types, compute});
    std::ranges::replace(types, 'u', 'w');
    t.add(stem + "_b16", {types, compute});
  };
  both("v_mov", "u=u", copy);
  both("v_not", "u=u", lanewise([](Word a) { return ~a; }));
  both("v_and", "u=uu", lanewise([](Word a, Word b) { return a & b; }));
  both("v_or", "u=uu", lanewise([](Word a, Word b) { return a | b; }));
  both("v_xor", "u=uu", lanewise([](Word a, Word b) { return a ^ b; }));
  both("v_cndmask", "u=uum",
       lanewise([](Word a, Word b, Word on) { return (a & ~on) | (b & on); }));
  both("v_bitop3", "u=uuu", any_logic);
  t.add("v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", {"u=u", copy});
  t.add("v_movrels_b32", {.types = "u=u", .compute = copy, .immediate = 0b0001});
  t.add("v_movreld_b32", {.types = "u=u", .compute = copy, .immediate = 0b1000});
  t.add("v_movrelsd_b32", {.types = "u=u", .compute = copy, .immediate = 0b1001});
  t.add("v_mov_b64", "q=q", [](uint64_t a) { return a; });
  t.add("v_xnor_b32", "u=uu", [](Word a, Word b) { return ~(a ^ b); });
  t.add("v_or3_b32", "u=uuu", [](Word a, Word b, Word c) { return a | b | c; });
  t.add("v_xor3_b32", "u=uuu", [](Word a, Word b, Word c) { return a ^ b ^ c; });
  t.add("v_and_or_b32", "u=uuu", [](Word a, Word b, Word c) { return (a & b) | c; });
  t.add("v_bfi_b32", "u=uuu", [](Word a, Word b, Word c) { return (a & b) | (~a & c); });
}

void add_shifts(Operations& t) {
  t.add("v_lshlrev_b16", "w=ww", [](Word by, Word x) { return x << by % 16; });
  t.add("v_lshrrev_b16", "w=ww", [](Word by, Word x) { return x >> by % 16; });
  t.add("v_ashrrev_i16", "s=ws", [](Word by, int32_t x) { return x >> by % 16; });
  t.add("v_lshlrev_b32", "u=uu", [](Word by, Word x) { return x << by % 32; });
  t.add("v_lshrrev_b32", "u=uu", [](Word by, Word x) { return x >> by % 32; });
  t.add("v_ashrrev_i32", "u=uu", [](Word by, int32_t x) { return x >> by % 32; });
  t.add("v_lshlrev_b64", "q=uq", [](Word by, uint64_t x) { return x << by % 64; });
  t.add("v_lshrrev_b64", "q=uq", [](Word by, uint64_t x) { return x >> by % 64; });
  t.add("v_ashrrev_i64", "q=uQ", [](Word by, int64_t x) { return x >> by % 64; });
  t.add("v_lshl_or_b32", "u=uuu", [](Word a, Word b, Word c) { return a << b % 32 | c; });
  t.add("v_alignbit_b32", "u=uuu", [](Word high, Word low, Word by) {
    return static_cast<Word>((uint64_t{high} << 32 | low) >> by % 32);
  });
  t.add("v_alignbyte_b32", "u=uuu", [](Word high, Word low, Word by) {
    return static_cast<Word>((uint64_t{high} << 32 | low) >> by % 4 * 8);
  });
}

/// Each byte of `selectors` picks a byte, the sign of a 16-bit half, zeros or ones.
Word permute_bytes(Word high, Word low, Word selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  Word result = 0;
  for (int at = 0; at < 32; at += 8) {
    const auto selector = static_cast<int>(field(selectors, at, 8));
    const Word byte = selector < 8     ? field(bytes, 8 * selector, 8)
                      : selector < 12  ? field(bytes, 16 * (selector - 8) + 15, 1) * 0xff
                      : selector == 12 ? 0
                                       : 0xff;
    result |= byte << at;
  }
  return result;
}

/// Counts the bits of a mask that stand for lanes before this one, from lane `first` on.
template <int first>
void count_lanes_before(const Sources& in, Word* out, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    const Word before = field(in.lanes[0][lane], 0, std::clamp(lane - first, 0, 32));
    out[lane] = std::popcount(before) + in.lanes[1][lane];
  }
}

void add_fields(Operations& t) {
  t.add("v_bfe_u32", "u=uuu", [](Word x, Word at, Word bits) { return extract(x, at, bits % 32); });
  t.add("v_bfe_i32", "u=uuu",
        [](int32_t x, Word at, Word bits) { return extract(x, at, bits % 32); });
  t.add("v_bfm_b32", "u=uu", [](Word bits, Word at) { return ((1U << bits % 32) - 1) << at % 32; });
  t.add("v_perm_b32", "u=uuu", [](Word a, Word b, Word c) { return permute_bytes(a, b, c); });
  t.add("v_pack_b32_f16", "u=ww", [](Word low, Word high) { return high << 16 | low; });
  t.add("v_bfrev_b32", "u=u", [](Word x) { return reversed(x); });
  t.add("v_bcnt_u32_b32", "u=uu", [](Word x, Word more) { return std::popcount(x) + more; });
  t.add("v_ffbh_u32 v_clz_i32_u32", "u=u", [](Word x) { return leading_zeros(x); });
  t.add("v_ffbl_b32 v_ctz_i32_b32", "u=u", [](Word x) { return trailing_zeros(x); });
  t.add("v_ffbh_i32 v_cls_i32", "u=u", [](Word x) { return leading_signs(x); });
  t.add("v_mbcnt_lo_u32_b32", {"u=uu", count_lanes_before<0>});
  t.add("v_mbcnt_hi_u32_b32", {"u=uu", count_lanes_before<32>});
}

}  // namespace

void add_integer_operations(Operations& table) {
  add_sums(table);
  add_products(table);
  add_fieldwise(table);
  add_extremes<Word>(table);
  add_extremes<int32_t>(table);
  add_logic(table);
  add_shifts(table);
  add_fields(table);
}

}  // namespace warpfold::codegen::emulator::amdgcn
