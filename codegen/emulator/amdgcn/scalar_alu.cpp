// The scalar unit's integer instructions. Its float ones share the vector unit's code.
#include <algorithm>
#include <functional>
#include <limits>
#include <string>
#include <unordered_map>

#include "codegen/emulator/amdgcn/bits.h"
#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using std::int32_t;
using std::int64_t;
using std::uint64_t;

void compute(Wave& wave, const Instruction& instruction) {
  const uint64_t value =
      instruction.scalar_compute(wave.read(instruction.sources[0]),
                                 wave.read(instruction.sources[1]), wave.scalars[scalar::scc]);
  if (instruction.results[0].present()) wave.write(instruction.results[0], value);
}

/// The second source is EXEC. `immediate` says whether the result is its new value, not its old.
void change_exec(Wave& wave, const Instruction& instruction) {
  const Operand& exec = instruction.sources[1];
  const uint64_t old = wave.read(exec);
  const uint64_t value =
      instruction.scalar_compute(wave.read(instruction.sources[0]), old, wave.scalars[scalar::scc]);
  wave.write(exec, value);
  wave.write(instruction.results[0], instruction.immediate != 0 ? value : old);
  wave.whole_wave_mode = instruction.sources[0].value == ~uint64_t{0};
}

/// `immediate` says whether M0 offsets the result, not the source.
void move_relative(Wave& wave, const Instruction& instruction) {
  Operand result = instruction.results[0];
  Operand source = instruction.sources[0];
  Operand& moved = instruction.immediate != 0 ? result : source;
  const uint64_t index = uint64_t{moved.index} + wave.scalars[scalar::m0];
  // The chip uses the first register in place of one that does not exist.
  moved.index = static_cast<std::uint16_t>(index + moved.words <= scalar::vcc ? index : 0);
  wave.write(result, wave.read(source));
}

struct Operation {
  /// The result's type and then the sources', as in "q=qu". With "+" in place of "=", the last
  /// source is the result's old value.
  std::string_view types;
  ScalarCompute compute;
};

class Table : public std::unordered_map<std::string, Operation> {
 public:
  /// `F` takes two values and SCC.
  template <class F>
  void add(std::string_view names, std::string_view types, F /*operation*/) {
    insert_all(names, {types, adapt<F>(&F::operator())});
  }

  /// For an operation that sets SCC if its result is not zero.
  template <class T, class F>
  void add_tested(std::string_view names, std::string_view types, F /*operation*/) {
    add(names, types, [](T a, T b, Word& scc) {
      const auto result = F{}(a, b);
      scc = result != 0;
      return result;
    });
  }

 private:
  template <class F, class R, class A, class B>
  static ScalarCompute adapt(R (F::* /*call*/)(A, B, Word&) const) {
    return [](uint64_t a, uint64_t b, Word& scc) {
      return static_cast<uint64_t>(F{}(static_cast<A>(a), static_cast<B>(b), scc));
    };
  }

  void insert_all(std::string_view names, const Operation& operation) {
    for (const std::string_view name : split(names, ' ')) emplace(name, operation);
  }
};

Word with_carry(uint64_t exact, Word& scc) {
  scc = exact >> 32 != 0;
  return static_cast<Word>(exact);
}

Word with_overflow(int64_t exact, Word& scc) {
  scc = exact != static_cast<int32_t>(exact);
  return static_cast<Word>(exact);
}

template <int shift>
void add_shifted_sum(Table& t) {
  t.add("s_lshl" + std::to_string(shift) + "_add_u32", "u=uu",
        [](Word a, Word b, Word& scc) { return with_carry((uint64_t{a} << shift) + b, scc); });
}

