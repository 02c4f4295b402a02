// Splits PTX into tokens, and reads its literals.
#pragma once

#include <string>
#include <string_view>

#include "codegen/emulator/ptx/syntax.h"

namespace warpfold::codegen::emulator::ptx {

struct Token {
  enum class Kind : u8 { end, name, directive, number, string, punctuation };

  Kind kind = Kind::end;
  std::string_view text;  ///< A directive or a modifier keeps its dot, and a string its quotes.
  int line = 1;
};

class Lexer {
 public:
  explicit Lexer(std::string_view text);

  const Token& peek() const { return token_; }
  bool at(Token::Kind kind) const { return token_.kind == kind; }
  bool at(std::string_view text) const { return token_.text == text; }
  /// Whether the next token lies between the comments with which LLVM marks inline assembly.
  bool in_inline_asm() const { return in_inline_asm_; }
  /// Refuses to go past the end of the text.
  Token next();
  bool accept(std::string_view text);
  void expect(std::string_view text);
  /// `what` describes the token, for the error.
  std::string_view expect(Token::Kind kind, std::string_view what);
  [[noreturn]] void expected(std::string_view what) const;

  /// A float, or integers joined by `+`, `-` and `*`, with signs.
  Operand literal();
  /// Any number of integers, each after a `+` or a `-`.
  u64 offset();
  /// An integer from 0 to `limit`.
  s64 count(s64 limit, std::string_view things);
  std::string string();
  /// Counts one more thing that the parser keeps, against limits::parts.
  void count_part();

 private:
  void skip_space();
  void scan();
  Operand number();
  Operand product();

  std::string_view rest_;
  int line_ = 1;
  bool in_inline_asm_ = false;
  Token token_;
  s64 parts_ = 0;
};

}  // namespace warpfold::codegen::emulator::ptx
