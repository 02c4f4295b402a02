#include "ir/expr_parser.h"

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "ir/program.h"
#include "ir/syntax.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "runtime/types.h"

namespace warpfold::ir::syntax {
namespace {

std::optional<DType> type_named(std::string_view name) {
  for (const DType type : runtime::data_types) {
    if (!type.is_complex() && type.name() == name) return type;
  }
  for (const DType type : {index_type, index32}) {
    if (type.name() == name) return type;
  }
  return std::nullopt;
}

std::optional<std::uint64_t> read_whole(std::string_view digits) {
  const bool hexadecimal = digits.starts_with("0x");
  std::uint64_t value = 0;
  if (read_number(digits.substr(hexadecimal ? 2 : 0), value, hexadecimal ? 16 : 10)) return value;
  return std::nullopt;
}

bool is_real(const Operand& number) {
  return number.is_nan || (!number.digits.starts_with("0x") &&
                           number.digits.find_first_of(".eEi") != std::string_view::npos);
}

std::string spelling(const Operand& number) {
  return (number.negative ? "-" : "") + std::string(number.digits.substr(0, 60));
}

// Whether the operation is written as `name(operands)`.
bool is_written_by_name(Op op) {
  using enum OpTraits::Family;
  const OpTraits::Family family = traits(op).family;
  return family != leaf && family != load && family != definition && op != Op::cast &&
         op != Op::call;
}

}  // namespace

Scopes::Scopes(const Lexer& lexer) : lexer_(lexer) {
  for (int d = 0; d < 3; ++d) {
    for (const Var& var : {thread_index(d), block_index(d), cpu_threads()}) {
      meanings_[Token{.text = var.name()}.key()] = var;
    }
  }
}

void Scopes::define(const Token& name, Meaning meaning) {
  if (std::ranges::count(reserved, name.text) > 0) {
    lexer_.fail(name.offset, quote(name) + " is reserved. Choose another name");
  }
  if (!meanings_.emplace(name.key(), std::move(meaning)).second) {
    lexer_.fail(name.offset, quote(name) + " is already defined. Choose another name");
  }
  stack_.push_back(name.key());
}

Var Scopes::define_variable(const Token& name, DType type, int lanes) {
  Var var = ir::variable(name.name(), type, lanes);
  define(name, var);
  return var;
}

const Scopes::Meaning* Scopes::find(const Token& name) const {
  const auto found = meanings_.find(name.key());
  return found == meanings_.end() ? nullptr : &found->second;
}

const Scopes::Meaning& Scopes::meaning(const Token& name) const {
  if (const Meaning* found = find(name)) return *found;
  lexer_.fail(name.offset, quote(name) + " is not defined here");
}

Var Scopes::variable(const Token& name) const {
  if (const auto* var = std::get_if<Var>(&meaning(name))) return *var;
  lexer_.fail(name.offset, quote(name) + " is a buffer. Give an index in brackets");
}

Buffer Scopes::buffer(const Token& name) const {
  if (const auto* buffer = std::get_if<Buffer>(&meaning(name))) return *buffer;
  lexer_.fail(name.offset, quote(name) + " is not a buffer");
}

void Scopes::close(std::size_t scope) {
  for (; stack_.size() > scope; stack_.pop_back()) meanings_.erase(stack_.back());
}

DType ExprParser::type() {
  const auto found = type_named(lexer_.peek().text);
  if (!found) lexer_.fail_expecting("a type such as f32, i64, bool or index");
  lexer_.take();
  return *found;
}

Expr ExprParser::size() {
  in_size_ = true;
  Expr e = expression(index_type);
  in_size_ = false;
  return e;
}

Operand ExprParser::root() {
  // Inside a load, the enclosing expression's names stay in force.
  if (nesting_ > 0) return binary(0);
  if (!shared_.empty()) shared_ = {};
  if (lexer_.at("with") && lexer_.peek_second().text == "$") {
    lexer_.take();
    do {
      lexer_.expect("$");
      const Token name = lexer_.take();
      lexer_.expect("=");
      if (!shared_.emplace(name.text, binary(0)).second) {
        lexer_.fail(name.offset, quote(name) + " is already defined");
      }
    } while (lexer_.accept(","));
    lexer_.expect("in");
  }
  return binary(0);
}

Access ExprParser::access() {
  lexer_.expect("[");
  const Operand index = root();
  Access result{.index = typed(index), .depth = index.depth};
  if (lexer_.accept("if")) {
    const Operand predicate = root();
    result.predicate = typed(predicate);
    result.depth = std::max(result.depth, predicate.depth);
  }
  if (lexer_.accept("align")) {
    result.alignment = lexer_.expect_count("an alignment", 1, text_limits::alignment);
  }
  return result;
}

Expr ExprParser::typed(const Operand& operand, std::optional<DType> context) const {
  if (operand.expr.defined()) return operand.expr;
  const DType type = context.value_or(is_real(operand) ? f32 : index_type);
  return type.is_float() ? real(operand, type) : integer(operand, type);
}

Expr ExprParser::integer(const Operand& operand, DType type) const {
  if (const auto magnitude = operand.is_nan ? std::nullopt : read_whole(operand.digits)) {
    const auto value = static_cast<std::int64_t>(operand.negative ? 0 - *magnitude : *magnitude);
    const bool negative = operand.negative && value != 0;
    Expr e = constant(type, value);
    if (!type.is_bool() && e->integer == value && negative == (type.is_signed() && value < 0)) {
      return e;
    }
  }
  lexer_.fail(operand.offset, spelling(operand) + " is not a value of type " + type.name());
}

Expr ExprParser::real(const Operand& operand, DType type) const {
  double value = 0;
  bool valid = read_number(operand.digits, value);
  if (operand.is_nan) {
    const auto bits = read_whole(operand.digits);
    value = bits ? std::bit_cast<double>(*bits) : std::numeric_limits<double>::quiet_NaN();
    valid = std::isnan(value) && (bits || operand.digits == "nan");
  }
  Expr e = real_constant(type, operand.negative ? -value : value);
  if (!valid || std::isinf(e->real) != std::isinf(value)) {
    lexer_.fail(operand.offset, spelling(operand) + " is not a value of type " + type.name());
  }
  return e;
}

void ExprParser::limit_depth(int depth, std::size_t offset) const {
  if (depth <= text_limits::expression_depth) return;
  lexer_.fail(offset, fmt::format("the expression is deeper than the limit of {}. Name parts of it "
                                  "with let",
                                  text_limits::expression_depth));
}

Operand ExprParser::checked(Node node, int depth, std::size_t offset) const {
  limit_depth(depth, offset);
  if (const std::string problem = node_problem(node); !problem.empty())
    lexer_.fail(offset, problem);
  return {.expr = make(std::move(node)), .offset = offset, .depth = depth};
}

Operand ExprParser::finish(Node node, const std::vector<Operand>& operands,
                           std::size_t offset) const {
  int depth = 0;
  int operations = 1;
  for (const Operand& operand : operands) {
    operations += operand.operations;
    node.args.push_back(typed(operand));
    depth = std::max(depth, operand.depth);
  }
  Operand result = checked(std::move(node), depth + 1, offset);
  // Algebra writes shared parts out, so a short text could otherwise cost exponential time.
  if (result.expr->type.is_index() || result.expr->type.is_bool()) result.operations = operations;
  if (result.operations > text_limits::index_operations) {
    lexer_.fail(offset,
                fmt::format("written out, this is past the limit of {} operations on indices. "
                            "Name parts of it with let",
                            text_limits::index_operations));
  }
  return result;
}

// Bare numbers take the type of the other operands, and scalars their lanes.
Operand ExprParser::combine(Op op, std::vector<Operand> operands, std::size_t offset) const {
  const std::size_t first_value = op == Op::select && operands.size() > 1 ? 1 : 0;
  std::optional<DType> context;
  int lanes = 1;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Expr& e = operands[i].expr;
    if (e.defined()) lanes = std::max(lanes, e->lanes);
    if (e.defined() && i >= first_value && !context) context = e->type;
  }
  if (!context && std::ranges::any_of(operands, is_real)) context = f32;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    Operand& operand = operands[i];
    if (is_shuffle(op)) context = i == 1 ? std::optional(i32) : std::nullopt;
    if (op == Op::dot) context.reset();
    operand.expr = typed(operand, context);
    if (operand.expr->lanes == 1 && lanes > 1) {
      operand.expr = broadcast(operand.expr, lanes);
      ++operand.depth;
    }
  }
  DType type = is_comparison(op) || operands.empty() ? boolean : operands[first_value].expr->type;
  if (op == Op::pack) type = u32;
  return finish({.op = op, .type = type, .lanes = lanes}, operands, offset);
}

