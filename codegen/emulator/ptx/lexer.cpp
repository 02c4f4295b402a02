#include "codegen/emulator/ptx/lexer.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <charconv>

namespace warpfold::codegen::emulator::ptx {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_in_name(char c) { return is_letter(c) || is_digit(c) || c == '_' || c == '$'; }

template <class T, class... Base>
bool read_all(std::string_view text, T& value, Base... base) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  return error == std::errc() && end == text.data() + text.size();
}

std::optional<Operand> number_from(std::string_view text) {
  using Kind = Operand::Kind;
  Operand result{.kind = Kind::integer};
  const char prefix = text.size() > 2 && text[0] == '0' ? static_cast<char>(text[1] | 0x20) : '\0';
  bool valid = false;
  if (prefix == 'f' || prefix == 'd') {
    result.kind = prefix == 'f' ? Kind::single : Kind::real;
    valid = text.size() == (prefix == 'f' ? 10 : 18) && read_all(text.substr(2), result.value, 16);
  } else if (prefix != 'x' && text.find_first_of(".eE") != std::string_view::npos) {
    double value = 0;
    valid = read_all(text, value);
    result = {.kind = Kind::real, .value = std::bit_cast<u64>(value)};
  } else {
    if (text.ends_with('U')) text.remove_suffix(1);
    const int base = prefix == 'x' ? 16 : prefix == 'b' ? 2 : text[0] == '0' ? 8 : 10;
    valid = read_all(text.substr(base == 16 || base == 2 ? 2 : 0), result.value, base);
  }
  return valid ? std::optional(result) : std::nullopt;
}

}  // namespace

Lexer::Lexer(std::string_view text) : rest_(text) {
  if (rest_.starts_with("\xef\xbb\xbf")) rest_.remove_prefix(3);
  while (rest_.ends_with('\0')) rest_.remove_suffix(1);
  scan();
}

void Lexer::skip_space() {
  while (!rest_.empty()) {
    const char c = rest_[0];
    std::size_t length = 1;
    if (c == '\n') {
      ++line_;
    } else if (rest_.starts_with("//")) {
      length = std::min(rest_.find('\n'), rest_.size());
      if (rest_.starts_with("// begin inline asm")) in_inline_asm_ = true;
      if (rest_.starts_with("// end inline asm")) in_inline_asm_ = false;
    } else if (rest_.starts_with("/*")) {
      length = rest_.find("*/", 2);
      if (length == std::string_view::npos) refuse(line_, "this comment does not end");
      length += 2;
      line_ += static_cast<int>(std::ranges::count(rest_.substr(0, length), '\n'));
    } else if (c != ' ' && (c < '\t' || c > '\r')) {
      return;
    }
    rest_.remove_prefix(length);
  }
}

void Lexer::scan() {
  using Kind = Token::Kind;
  skip_space();
  if (rest_.empty()) {
    token_ = {Kind::end, rest_, token_.line};
    return;
  }
  const auto char_at = [&](std::size_t i) { return i < rest_.size() ? rest_[i] : '\0'; };
  const char first = rest_[0];
  Kind kind = Kind::punctuation;
  std::size_t n = 1;
  if (is_digit(first)) {
    kind = Kind::number;
    while (is_in_name(char_at(n)) || char_at(n) == '.') ++n;
    const bool has_exponent = !is_letter(char_at(1)) || n == 2;
    if (has_exponent && (rest_[n - 1] | 0x20) == 'e' && (char_at(n) == '-' || char_at(n) == '+')) {
      for (++n; is_digit(char_at(n));) ++n;
    }
  } else if (is_in_name(first) || first == '%') {
    kind = Kind::name;
    while (is_in_name(char_at(n))) ++n;
  } else if (first == '.' && is_in_name(char_at(1))) {
    kind = Kind::directive;
    while (is_in_name(char_at(n)) || rest_.substr(n).starts_with("::"))
      n += rest_[n] == ':' ? 2 : 1;
  } else if (first == '"') {
    kind = Kind::string;
    for (; char_at(n) != '"'; n += char_at(n) == '\\' ? 2 : 1) {
      if (n >= rest_.size() || rest_[n] == '\n') refuse(line_, "this string does not end");
    }
    ++n;
  } else if (first < '!' || first > '~') {
    refuse(line_, fmt::format("the byte {:#04x} cannot appear in PTX, which is ASCII text",
                              static_cast<u8>(first)));
  }
  token_ = {kind, rest_.substr(0, n), line_};
  rest_.remove_prefix(n);
}

Token Lexer::next() {
  if (at(Token::Kind::end)) expected("more");
  const Token token = token_;
  scan();
  return token;
}

bool Lexer::accept(std::string_view text) {
  if (!at(text)) return false;
  scan();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) expected(fmt::format("`{}`", text));
}

std::string_view Lexer::expect(Token::Kind kind, std::string_view what) {
  if (!at(kind)) expected(what);
  return next().text;
}

void Lexer::expected(std::string_view what) const {
  if (at(Token::Kind::end)) {
    refuse(token_.line, fmt::format("expected {}, but the text ends. Was it cut short?", what));
  }
  refuse(token_.line, fmt::format("expected {}, but found `{}`", what, token_.text.substr(0, 80)));
}

Operand Lexer::number() {
  bool negative = false;
  while (at("-") || at("+")) negative ^= next().text == "-";
  std::optional<Operand> result;
  if (at(Token::Kind::number)) result = number_from(token_.text);
  if (at("WARP_SZ")) result = {.kind = Operand::Kind::integer, .value = 32};
  if (!result) expected("a number");
  scan();
  if (negative && result->kind == Operand::Kind::integer) {
    result->value = -result->value;
  } else if (negative) {
    result->value ^= u64{1} << (result->kind == Operand::Kind::single ? 31 : 63);
  }
  return *result;
}

Operand Lexer::product() {
  Operand result = number();
  while (result.kind == Operand::Kind::integer && accept("*")) {
    const Operand factor = number();
    if (factor.kind != Operand::Kind::integer) refuse(token_.line, "a factor must be an integer");
    result.value *= factor.value;
  }
  return result;
}

Operand Lexer::literal() {
  Operand result = product();
  if (result.kind == Operand::Kind::integer) result.value += offset();
  return result;
}

u64 Lexer::offset() {
  u64 sum = 0;
  while (at("+") || at("-")) {
    const Operand term = product();
    if (term.kind != Operand::Kind::integer) refuse(token_.line, "an offset must be an integer");
    sum += term.value;
  }
  return sum;
}

s64 Lexer::count(s64 limit, std::string_view things) {
  const std::optional<Operand> value =
      at(Token::Kind::number) ? number_from(token_.text) : std::nullopt;
  if (!value || value->kind != Operand::Kind::integer) expected("a whole number");
  check_limit(token_.line, static_cast<s64>(std::min<u64>(value->value, limit + 1)), limit, things);
  scan();
  return static_cast<s64>(value->value);
}

std::string Lexer::string() {
  const std::string_view quoted = expect(Token::Kind::string, "a string");
  std::string text;
  for (std::size_t i = 1; i + 1 < quoted.size(); ++i) {
    u8 code = 0;
    const bool escaped = quoted[i] == '\\';
    if (escaped) ++i;
    if (escaped && read_all(quoted.substr(i, 3), code, 8)) {
      text += static_cast<char>(code);
      i += 2;
    } else {
      text += quoted[i];
    }
  }
  return text;
}

void Lexer::count_part() {
  check_limit(token_.line, ++parts_, limits::parts, "statements, operands and declarations");
}

}  // namespace warpfold::codegen::emulator::ptx