void add_arithmetic(Table& t) {
  t.add("s_add_u32 s_add_co_u32", "u=uu",
        [](Word a, Word b, Word& scc) { return with_carry(uint64_t{a} + b, scc); });
  t.add("s_sub_u32 s_sub_co_u32", "u=uu",
        [](Word a, Word b, Word& scc) { return with_carry(uint64_t{a} - b, scc); });
  t.add("s_addc_u32 s_add_co_ci_u32", "u=uu",
        [](Word a, Word b, Word& scc) { return with_carry(uint64_t{a} + b + scc, scc); });
  t.add("s_subb_u32 s_sub_co_ci_u32", "u=uu",
        [](Word a, Word b, Word& scc) { return with_carry(uint64_t{a} - b - scc, scc); });
  t.add("s_add_i32 s_add_co_i32", "u=uu",
        [](int32_t a, int32_t b, Word& scc) { return with_overflow(int64_t{a} + b, scc); });
  t.add("s_sub_i32 s_sub_co_i32", "u=uu",
        [](int32_t a, int32_t b, Word& scc) { return with_overflow(int64_t{a} - b, scc); });
  t.add("s_addk_i32 s_addk_co_i32", "u+uu",
        [](std::int16_t a, int32_t b, Word& scc) { return with_overflow(int64_t{a} + b, scc); });
  t.add("s_mulk_i32", "u+uu", [](std::int16_t a, Word b, Word&) { return a * b; });
  t.add("s_add_nc_u64", "q=qq", [](uint64_t a, uint64_t b, Word&) { return a + b; });
  t.add("s_sub_nc_u64", "q=qq", [](uint64_t a, uint64_t b, Word&) { return a - b; });
  t.add("s_mul_u64", "q=qq", [](uint64_t a, uint64_t b, Word&) { return a * b; });
  t.add("s_mul_i32", "u=uu", [](Word a, Word b, Word&) { return a * b; });
  t.add("s_mul_hi_u32", "u=uu", [](Word a, Word b, Word&) { return uint64_t{a} * b >> 32; });
  t.add("s_mul_hi_i32", "u=uu", [](int32_t a, int32_t b, Word&) { return int64_t{a} * b >> 32; });
  t.add("s_min_i32", "u=uu", [](int32_t a, int32_t b, Word& scc) { return (scc = a < b) ? a : b; });
  t.add("s_max_i32", "u=uu", [](int32_t a, int32_t b, Word& scc) { return (scc = a > b) ? a : b; });
  t.add("s_min_u32", "u=uu", [](Word a, Word b, Word& scc) { return (scc = a < b) ? a : b; });
  t.add("s_max_u32", "u=uu", [](Word a, Word b, Word& scc) { return (scc = a > b) ? a : b; });
  const auto distance = [](Word a, Word b) { return (a - b) >> 31 != 0 ? b - a : a - b; };
  t.add_tested<Word>("s_abs_i32", "u=u", distance);
  t.add_tested<Word>("s_absdiff_i32", "u=uu", distance);
  add_shifted_sum<1>(t);
  add_shifted_sum<2>(t);
  add_shifted_sum<3>(t);
  add_shifted_sum<4>(t);
}

void add_moves(Table& t) {
  t.add("s_movk_i32", "u=u", [](std::int16_t a, Word, Word&) { return a; });
  t.add("s_cmovk_i32", "u+uu", [](std::int16_t a, int32_t b, Word& scc) { return scc ? a : b; });
  t.add("s_sext_i32_i8", "u=u", [](Word a, Word, Word&) { return sign_extended(a, 8); });
  t.add("s_sext_i32_i16", "u=u", [](Word a, Word, Word&) { return sign_extended(a, 16); });
  t.add("s_pack_ll_b32_b16", "u=uu", [](Word a, Word b, Word&) { return b << 16 | (a & 0xffff); });
  t.add("s_pack_hl_b32_b16", "u=uu", [](Word a, Word b, Word&) { return b << 16 | a >> 16; });
  t.add("s_pack_lh_b32_b16", "u=uu",
        [](Word a, Word b, Word&) { return (b & 0xffff0000) | (a & 0xffff); });
  t.add("s_pack_hh_b32_b16", "u=uu",
        [](Word a, Word b, Word&) { return (b & 0xffff0000) | a >> 16; });
}