Operand ExprParser::binary(int least_precedence) {
  Operand left = unary();
  while (true) {
    const auto* const infix = std::ranges::find(infixes, lexer_.peek().text, &Infix::symbol);
    if (infix == infixes.end() || infix->precedence < least_precedence) return left;
    const std::size_t offset = lexer_.take().offset;
    limit_depth(++nesting_ / 2, offset);
    Operand right = binary(infix->precedence + 1);
    --nesting_;
    if (infix->swapped) std::swap(left, right);
    left = combine(infix->op, {left, right}, offset);
    if (infix->logical && !left.expr->type.is_bool()) {
      lexer_.fail(offset, fmt::format("{} needs bools", infix->symbol));
    }
  }
}

// All recursion passes through here or the right operand above. One level of an expression takes
// at most two steps: its operator and its parentheses.
Operand ExprParser::unary() {
  const Token token = lexer_.peek();
  limit_depth(++nesting_ / 2, token.offset);
  Operand result;
  if (lexer_.accept("-") || lexer_.accept("~") || lexer_.accept("!")) {
    result = unary();
    if (token.text == "-" && !result.expr.defined()) {
      result.negative = !result.negative;
    } else {
      result = combine(token.text == "-" ? Op::neg : Op::bit_not, {result}, token.offset);
    }
    if (token.text == "!" && !result.expr->type.is_bool())
      lexer_.fail(token.offset, "! needs a bool");
  } else if (lexer_.accept("(")) {
    result = binary(0);
    lexer_.expect(")");
  } else {
    result = primary();
  }
  --nesting_;
  return result;
}

