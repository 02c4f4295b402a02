#include "codegen/cuda/spelling.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cmath>
#include <map>
#include <vector>

#include "runtime/half.h"
#include "warpfold/error.h"

namespace warpfold::codegen::cuda {
namespace {

using ir::Op;
using Form = Scalar::Form;

bool is_half(DType type) { return type.is_float() && type.bits == 16; }
DType unsigned_like(DType type) { return {DType::Kind::uint, type.bits}; }

Scalar convert(DType type, const Scalar& value) {
  return {fmt::format("({}){}", type_name(type), value.bracketed()), Form::operand};
}

Scalar infix(const Scalar& a, std::string_view symbol, const Scalar& b) {
  return {fmt::format("{} {} {}", a.bracketed(), symbol, b.bracketed())};
}

Scalar choose(const Scalar& test, const Scalar& a, const Scalar& b) {
  return {fmt::format("{} ? {} : {}", test.bracketed(), a.bracketed(), b.bracketed())};
}

// C++ promotes narrow integers to int, and leaves the overflow of signed ones undefined.
Scalar wrapping(DType type, const Scalar& a, std::string_view symbol, const Scalar& b) {
  const DType wide = type.bits == 64 ? u64 : u32;
  if (type.is_float() || type == wide || (type.is_index() && symbol != "<<")) {
    return infix(a, symbol, b);
  }
  return convert(type, infix(convert(wide, a), symbol, convert(wide, b)));
}

// For an operation that cannot overflow.
Scalar narrowed(DType type, const Scalar& value) {
  return type.is_integer() && type.bits < 32 ? convert(type, value) : value;
}

Scalar negate(DType type, const Scalar& value) {
  if (type.is_float() || type.is_index()) return {"-" + value.bracketed()};
  return wrapping(type, {"0", Form::atom}, "-", value);
}

Scalar integer_literal(DType type, std::int64_t value) {
  if (type.bits < 32) return {fmt::format("({}){}", type_name(type), value), Form::atom};
  const std::string_view suffix = type.bits == 64 ? "ll" : "";
  if (!type.is_signed()) {
    const auto bits = static_cast<std::uint64_t>(value);
    return {
        bits > 0xffff ? fmt::format("{:#x}u{}", bits, suffix) : fmt::format("{}u{}", bits, suffix),
        Form::atom};
  }
  // The lowest value has no literal of its type.
  if (value == lowest(type)->integer) return {fmt::format("{}{} - 1", value + 1, suffix)};
  return {fmt::format("{}{}", value, suffix), value < 0 ? Form::compound : Form::atom};
}

Scalar float_literal(DType type, double value) {
  const std::uint64_t bits = runtime::float_to_bits(type, value);
  if (type.bits < 32) return {fmt::format("({}){:#x}", type_name(type), bits), Form::atom};
  const auto single = static_cast<float>(value);
  if (value != 0 && !(type == f32 ? std::isnormal(single) : std::isnormal(value))) {
    const DType word = unsigned_like(type);
    return spell_bitcast(type, word, integer_literal(word, static_cast<std::int64_t>(bits)));
  }
  std::string text = type == f32 ? fmt::format("{}", single) : fmt::format("{}", value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return {type == f32 ? text + "f" : text, std::signbit(value) ? Form::compound : Form::atom};
}

struct Helper {
  std::string_view name;
  std::string_view instruction;
  /// PTX's register letters: the result's, then the operands'.
  std::string_view registers;
};

constexpr auto helpers = std::to_array<Helper>({
    {"wf_from_f16", "cvt.f32.f16", "fh"},
    {"wf_to_f16", "cvt.rn.f16.f32", "hf"},
    {"wf_to_bf16", "cvt.rn.bf16.f32", "hf"},
    {"wf_to_f16x2", "cvt.rn.f16x2.f32", "rff"},
    {"wf_to_bf16x2", "cvt.rn.bf16x2.f32", "rff"},
    {"wf_exp2", "ex2.approx.ftz.f32", "ff"},
    {"wf_reciprocal", "rcp.approx.ftz.f32", "ff"},
    {"wf_min", "min.NaN.f32", "fff"},
    {"wf_max", "max.NaN.f32", "fff"},
    {"wf_reduce_min_sync", "redux.sync.min.NaN.f32", "ffr"},
    {"wf_reduce_max_sync", "redux.sync.max.NaN.f32", "ffr"},
    {"wf_reduce_min_number_sync", "redux.sync.min.f32", "ffr"},
    {"wf_reduce_max_number_sync", "redux.sync.max.f32", "ffr"},
});

std::string define(const Helper& helper) {
  const auto type = [](char letter) {
    return type_name(letter == 'f' ? f32 : (letter == 'h' ? u16 : u32));
  };
  std::vector<std::string> parameters;
  std::vector<std::string> inputs;
  std::string operands = "%0";
  for (std::size_t i = 1; i < helper.registers.size(); ++i) {
    const char name = static_cast<char>('a' + i - 1);
    parameters.push_back(fmt::format("{} {}", type(helper.registers[i]), name));
    inputs.push_back(fmt::format("\"{}\"({})", helper.registers[i], name));
    operands += fmt::format(", %{}", i);
  }
  return fmt::format(
      "static __device__ __forceinline__ {0} {1}({2}) {{\n"
      "  {0} result;\n"
      "  asm{3}(\"{4} {5};\" : \"={6}\"(result) : {7});\n"
      "  return result;\n"
      "}}\n\n",
      type(helper.registers[0]), helper.name, fmt::join(parameters, ", "),
      helper.name.ends_with("_sync") ? " volatile" : "", helper.instruction, operands,
      helper.registers[0], fmt::join(inputs, ", "));
}

// NVRTC breaks a vector into scalars and joins them again, but fails to if the store's address is
// also the base of another's. Clang keeps it whole, and the emulator must see it as a store.
std::string define_store(DType word, int count) {
  const char letter = word.is_float() ? (word == f32 ? 'f' : 'd') : (word.bits == 32 ? 'r' : 'l');
  std::vector<std::string> operands;
  std::vector<std::string> inputs;
  for (int i = 0; i < count; ++i) {
    operands.push_back(fmt::format("%{}", i + 2));
    inputs.push_back(fmt::format("\"{}\"(v.{})", letter, "xyzw"[i]));
  }
  return fmt::format(R"(template <int offset>
static __device__ __forceinline__ void wf_store_{0}(void* base, {0} v) {{
#ifdef __clang__
  *({0}*)((char*)base + offset) = v;
#else
  asm volatile("st.global.v{1}.b{2} [%0+%1], {{{3}}};"
               : : "l"(base), "n"(offset), {4} : "memory");
#endif
}}

)",
                     vector_name(word, count), count, word.bits, fmt::join(operands, ", "),
                     fmt::join(inputs, ", "));
}

constexpr std::string_view prefetch_helper =
    R"(static __device__ __forceinline__ void wf_prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

)";

constexpr std::string_view shared_address_helper =
    R"(static __device__ __forceinline__ unsigned wf_shared_address(const void* pointer) {
#ifdef __clang__
  return (unsigned)(unsigned long long)(const __attribute__((address_space(3))) void*)pointer;
#else
  return (unsigned)__cvta_generic_to_shared(pointer);
#endif
}

)";

