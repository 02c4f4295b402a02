#include "ir/op.h"

#include <algorithm>
#include <array>
#include <cstddef>

namespace warpfold::ir {
namespace {

using enum OpTraits::Family;
using enum OpTraits::Operands;
constexpr int variadic = OpTraits::variadic;
constexpr bool associative = true;

constexpr auto table = std::to_array<OpTraits>({
    {Op::constant, "constant", 0, leaf},
    {Op::variable, "variable", 0, leaf},
    {Op::load, "load", 2, load},
    {Op::address, "address", 1, load},
    {Op::read, "read", variadic, definition},
    {Op::reduced, "reduced", variadic, definition},
    {Op::complex, "complex", 2, definition},
    {Op::real, "real", 1, definition},
    {Op::imag, "imag", 1, definition},
    {Op::cast, "cast", 1, conversion},
    {Op::bitcast, "bitcast", 1, conversion},
    {Op::ramp, "ramp", 2, vector, integers},
    {Op::broadcast, "broadcast", 1, vector},
    {Op::add, "add", 2, arithmetic, numbers, associative},
    {Op::sub, "sub", 2, arithmetic, numbers},
    {Op::mul, "mul", 2, arithmetic, numbers, associative},
    {Op::div, "div", 2, arithmetic, numbers},
    {Op::mod, "mod", 2, arithmetic, integers},
    {Op::trunc_div, "trunc_div", 2, arithmetic, integers},
    {Op::trunc_mod, "trunc_mod", 2, arithmetic, integers},
    {Op::min, "min", 2, arithmetic, numbers, associative},
    {Op::max, "max", 2, arithmetic, numbers, associative},
    {Op::min_number, "min_number", 2, simple, floats, associative},
    {Op::max_number, "max_number", 2, simple, floats, associative},
    {Op::bit_and, "bit_and", 2, bitwise, bits, associative},
    {Op::bit_or, "bit_or", 2, bitwise, bits, associative},
    {Op::bit_xor, "bit_xor", 2, bitwise, bits, associative},
    {Op::bit_not, "bit_not", 1, bitwise, bits},
    {Op::shl, "shl", 2, bitwise, integers},
    {Op::shr, "shr", 2, bitwise, integers},
    {Op::eq, "eq", 2, comparison},
    {Op::ne, "ne", 2, comparison},
    {Op::lt, "lt", 2, comparison, numbers},
    {Op::le, "le", 2, comparison, numbers},
    {Op::select, "select", 3, simple},
    {Op::neg, "neg", 1, simple, numbers},
    {Op::abs, "abs", 1, simple, signed_numbers},
    {Op::floor, "floor", 1, simple, floats},
    {Op::ceil, "ceil", 1, simple, floats},
    {Op::round, "round", 1, simple, floats},
    {Op::fma, "fma", 3, simple, floats},
    {Op::pack, "pack", variadic, simple},
    {Op::dot, "dot", 3, simple},
    {Op::sqrt, "sqrt", 1, root, floats},
    {Op::exp, "exp", 1, transcendental, floats},
    {Op::exp2, "exp2", 1, transcendental, floats},
    {Op::expm1, "expm1", 1, transcendental, floats},
    {Op::log, "log", 1, transcendental, floats},
    {Op::log1p, "log1p", 1, transcendental, floats},
    {Op::tanh, "tanh", 1, transcendental, floats},
    {Op::erf, "erf", 1, transcendental, floats},
    {Op::sin, "sin", 1, transcendental, floats},
    {Op::cos, "cos", 1, transcendental, floats},
    {Op::pow, "pow", 2, transcendental, floats},
    {Op::fast_exp, "fast_exp", 1, transcendental, floats},
    {Op::fast_exp2, "fast_exp2", 1, transcendental, floats},
    {Op::fast_reciprocal, "fast_reciprocal", 1, root, floats},
    {Op::shuffle_xor, "shuffle_xor", 2, shuffle, word},
    {Op::shuffle_up, "shuffle_up", 2, shuffle, word},
    {Op::shuffle_down, "shuffle_down", 2, shuffle, word},
    {Op::shuffle_index, "shuffle_index", 2, shuffle, word},
    {Op::warp_reduce, "warp_reduce", 1, target},
    {Op::call, "call", variadic, target},
});

constexpr bool has_each_op_in_its_place() {
  for (std::size_t i = 0; i < table.size(); ++i) {
    if (table[i].op != static_cast<Op>(i)) return false;
  }
  return table.back().op == Op::call;
}
static_assert(has_each_op_in_its_place());

}  // namespace

const OpTraits& traits(Op op) { return table.at(static_cast<std::size_t>(op)); }

std::optional<Op> op_named(std::string_view name) {
  const auto* const found = std::ranges::find(table, name, &OpTraits::name);
  return found == table.end() ? std::nullopt : std::optional(found->op);
}

std::optional<Op> op_numbered(std::int64_t number) {
  return number >= 0 && number < std::ssize(table) ? std::optional(table[number].op) : std::nullopt;
}

}  // namespace warpfold::ir
