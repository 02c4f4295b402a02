// Splits IR text into tokens, on demand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace warpfold::ir::syntax {

struct Token {
  enum class Kind : std::uint8_t { end, name, number, symbol };

  Kind kind = Kind::end;
  std::string_view text;  ///< As written, so a quoted or primed name never equals a keyword.
  std::size_t offset = 0;

  /// A name's own characters, with no quotes, escapes or prime.
  std::string name() const;
  /// What tells a name from all others.
  std::string key() const;
};

/// Every failure is an InputError with the line and column.
class Lexer {
 public:
  explicit Lexer(std::string_view text);

  const Token& peek() const { return current_; }
  const Token& peek_second() const { return second_; }
  Token take();

  /// A word before "[" names a buffer, so it is no keyword.
  bool at(std::string_view text) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  Token expect_name();
  /// A whole number from `low` to `high`. `what` names it in the error.
  int expect_count(std::string_view what, int low, int high);

  /// Calls `item` for each of the items that commas separate, and then takes `closing`.
  template <class Item>
  void list(std::string_view closing, const Item& item) {
    while (!accept(closing)) {
      item();
      if (!accept(",") && !at(closing)) fail_expecting("',' or '" + std::string(closing) + "'");
    }
  }

  [[noreturn]] void fail(std::size_t offset, const std::string& problem) const;
  [[noreturn]] void fail_expecting(const std::string& what) const;

 private:
  Token scan();
  void skip_blanks();
  std::size_t quoted_length(std::string_view rest) const;

  std::string_view text_;
  std::size_t position_ = 0;
  Token current_;
  Token second_;
};

/// A token as an error message shows it.
std::string quote(const Token& token);

}  // namespace warpfold::ir::syntax
