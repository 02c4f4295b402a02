#include "codegen/emulator/ptx/syntax.h"

#include <fmt/core.h>

#include <bit>
#include <utility>

#include "warpfold/error.h"

namespace warpfold::codegen::emulator::ptx {

void refuse(int line, const std::string& what) {
  throw InputError(fmt::format("PTX line {}: {}", line, what));
}

void check_limit(int line, s64 count, s64 limit, std::string_view things) {
  if (count > limit) refuse(line, fmt::format("the emulator takes at most {} {}", limit, things));
}

std::optional<Type> type_named(std::string_view name) {
  using enum Type::Kind;
  static constexpr std::pair<std::string_view, Type> table[] = {
      {"b32", {untyped, 32}},      {"f32", {ieee, 32}},         {"s32", {integer, 32}},
      {"u32", {natural, 32}},      {"b64", {untyped, 64}},      {"s64", {integer, 64}},
      {"u64", {natural, 64}},      {"f64", {ieee, 64}},         {"pred", {predicate, 1}},
      {"b16", {untyped, 16}},      {"s16", {integer, 16}},      {"u16", {natural, 16}},
      {"b8", {untyped, 8}},        {"s8", {integer, 8}},        {"u8", {natural, 8}},
      {"f16", {ieee, 16}},         {"f16x2", {ieee, 16, 2}},    {"bf16", {bfloat, 16}},
      {"bf16x2", {bfloat, 16, 2}}, {"f32x2", {ieee, 32, 2}},    {"tf32", {tf32, 32}},
      {"s16x2", {integer, 16, 2}}, {"u16x2", {natural, 16, 2}}, {"e4m3x2", {e4m3, 8, 2}},
      {"e5m2x2", {e5m2, 8, 2}},    {"b128", {untyped, 64, 2}}};
  for (const auto& [spelling, type] : table) {
    if (spelling == name) return type;
  }
  return std::nullopt;
}

std::optional<u64> literal_bits(const Operand& literal, Type type) {
  const bool single = literal.kind == Operand::Kind::single;
  if (literal.kind == Operand::Kind::integer) {
    if (!type.is_float()) return literal.value;
    return literal.value == 0 ? std::optional<u64>(0) : std::nullopt;
  }
  if (!single && literal.kind != Operand::Kind::real) return std::nullopt;
  if (type == types::f32 || type == types::b32) {
    if (single) return literal.value;
    return std::bit_cast<u32>(static_cast<float>(std::bit_cast<double>(literal.value)));
  }
  if (type == types::f64 || type == types::b64) {
    if (!single) return literal.value;
    return std::bit_cast<u64>(double{std::bit_cast<float>(static_cast<u32>(literal.value))});
  }
  return std::nullopt;
}

}  // namespace warpfold::codegen::emulator::ptx