/// The operations that come in both widths.
template <class T>
void add_bits(Table& t) {
  using Signed = std::make_signed_t<T>;
  static constexpr Word width = std::numeric_limits<T>::digits;
  constexpr bool wide = width == 64;
  const auto sized = [](std::string_view stems) {
    std::string names;
    for (const auto stem : split(stems, ' ')) names.append(stem) += std::to_string(width) + " ";
    return names;
  };
  const std::string_view unary = wide ? "q=q" : "u=u";
  const std::string_view binary = wide ? "q=qq" : "u=uu";
  const std::string_view shift = wide ? "q=qu" : "u=uu";
  const std::string_view signed_shift = wide ? "q=Qu" : "u=uu";
  const std::string_view count = wide ? "u=q" : "u=u";

  t.add(sized("s_mov_b"), unary, [](T a, T, Word&) { return a; });
  const auto choose = [](T a, T b, Word& scc) { return scc ? a : b; };
  t.add(sized("s_cselect_b"), binary, choose);
  t.add(sized("s_cmov_b"), wide ? "q+qq" : "u+uu", choose);
  t.add_tested<T>(sized("s_not_b"), unary, [](T a, T) { return ~a; });
  t.add_tested<T>(sized("s_and_b"), binary, std::bit_and<T>());
  t.add_tested<T>(sized("s_or_b"), binary, std::bit_or<T>());
  t.add_tested<T>(sized("s_xor_b"), binary, std::bit_xor<T>());
  t.add_tested<T>(sized("s_nand_b"), binary, [](T a, T b) { return ~(a & b); });
  t.add_tested<T>(sized("s_nor_b"), binary, [](T a, T b) { return ~(a | b); });
  t.add_tested<T>(sized("s_xnor_b"), binary, [](T a, T b) { return ~(a ^ b); });
  // Up to gfx10 the sources are counted from one, and later from zero.
  t.add_tested<T>(sized("s_andn2_b s_and_not1_b"), binary, [](T a, T b) { return a & ~b; });
  t.add_tested<T>(sized("s_orn2_b s_or_not1_b"), binary, [](T a, T b) { return a | ~b; });
  t.add_tested<T>(sized("s_andn1_b s_and_not0_b"), binary, [](T a, T b) { return ~a & b; });
  t.add_tested<T>(sized("s_orn1_b s_or_not0_b"), binary, [](T a, T b) { return ~a | b; });

  t.add_tested<T>(sized("s_lshl_b"), shift, [](T a, T b) { return a << b % width; });
  t.add_tested<T>(sized("s_lshr_b"), shift, [](T a, T b) { return a >> b % width; });
  t.add_tested<T>(sized("s_ashr_i"), signed_shift, [](Signed a, T b) { return a >> b % width; });
  t.add_tested<T>(sized("s_bfe_u"), shift,
                  [](T a, Word b) { return extract(a, b, field(b, 16, 7)); });
  t.add_tested<T>(sized("s_bfe_i"), signed_shift,
                  [](Signed a, Word b) { return extract(a, b, field(b, 16, 7)); });
  t.add(sized("s_bfm_b"), wide ? "q=uu" : "u=uu",
        [](Word a, Word b, Word&) { return ((T{1} << a % width) - 1) << b % width; });
  t.add(sized("s_brev_b"), unary, [](T a, T, Word&) { return reversed(a); });
  t.add(sized("s_bitset0_b"), wide ? "q+uq" : "u+uu",
        [](Word a, T b, Word&) { return b & ~(T{1} << a % width); });
  t.add(sized("s_bitset1_b"), wide ? "q+uq" : "u+uu",
        [](Word a, T b, Word&) { return b | T{1} << a % width; });
  t.add_tested<T>(sized("s_bitcmp0_b"), shift.substr(1),
                  [](T a, T b) { return ~a >> b % width & 1; });
  t.add_tested<T>(sized("s_bitcmp1_b"), shift.substr(1),
                  [](T a, T b) { return a >> b % width & 1; });

  t.add_tested<T>(sized("s_bcnt0_i32_b"), count, [](T a, T) { return std::popcount<T>(~a); });
  t.add_tested<T>(sized("s_bcnt1_i32_b"), count, [](T a, T) { return std::popcount(a); });
  t.add(sized("s_ff0_i32_b"), count, [](T a, T, Word&) { return trailing_zeros<T>(~a); });
  t.add(sized("s_ff1_i32_b s_ctz_i32_b"), count, [](T a, T, Word&) { return trailing_zeros(a); });
  t.add(sized("s_flbit_i32_b s_clz_i32_u"), count, [](T a, T, Word&) { return leading_zeros(a); });
  t.add(wide ? "s_flbit_i32_i64 s_cls_i32_i64" : "s_flbit_i32 s_cls_i32", wide ? "u=Q" : "u=u",
        [](T a, T, Word&) { return leading_signs(a); });
}

