#include "ir/lexer.h"

#include <fmt/core.h>

#include <utility>

#include "ir/syntax.h"
#include "ir/text.h"
#include "warpfold/error.h"

namespace warpfold::ir::syntax {
namespace {

// The length of the escape that `text` starts with, or 0, and the byte that it stands for.
std::pair<std::size_t, char> read_escape(std::string_view text) {
  if (text.starts_with("\\\\") || text.starts_with("\\\"")) return {2, text[1]};
  unsigned char byte = 0;
  const bool valid =
      text.starts_with("\\x") && text.size() >= 4 && read_number(text.substr(2, 2), byte, 16);
  return {valid ? 4 : 0, static_cast<char>(byte)};
}

// Takes whatever clings to the digits too, so that "4x" is one bad number.
std::size_t number_length(std::string_view text) {
  const bool hexadecimal = text.starts_with("0x");
  std::size_t length = 1;
  for (; length < text.size(); ++length) {
    const char c = text[length];
    const bool after_e = !hexadecimal && (text[length - 1] == 'e' || text[length - 1] == 'E');
    const bool point = c == '.' && !text.substr(length).starts_with("..");
    if (!is_word_character(c) && !point && !(after_e && (c == '+' || c == '-'))) break;
  }
  return length;
}

std::size_t prime_offset(std::string_view name) {
  return name.starts_with('"') ? name.rfind('"') + 1 : bare_name_length(name);
}

}  // namespace

std::string Token::name() const {
  std::string_view rest = text.substr(0, prime_offset(text));
  if (!rest.starts_with('"')) return std::string(rest);
  std::string result;
  for (rest = rest.substr(1, rest.size() - 2); !rest.empty();) {
    const auto [length, byte] = read_escape(rest);
    result += length == 0 ? rest[0] : byte;
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

std::string Token::key() const {
  return std::string(text.substr(prime_offset(text))) + " " + name();
}

std::string quote(const Token& token) {
  if (token.kind == Token::Kind::end) return "the end of the text";
  constexpr std::size_t longest = 60;
  return fmt::format("'{}{}'", token.text.substr(0, longest),
                     token.text.size() > longest ? "..." : "");
}

Lexer::Lexer(std::string_view text) : text_(text) {
  if (text.size() > text_limits::text_bytes) {
    fail(0,
         fmt::format("the text is longer than the limit of {} MiB", text_limits::text_bytes >> 20));
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
      text.substr(0, 2).find('\0') != std::string_view::npos) {
    fail(0, "the text is UTF-16 or binary. Save it as UTF-8");
  }
  if (text.starts_with("\xef\xbb\xbf")) text_.remove_prefix(3);
  current_ = scan();
  second_ = scan();
}

Token Lexer::take() { return std::exchange(current_, std::exchange(second_, scan())); }

bool Lexer::at(std::string_view text) const {
  return current_.text == text && (current_.kind != Token::Kind::name || second_.text != "[");
}

bool Lexer::accept(std::string_view text) {
  if (!at(text)) return false;
  take();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) fail_expecting(fmt::format("'{}'", text));
}

Token Lexer::expect_name() {
  if (current_.kind != Token::Kind::name) fail_expecting("a name");
  return take();
}

int Lexer::expect_count(std::string_view what, int low, int high) {
  int value = 0;
  if (!read_number(current_.text, value) || value < low || value > high) {
    fail_expecting(fmt::format("{} from {} to the limit of {}", what, low, high));
  }
  take();
  return value;
}

void Lexer::fail(std::size_t offset, const std::string& problem) const {
  std::size_t line = 1;
  std::size_t column = 1;
  for (std::size_t i = 0; i < offset; ++i) {
    const bool ends_line = text_[i] == '\n' || (text_[i] == '\r' && text_.substr(i, 2) != "\r\n");
    const bool continues_character = (text_[i] & 0xc0) == 0x80;
    line += ends_line ? 1 : 0;
    column = ends_line ? 1 : column + (continues_character ? 0 : 1);
  }
  throw InputError(fmt::format("line {}, column {}: {}", line, column, problem));
}

void Lexer::fail_expecting(const std::string& what) const {
  fail(current_.offset, fmt::format("expected {}, but found {}", what, quote(current_)));
}

void Lexer::skip_blanks() {
  while (true) {
    position_ = std::min(text_.find_first_not_of(" \t\r\n\f\v", position_), text_.size());
    const std::string_view rest = text_.substr(position_);
    if (!rest.starts_with('#') && !rest.starts_with("//")) return;
    position_ += std::min(rest.find_first_of("\r\n"), rest.size());
  }
}

std::size_t Lexer::quoted_length(std::string_view rest) const {
  std::size_t length = 1;
  while (length < rest.size() && rest[length] != '\n' && rest[length] != '\r') {
    if (rest[length] == '"') return length + 1;
    const std::size_t step = rest[length] == '\\' ? read_escape(rest.substr(length)).first : 1;
    if (step == 0) fail(position_ + length, R"(the escapes are \\, \" and \x with two hex digits)");
    length += step;
  }
  fail(position_, "this name has no closing quote");
}

Token Lexer::scan() {
  skip_blanks();
  const std::string_view rest = text_.substr(position_);
  const auto token = [&](Token::Kind kind, std::size_t length) {
    return Token{kind, rest.substr(0, length), std::exchange(position_, position_ + length)};
  };
  if (rest.empty()) return token(Token::Kind::end, 0);
  if (is_digit(rest[0])) return token(Token::Kind::number, number_length(rest));
  if (std::size_t length = rest[0] == '"' ? quoted_length(rest) : bare_name_length(rest)) {
    if (rest.substr(length).starts_with('\'')) {
      length = std::min(rest.find_first_not_of("0123456789", length + 1), rest.size());
    }
    return token(Token::Kind::name, length);
  }
  for (const std::string_view pair : {"||", "&&", "==", "!=", "<=", ">=", "<<", ">>", "..", "->"}) {
    if (rest.starts_with(pair)) return token(Token::Kind::symbol, 2);
  }
  if (std::string_view("()[]{}<>+-*/%&|^~!=,;:@$").find(rest[0]) != std::string_view::npos) {
    return token(Token::Kind::symbol, 1);
  }
  const auto byte = static_cast<unsigned char>(rest[0]);
  fail(position_, byte > ' ' && byte <= '~'
                      ? fmt::format("unexpected character '{}'", rest[0])
                      : fmt::format("unexpected byte {:#04x}. Outside comments and quoted names "
                                    "the text must be ASCII",
                                    byte));
}

}  // namespace warpfold::ir::syntax