constexpr std::string_view map_type = R"(struct __align__(64) wf_map {
  unsigned char bytes[128];
};

)";

}  // namespace

std::string type_name(DType type) {
  if (type.is_bool()) return "bool";
  if (type.is_float() && type.bits >= 32) return type == f32 ? "float" : "double";
  static constexpr std::array signed_names{"signed char", "short", "int", "long long"};
  static constexpr std::array unsigned_names{"unsigned char", "unsigned short", "unsigned",
                                             "unsigned long long"};
  const int size = std::countr_zero(static_cast<unsigned>(type.bytes()));
  return (type.is_signed() ? signed_names : unsigned_names).at(size);
}

std::string storage_name(DType type) { return type_name(type.is_bool() ? u8 : type); }

std::string vector_name(DType type, int count) {
  if (count == 1) return storage_name(type);
  if (type.is_float()) return fmt::format("{}{}", type_name(type), count);
  return fmt::format("{}{}{}", type.is_signed() ? "" : "u", type.bits == 64 ? "longlong" : "int",
                     count);
}

Scalar spell_constant(const Expr& constant) {
  if (constant->type.is_bool()) return {constant->integer != 0 ? "true" : "false", Form::atom};
  return constant->type.is_float() ? float_literal(constant->type, constant->real)
                                   : integer_literal(constant->type, constant->integer);
}