Operand ExprParser::primary() {
  const Token token = lexer_.peek();
  if (token.kind == Token::Kind::number || lexer_.at("inf") || lexer_.at("nan")) return number();
  if (lexer_.accept("$")) return shared();
  if (lexer_.accept("@")) return target_call();
  if (lexer_.accept("&")) return address();
  if (lexer_.accept("true") || lexer_.accept("false")) return {.expr = token.text == "true"};
  if (token.kind != Token::Kind::name) lexer_.fail_expecting("an expression");
  lexer_.take();
  if (lexer_.at("[")) return load(token);
  if (lexer_.accept("(")) return function(token);
  if (in_size_ && scopes_.find(token) == nullptr) scopes_.define_variable(token, index_type);
  return {.expr = scopes_.variable(token), .offset = token.offset};
}

Operand ExprParser::number() {
  const Token token = lexer_.take();
  Operand result{.offset = token.offset, .digits = token.text, .is_nan = token.text == "nan"};
  if (result.is_nan && lexer_.accept("(")) {
    result.digits = lexer_.take().text;
    lexer_.expect(")");
  }
  return result;
}

Operand ExprParser::shared() {
  const Token name = lexer_.take();
  const auto found = shared_.find(name.text);
  if (found == shared_.end()) lexer_.fail(name.offset, quote(name) + " is not defined by a with");
  return found->second;
}

Operand ExprParser::load(const Token& name) {
  const Buffer buffer = scopes_.buffer(name);
  const Access place = access();
  lexer_.expect("]");
  return checked({.op = Op::load,
                  .type = buffer->type,
                  .lanes = place.index->lanes,
                  .args = {place.index, place.predicate},
                  .integer = place.alignment,
                  .buffer = buffer},
                 place.depth + 1, name.offset);
}

Operand ExprParser::address() {
  const Token name = lexer_.expect_name();
  const Buffer buffer = scopes_.buffer(name);
  lexer_.expect("[");
  const Operand index = root();
  lexer_.expect("]");
  return checked(*ir::address(buffer, typed(index)).node(), index.depth + 1, name.offset);
}

std::vector<Operand> ExprParser::arguments() {
  std::vector<Operand> operands;
  lexer_.list(")", [&] { operands.push_back(binary(0)); });
  return operands;
}

Operand ExprParser::function(const Token& name) {
  const auto cast_type = type_named(name.text);
  const auto op = cast_type ? Op::cast : op_named(name.text);
  if (!op || (!cast_type && !is_written_by_name(*op))) {
    lexer_.fail(name.offset, "there is no function " + quote(name));
  }
  Node node{.op = *op};
  std::vector<Operand> operands;
  if (*op == Op::ramp || *op == Op::broadcast) {
    for (int i = *op == Op::ramp ? 2 : 1; i > 0; --i) {
      operands.push_back(binary(0));
      lexer_.expect(",");
    }
    node.lanes = lexer_.expect_count("a number of lanes", 2, text_limits::lanes);
    lexer_.expect(")");
    const Expr& last = operands.back().expr;
    operands[0].expr =
        typed(operands[0], last.defined() ? std::optional(last->type) : std::nullopt);
    node.type = operands[0].expr->type;
    operands.back().expr = typed(operands.back(), node.type);
    return finish(std::move(node), operands, name.offset);
  }
  if (*op == Op::bitcast) {
    node.type = type();
  } else if (*op == Op::warp_reduce) {
    node.integer = static_cast<std::int64_t>(op_named(lexer_.take().text).value_or(Op::constant));
  } else if (!cast_type) {
    return combine(*op, arguments(), name.offset);
  }
  if (!cast_type) lexer_.expect(",");
  operands.push_back(binary(0));
  lexer_.expect(")");
  if (cast_type && !operands[0].expr.defined()) return {.expr = typed(operands[0], cast_type)};
  const Expr value = typed(operands[0]);
  node.lanes = value->lanes;
  if (*op != Op::bitcast) node.type = cast_type.value_or(value->type);
  return finish(std::move(node), operands, name.offset);
}

Operand ExprParser::target_call() {
  const Token name = lexer_.expect_name();
  lexer_.expect("<");
  Node node{.op = Op::call, .type = type(), .name = name.name()};
  if (lexer_.accept(","))
    node.lanes = lexer_.expect_count("a number of lanes", 1, text_limits::lanes);
  lexer_.expect(">");
  lexer_.expect("(");
  return finish(std::move(node), arguments(), name.offset);
}

}  // namespace warpfold::ir::syntax
