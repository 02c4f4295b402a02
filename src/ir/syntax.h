// The spellings that the printer and the parser share.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <memory>
#include <string_view>

#include "ir/expr.h"

namespace warpfold::ir::syntax {

inline constexpr int version = 1;

struct Infix {
  std::string_view symbol;
  Op op;
  int precedence;        ///< As in C.
  bool logical = false;  ///< For bools alone.
  bool swapped = false;  ///< Read, but never printed.
};

inline constexpr auto infixes = std::to_array<Infix>({
    {"||", Op::bit_or, 1, true},
    {"&&", Op::bit_and, 2, true},
    {"|", Op::bit_or, 3},
    {"^", Op::bit_xor, 4},
    {"&", Op::bit_and, 5},
    {"==", Op::eq, 6},
    {"!=", Op::ne, 6},
    {"<", Op::lt, 7},
    {"<=", Op::le, 7},
    {">", Op::lt, 7, false, true},
    {">=", Op::le, 7, false, true},
    {"<<", Op::shl, 8},
    {">>", Op::shr, 8},
    {"+", Op::add, 9},
    {"-", Op::sub, 9},
    {"*", Op::mul, 10},
    {"/", Op::div, 10},
    {"%", Op::mod, 10},
});

// These follow the order of their enumerations.
using Words = std::array<std::string_view, 3>;
inline constexpr Words roles{"input", "output", "scalar"};
inline constexpr Words loop_kinds{"for", "unrolled", "vectorized"};
inline constexpr Words symmetries{"ordered", "commutative", "bitwise"};
inline constexpr std::array<std::string_view, 5> scopes{"temporary", "shared", "local", "scratch",
                                                        "map"};
inline constexpr std::array<std::string_view, 2> awaited{"copies", "products"};

/// Words that mean something wherever a value may stand. Other keywords may serve as names.
inline constexpr auto reserved =
    std::to_array<std::string_view>({"true", "false", "inf", "nan", "thread_x", "thread_y",
                                     "thread_z", "block_x", "block_y", "block_z", "cpu_threads"});

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || is_digit(c);
}

/// The length of the unquoted name that `text` starts with: words joined by single dots.
constexpr std::size_t bare_name_length(std::string_view text) {
  if (text.empty() || is_digit(text[0]) || text[0] == '.') return 0;
  const auto word_at = [&](std::size_t i) { return i < text.size() && is_word_character(text[i]); };
  std::size_t length = 0;
  while (word_at(length) || (word_at(length + 1) && length > 0 && text[length] == '.')) ++length;
  return length;
}

/// Whether all of `text` is a number that fits `value`.
template <class T, class... Base>
bool read_number(std::string_view text, T& value, Base... base) {
  const char* const end = std::to_address(text.end());
  const auto [stop, error] = std::from_chars(std::to_address(text.begin()), end, value, base...);
  return error == std::errc() && stop == end;
}

}  // namespace warpfold::ir::syntax