Scalar spell_call(std::string_view function, std::span<const Scalar> args) {
  const auto plain = [](unsigned char c) { return c == '_' || (c < 128 && std::isalnum(c) != 0); };
  if (function.empty() || !std::ranges::all_of(function, plain)) {
    throw InputError(
        "in CUDA source, a called function's name must be made of letters, digits and _");
  }
  std::string list;
  for (const Scalar& arg : args) list += (list.empty() ? "" : ", ") + arg.text;
  return {fmt::format("{}({})", function, list), Form::operand};
}

Scalar spell_cast(DType to, DType from, const Scalar& value) {
  if (from == f16) return spell_call("wf_from_f16", {&value, 1});
  if (from == bf16) {
    return spell_bitcast(f32, u32, infix(convert(u32, value), "<<", {"16", Form::atom}));
  }
  if (is_half(to)) return spell_call("wf_to_" + to.name(), {&value, 1});
  return type_name(to) == type_name(from) ? value : convert(to, value);
}

Scalar spell_bitcast(DType to, DType from, const Scalar& value) {
  if (to == from) return value;
  if (to == f32) return spell_call("__uint_as_float", {&value, 1});
  if (to == f64) return spell_call("__longlong_as_double", {&value, 1});
  if (from == f32) return convert(to, spell_call("__float_as_uint", {&value, 1}));
  if (from == f64) return convert(to, spell_call("__double_as_longlong", {&value, 1}));
  return convert(to, value);
}

bool repeats_operands(Op op) { return op == Op::min || op == Op::max || op == Op::abs; }

Scalar spell(Op op, DType type, std::span<const Scalar> args) {
  static const std::map<Op, std::string_view> overflowing{
      {Op::add, "+"}, {Op::sub, "-"}, {Op::mul, "*"}, {Op::shl, "<<"}};
  static const std::map<Op, std::string_view> exact{
      {Op::div, "/"},    {Op::trunc_div, "/"}, {Op::trunc_mod, "%"}, {Op::bit_and, "&"},
      {Op::bit_or, "|"}, {Op::bit_xor, "^"},   {Op::shr, ">>"}};
  static const std::map<Op, std::string_view> comparisons{
      {Op::eq, "=="}, {Op::ne, "!="}, {Op::lt, "<"}, {Op::le, "<="}};

  const Scalar& a = args[0];
  if (overflowing.contains(op)) return wrapping(type, a, overflowing.at(op), args[1]);
  if (exact.contains(op)) return narrowed(type, infix(a, exact.at(op), args[1]));
  if (comparisons.contains(op)) return infix(a, comparisons.at(op), args[1]);
  if (op == Op::select) return choose(a, args[1], args[2]);
  if (op == Op::neg) return negate(type, a);
  if (op == Op::bit_not) return narrowed(type, {(type.is_bool() ? "!" : "~") + a.bracketed()});
  if (type.is_integer()) {
    if (op == Op::min) return choose(infix(a, "<", args[1]), a, args[1]);
    if (op == Op::max) return choose(infix(a, ">", args[1]), a, args[1]);
    if (op == Op::abs) return choose(infix(a, "<", {"0", Form::atom}), negate(type, a), a);
  }
  throw Error(fmt::format("the cuda back end has no {} for {}: run the pass pipeline first",
                          ir::op_name(op), type.name()));
}

std::string helpers_for(std::string_view source) {
  const auto calls = [&](std::string_view name) {
    return source.find(fmt::format("{}(", name)) != std::string_view::npos;
  };
  std::string definitions(calls("wf_prefetch") ? prefetch_helper : "");
  if (calls("wf_shared_address")) definitions += shared_address_helper;
  if (source.find(" wf_map ") != std::string_view::npos) definitions += map_type;
  for (const Helper& helper : helpers) {
    if (calls(helper.name)) definitions += define(helper);
  }
  for (const DType word : {f32, i32, u32, f64, i64, u64}) {
    for (const int count : {2, 4}) {
      if (source.find("wf_store_" + vector_name(word, count)) == source.npos) continue;
      definitions += define_store(word, count);
    }
  }
  return definitions;
}

}  // namespace warpfold::codegen::cuda
