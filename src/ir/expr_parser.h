// Reads the expressions of IR text, and keeps the names that are in scope.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "ir/expr.h"
#include "ir/lexer.h"

namespace warpfold::ir::syntax {

class Scopes {
 public:
  using Meaning = std::variant<Var, Buffer>;

  explicit Scopes(const Lexer& lexer);

  void define(const Token& name, Meaning meaning);
  Var define_variable(const Token& name, DType type, int lanes = 1);
  const Meaning* find(const Token& name) const;
  Var variable(const Token& name) const;
  Buffer buffer(const Token& name) const;

  std::size_t open() const { return stack_.size(); }
  void close(std::size_t scope);

 private:
  const Meaning& meaning(const Token& name) const;

  const Lexer& lexer_;
  std::unordered_map<std::string, Meaning> meanings_;
  std::vector<std::string> stack_;
};

/// An expression, or a bare number that has yet to learn its type from its place.
struct Operand {
  Expr expr;
  std::size_t offset = 0;
  int depth = 1;
  int operations = 0;       ///< On indices and conditions, from here down to other types.
  std::string_view digits;  ///< Of a bare number; for a NaN, "nan" or its bits.
  bool negative = false;
  bool is_nan = false;
};

/// What stands between a buffer's brackets.
struct Access {
  Expr index;
  Expr predicate = true;
  int alignment = 0;
  int depth = 1;
};

class ExprParser {
 public:
  ExprParser(Lexer& lexer, Scopes& scopes) : lexer_(lexer), scopes_(scopes) {}

  /// A whole expression, in which a bare number takes the type `context`.
  Expr expression(std::optional<DType> context = {}) { return typed(root(), context); }
  /// Like expression(), but each unknown name in it becomes a run-time size.
  Expr size();
  Operand root();
  Expr typed(const Operand& operand, std::optional<DType> context = {}) const;
  /// From "[" up to, but not including, "]".
  Access access();
  DType type();

 private:
  Operand binary(int least_precedence);
  Operand unary();
  Operand primary();
  Operand number();
  Operand shared();
  Operand load(const Token& name);
  Operand address();
  Operand function(const Token& name);
  Operand target_call();
  std::vector<Operand> arguments();
  Expr integer(const Operand& operand, DType type) const;
  Expr real(const Operand& operand, DType type) const;
  Operand combine(Op op, std::vector<Operand> operands, std::size_t offset) const;
  Operand finish(Node node, const std::vector<Operand>& operands, std::size_t offset) const;
  Operand checked(Node node, int depth, std::size_t offset) const;
  void limit_depth(int depth, std::size_t offset) const;

  Lexer& lexer_;
  Scopes& scopes_;
  std::unordered_map<std::string_view, Operand> shared_;
  int nesting_ = 0;
  bool in_size_ = false;
};

}  // namespace warpfold::ir::syntax