template <class Relation>
void add_comparison(Table& t, const std::string& relation) {
  t.add_tested<int32_t>("s_cmp_" + relation + "_i32", "=uu", Relation());
  t.add_tested<Word>("s_cmp_" + relation + "_u32 s_cmpk_" + relation + "_u32", "=uu", Relation());
  t.add_tested<int32_t>("s_cmpk_" + relation + "_i32", "=uu",
                        [](int32_t a, int32_t b) { return Relation()(a, sign_extended(b, 16)); });
}

Table make_table() {
  Table t;
  add_arithmetic(t);
  add_moves(t);
  add_bits<Word>(t);
  add_bits<uint64_t>(t);
  add_comparison<std::equal_to<>>(t, "eq");
  add_comparison<std::not_equal_to<>>(t, "lg");
  add_comparison<std::less<>>(t, "lt");
  add_comparison<std::less_equal<>>(t, "le");
  add_comparison<std::greater<>>(t, "gt");
  add_comparison<std::greater_equal<>>(t, "ge");
  t.add_tested<uint64_t>("s_cmp_eq_u64", "=qq", std::equal_to<>());
  t.add_tested<uint64_t>("s_cmp_lg_u64", "=qq", std::not_equal_to<>());
  return t;
}

/// Removes the first `part` from `name`, if there is one.
bool remove_part(std::string& name, std::string_view part) {
  const std::size_t at = name.find(part);
  if (at != std::string::npos) name.erase(at, part.size());
  return at != std::string::npos;
}

}  // namespace

bool decode_scalar(Decoding& d) {
  static const Table table = make_table();
  std::string name(d.name);
  const bool saves_exec = remove_part(name, "_saveexec");
  const bool writes_exec = remove_part(name, "_wrexec");
  const bool moves_from = remove_part(name, "rels");
  const bool moves_to = remove_part(name, "reld");
  const auto found = table.find(name);
  if (found == table.end()) return false;

  Instruction instruction = d.step(moves_from || moves_to ? move_relative : compute);
  instruction.scalar_compute = found->second.compute;
  instruction.immediate = writes_exec || moves_to;
  std::string_view types = found->second.types;
  std::size_t at = 0;
  if (!types.starts_with('=')) instruction.results[0] = d.result(at++, Type{types[0]});
  const bool updates = types[at] == '+';
  types.remove_prefix(at + 1);
  if (updates || saves_exec || writes_exec) {
    types.remove_suffix(1);
    instruction.sources[1] = instruction.results[0];
  }
  if (saves_exec || writes_exec) {
    instruction.run = change_exec;
    instruction.sources[1].index = scalar::exec;
  }
  d.expect_operands(at + types.size());
  for (std::size_t i = 0; i < types.size(); ++i) {
    instruction.sources[i] = d.source(at + i, Type{types[i]});
  }
  d.emit(instruction);
  return true;
}

}  // namespace warpfold::codegen::emulator::amdgcn
