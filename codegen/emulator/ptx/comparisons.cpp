// setp, set, selp and slct.
#include "codegen/emulator/ptx/integers.h"
#include "codegen/emulator/ptx/reals.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using types::pred;

constexpr std::string_view selectable = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64";
constexpr std::string_view comparable =
    "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64 f16 f16x2 bf16 bf16x2";

/// Every comparison is one of five tests, perhaps of swapped operands, perhaps inverted. Each test
/// is false for a NaN.
struct Comparison {
  enum Test : u8 { equal, less, at_most, different, ordered };
  Test test = equal;
  bool swapped = false;
  bool inverted = false;
};

Comparison take_comparison(Decoder& d, Type type) {
  using enum Comparison::Test;
  static constexpr Comparison of_integers[] = {
      {equal},      {equal, false, true}, {less}, {at_most},
      {less, true}, {at_most, true},      {less}, {at_most},
      {less, true}, {at_most, true}};
  static constexpr Comparison of_floats[] = {{equal},
                                             {different},
                                             {less},
                                             {at_most},
                                             {less, true},
                                             {at_most, true},
                                             {different, false, true},
                                             {equal, false, true},
                                             {at_most, true, true},
                                             {less, true, true},
                                             {at_most, false, true},
                                             {less, false, true},
                                             {ordered},
                                             {ordered, false, true}};
  if (type.is_float())
    return of_floats[d.take_one("eq ne lt le gt ge equ neu ltu leu gtu geu num nan")];
  return of_integers[d.take_one(type.is_signed() ? "eq ne lt le gt ge"
                                                 : "eq ne lt le gt ge lo ls hi hs")];
}

template <class T>
Value run_test(Decoder& d, Comparison::Test test, Value a, Value b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (test == Comparison::different)
      return d.map([](T x, T y) { return std::islessgreater(x, y); }, a, b);
    if (test == Comparison::ordered)
      return d.map([](T x, T y) { return !std::isunordered(x, y); }, a, b);
  }
  if (test == Comparison::equal) return d.map([](T x, T y) { return x == y; }, a, b);
  if (test == Comparison::less) return d.map([](T x, T y) { return x < y; }, a, b);
  return d.map([](T x, T y) { return x <= y; }, a, b);
}

/// The comparison of operands 1 and 2, for each element of their type.
std::vector<Value> compare(Decoder& d, Type type) {
  const Comparison comparison = take_comparison(d, type);
  const bool ftz = type.is_float() && type != types::f64 && d.take("ftz");
  if (type.kind == Type::Kind::bfloat) d.needs(90);
  std::vector<Value> results;
  for (int i = 0; i < type.count; ++i) {
    const auto operand = [&](int k) {
      return type.is_float() ? real_of(d, d.source(k, type), type, i, ftz) : extended(d, k, type);
    };
    const Value a = operand(comparison.swapped ? 2 : 1);
    const Value b = operand(comparison.swapped ? 1 : 2);
    const auto test = [&]<class T>(T) { return run_test<T>(d, comparison.test, a, b); };
    const Value holds = type.is_float() ? by_precision(a, test) : by_width_and_sign(type, test);
    results.push_back(comparison.inverted ? logic(d, Logic::not_first, holds) : holds);
  }
  return results;
}

/// Applies `.and`, `.or` or `.xor` with operand 3.
void combine(Decoder& d, std::vector<Value>& results) {
  static constexpr Logic functions[] = {Logic::both, Logic::either, Logic::differ};
  const int which = d.take_any("and or xor");
  if (which < 0) return;
  const Value other = d.source(3, pred);
  for (Value& result : results) result = logic(d, functions[which], result, other);
}

void decode_setp(Decoder& d) {
  std::vector<Value> results = compare(d, d.take_type(comparable));
  const auto [first, second] = d.pair(d.operand(0));
  const bool two = second.kind != Operand::Kind::sink;
  if (two && results.size() == 1) results.push_back(logic(d, Logic::not_first, results[0]));
  combine(d, results);
  if (two) d.assign(second, pred, results[1]);
  d.assign(first, pred, results[0]);
}

void decode_set(Decoder& d) {
  const Type to = d.take_type("u16 s16 u32 s32 f32 f16 f16x2 bf16 bf16x2");
  const Type from = d.take_type(to.count == 2 ? "f16x2 bf16x2" : comparable);
  const bool to_bfloat = to.kind == Type::Kind::bfloat;
  if (to_bfloat) d.needs(90);
  std::vector<Value> results = compare(d, from);
  combine(d, results);
  const u32 truth = !to.is_float() ? ~0U : to.bits == 32 ? 0x3f800000 : to_bfloat ? 0x3f80 : 0x3c00;
  for (Value& result : results) result = select(d, result, d.word(truth), d.word(0));
  d.result(to, from.count == 1 ? results[0] : pack(d, results[0], results[1], 16));
}

void decode_selp(Decoder& d) {
  const Type type = d.take_type(selectable);
  d.result(type, select(d, d.source(3, pred), d.source(1, type), d.source(2, type)));
}

void decode_slct(Decoder& d) {
  const Type type = d.take_type(selectable);
  const Type tested = d.take_type("s32 f32");
  const Value c = d.source(3, tested);
  const Value first = tested.is_float() ? run_test<float>(d, Comparison::at_most, d.word(0),
                                                          real_of(d, c, tested, 0, d.take("ftz")))
                                        : run_test<s32>(d, Comparison::at_most, d.word(0), c);
  d.result(type, select(d, first, d.source(1, type), d.source(2, type)));
}

}  // namespace

void add_comparisons(Opcodes& table) {
  table.any.insert(
      {{"setp", decode_setp}, {"set", decode_set}, {"selp", decode_selp}, {"slct", decode_slct}});
}

}  // namespace warpfold::codegen::emulator::ptx
