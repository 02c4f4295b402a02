// The vector unit's comparisons, which give one bit a lane.
#include <array>

#include "codegen/emulator/amdgcn/operations.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

/// The bits of `immediate` accept, in turn: less, equal, greater and unordered.
template <class T>
void compare(const Sources& in, Word* __restrict out, int lanes) {
  const auto accepts = [&](int outcome) { return Word{0} - field(in.immediate, outcome, 1); };
  const Word less = accepts(0);
  const Word equal = accepts(1);
  const Word greater = accepts(2);
  const Word unordered = accepts(3);
  for (int lane = 0; lane < lanes; ++lane) {
    const T a = lane_value<T>(in.lanes[0], lane);
    const T b = lane_value<T>(in.lanes[1], lane);
    out[flags_at + lane] = a < b ? less : a == b ? equal : a > b ? greater : unordered;
  }
}

/// The bits of `classes` are: signalling and quiet NaN, then from -inf up to +inf.
template <int width, int fraction_bits>
bool in_class(std::uint64_t bits, Word classes) {
  constexpr std::uint64_t sign = std::uint64_t{1} << (width - 1);
  constexpr std::uint64_t least_normal = std::uint64_t{1} << fraction_bits;
  constexpr std::uint64_t infinity = sign - least_normal;
  const std::uint64_t size = bits & (sign - 1);
  const int rank = (size != 0) + (size >= least_normal) + (size == infinity);
  const int place = size > infinity      ? static_cast<int>(field(size, fraction_bits - 1, 1))
                    : (bits & sign) != 0 ? 5 - rank
                                         : 6 + rank;
  return field(classes, place, 1) != 0;
}

void add_relations(Operations& t, const std::string& suffix, char type, Compute compute) {
  // Each stands at the number whose bits it accepts.
  constexpr std::array relations{"f", "lt",  "eq",  "le",  "gt",  "lg",  "ge",  "o",
                                 "u", "nge", "nlg", "ngt", "nle", "neq", "nlt", "t"};
  const auto add = [&](const std::string& relation, Word accepted) {
    t.add("v_cmp_" + relation + "_" + suffix,
          {.types = {'m', '=', type, type}, .compute = compute, .immediate = accepted});
  };
  for (Word accepted = 0; accepted < relations.size(); ++accepted)
    add(relations[accepted], accepted);
  add("ne", 0b0101);
  add("tru", 0b1111);
}

}  // namespace

void add_comparisons(Operations& table) {
  add_relations(table, "f16", 'h', compare<float>);
  add_relations(table, "f32", 'f', compare<float>);
  add_relations(table, "f64", 'd', compare<double>);
  add_relations(table, "i16", 's', compare<std::int32_t>);
  add_relations(table, "u16", 'w', compare<std::int32_t>);
  add_relations(table, "i32", 'u', compare<std::int32_t>);
  add_relations(table, "u32", 'u', compare<Word>);
  add_relations(table, "i64", 'Q', compare<std::int64_t>);
  add_relations(table, "u64", 'q', compare<std::uint64_t>);
  // These take bits, so that no mode flushes a subnormal.
  table.add("v_cmp_class_f16", "m=ww", [](Word x, Word set) { return in_class<16, 10>(x, set); });
  table.add("v_cmp_class_f32", "m=uu", [](Word x, Word set) { return in_class<32, 23>(x, set); });
  table.add("v_cmp_class_f64", "m=qu",
            [](std::uint64_t x, Word set) { return in_class<64, 52>(x, set); });
}

}  // namespace warpfold::codegen::emulator::amdgcn
