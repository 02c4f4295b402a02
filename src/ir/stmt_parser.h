// Reads the statements of IR text.
#pragma once

#include <array>
#include <functional>

#include "ir/expr_parser.h"
#include "ir/program.h"

namespace warpfold::ir::syntax {

/// Takes the next token if it is one of `words` from `first` on, and gives its position there.
template <class Enum, std::size_t N>
std::optional<Enum> accept_one(Lexer& lexer, const std::array<std::string_view, N>& words,
                               std::size_t first = 0) {
  for (std::size_t i = first; i < N; ++i) {
    if (lexer.accept(words[i])) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

/// Counts one more of something, and fails past the limit.
void tally(const Lexer& lexer, int& counter, int limit, std::string_view what);

/// Reads a buffer's declaration, whose first word, at `offset`, has been taken.
using Allocate = std::function<void(Scope scope, std::size_t offset)>;

struct KernelBody {
  Block block;
  std::vector<std::size_t> offsets;  ///< Where each statement starts, in the order of ir::walk.
};

/// `statements` counts those of the whole program.
KernelBody parse_kernel_body(Lexer& lexer, Scopes& scopes, ExprParser& exprs, int& statements,
                             const Allocate& allocate);

}  // namespace warpfold::ir::syntax
