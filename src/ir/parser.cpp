// Reads the declarations of IR text.
#include <fmt/core.h>

#include <cmath>
#include <span>
#include <utility>

#include "ir/expr_parser.h"
#include "ir/stmt_parser.h"
#include "ir/syntax.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "runtime/plan.h"

namespace warpfold::ir {
namespace {

using syntax::Token;

// Roughly how large a size is, taking each run-time size as 1, to catch absurd ones.
double magnitude(const Expr& size) {
  const Expr estimate = rewrite(size, [](const Expr& e) {
    const auto operand = [&](std::size_t i) { return e->args[i]->real; };
    double value = e->op == Op::variable ? 1 : 0;
    if (e->op == Op::constant)
      value = e->type.is_float() ? e->real : static_cast<double>(e->integer);
    for (const Expr& arg : e->args) value = std::max(value, arg->real);
    if (e->op == Op::add || e->op == Op::sub) value = operand(0) + operand(1);
    if (e->op == Op::mul) value = operand(0) * operand(1);
    if (e->op == Op::shl) value = operand(0) * std::exp2(operand(1));
    if (e->op == Op::min) value = std::min(operand(0), operand(1));
    if (e->op == Op::div || e->op == Op::trunc_div) value = operand(0) / std::max(operand(1), 1.0);
    return real_constant(f64, std::abs(value));
  });
  return estimate->real;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : lexer_(text) {}

  Program run() {
    version();
    if (lexer_.accept("program")) program_.name = lexer_.expect_name().name();
    declare_scalars();
    while (!lexer_.at("kernel") && lexer_.peek().kind != Token::Kind::end) declaration();
    for (const auto& group : declaration_offsets_) {
      item_offsets_.insert(item_offsets_.end(), group.begin(), group.end());
    }
    while (lexer_.peek().kind != Token::Kind::end) kernel();
    if (const auto fault = find_fault(program_)) {
      lexer_.fail(item_offsets_.at(fault->item), fault->problem);
    }
    return std::move(program_);
  }

 private:
  void version() {
    const std::string number = std::to_string(syntax::version);
    if (!lexer_.accept("warpfold") || !lexer_.accept("ir")) {
      lexer_.fail_expecting("the first line of IR text, 'warpfold ir " + number + "'");
    }
    if (!lexer_.accept(number)) {
      lexer_.fail_expecting("version " + number + ", the only one that this Warpfold reads");
    }
  }

  // A shape may use a scalar that is declared after it.
  void declare_scalars() {
    const syntax::Lexer start = lexer_;
    while (!lexer_.at("{") && lexer_.peek().kind != Token::Kind::end) {
      if (lexer_.take().text != "scalar" || lexer_.peek_second().text != ":") continue;
      const Token name = name_and_colon();
      scopes_.define_variable(name, exprs_.type());
    }
    lexer_ = start;
  }

  Token name_and_colon() {
    const Token name = lexer_.expect_name();
    lexer_.expect(":");
    return name;
  }

  void count_declaration() {
    syntax::tally(lexer_, declarations_, text_limits::declarations, "declarations and kernels");
  }

  void declaration() {
    count_declaration();
    const std::size_t offset = lexer_.peek().offset;
    if (const auto role = syntax::accept_one<ProgramParameter::Role>(lexer_, syntax::roles)) {
      declaration_offsets_[0].push_back(offset);
      program_.parameters.push_back(parameter(*role));
    } else if (lexer_.accept("assume")) {
      declaration_offsets_[1].push_back(offset);
      program_.assumptions.push_back(exprs_.expression());
    } else if (lexer_.accept("temporary")) {
      declaration_offsets_[2].push_back(offset);
      program_.temporaries.push_back(allocation(Scope::global));
    } else if (lexer_.accept("error_word")) {
      if (program_.error_word) lexer_.fail(offset, "a program has at most one error word");
      declaration_offsets_[3].push_back(offset);
      program_.error_word = allocation(Scope::global);
    } else {
      lexer_.fail_expecting("input, output, scalar, assume, temporary, error_word or kernel");
    }
  }

  void limit_count(std::span<const Expr> sizes, std::size_t offset) const {
    double count = 1;
    for (const Expr& size : sizes) count *= std::max(magnitude(size), 1.0);
    if (count <= static_cast<double>(text_limits::count)) return;
    lexer_.fail(offset, fmt::format("this size is past the limit of {}", text_limits::count));
  }

  int swizzle_bytes() { return lexer_.expect_count("the bytes of a row", 32, 128); }

  Buffer finish_buffer(const Token& name, BufferNode node) {
    node.name = name.name();
    if (lexer_.accept("align")) {
      node.alignment =
          lexer_.expect_count("an alignment", node.type.bytes(), text_limits::alignment);
    }
    if (node.scope == Scope::shared && lexer_.accept("swizzle")) {
      node.swizzle.row_bytes = swizzle_bytes();
      node.swizzle.rotates = lexer_.accept("rotating");
    }
    Buffer buffer = make_buffer(std::move(node));
    scopes_.define(name, buffer);
    return buffer;
  }

  ProgramParameter parameter(ProgramParameter::Role role) {
    ProgramParameter result{.role = role};
    const Token name = name_and_colon();
    const bool tensor = role != ProgramParameter::Role::scalar;
    result.complex = tensor && (lexer_.peek().text == "c64" || lexer_.peek().text == "c128");
    const DType type = result.complex ? DType::parse(lexer_.take().text).part() : exprs_.type();
    if (!tensor) {
      result.scalar = scopes_.variable(name);
      return result;
    }
    lexer_.expect("[");
    lexer_.list("]", [&] {
      if (std::ssize(result.shape) == text_limits::rank) {
        lexer_.fail(name.offset,
                    fmt::format("the rank is past the limit of {}", text_limits::rank));
      }
      result.shape.push_back(exprs_.size());
    });
    limit_count(result.shape, name.offset);
    if (lexer_.accept("strides")) {
      lexer_.expect("(");
      lexer_.list(")", [&] {
        result.strides.push_back(scopes_.define_variable(lexer_.expect_name(), index_type));
      });
    }
    result.buffer = finish_buffer(name, {.type = type});
    if (lexer_.accept("overwrites")) result.overwritten = scopes_.buffer(lexer_.expect_name());
    return result;
  }

  Buffer tensor_map(const Token& name) {
    TensorMap map{.source = scopes_.buffer(lexer_.expect_name())};
    lexer_.expect("[");
    lexer_.list("]", [&] { map.shape.push_back(exprs_.expression(index_type)); });
    for (const char* word : {"strides", "("}) lexer_.expect(word);
    lexer_.list(")", [&] { map.strides.push_back(exprs_.expression(index_type)); });
    for (const char* word : {"box", "("}) lexer_.expect(word);
    lexer_.list(")", [&] {
      map.box.push_back(lexer_.expect_count("a box's side", 1, runtime::longest_box_side));
    });
    lexer_.expect("swizzle");
    map.swizzle_bytes = swizzle_bytes();
    Buffer buffer = make_map(name.name(), std::move(map));
    scopes_.define(name, buffer);
    return buffer;
  }

  Buffer allocation(Scope scope) {
    const Token name = name_and_colon();
    if (scope == Scope::map) return tensor_map(name);
    BufferNode node{.type = exprs_.type(), .scope = scope};
    if (lexer_.accept("[")) {
      node.size = exprs_.expression(index_type);
      limit_count(std::array{node.size}, name.offset);
      lexer_.expect("]");
    }
    return finish_buffer(name, std::move(node));
  }

  void kernel() {
    count_declaration();
    const std::size_t offset = lexer_.peek().offset;
    lexer_.expect("kernel");
    item_offsets_.push_back(offset);
    Function& function = program_.functions.emplace_back();
    function.name = lexer_.expect_name().name();
    const auto dimensions = [&](std::string_view word, auto& values, const auto& read) {
      if (!lexer_.accept(word)) return;
      std::size_t count = 0;
      lexer_.expect("(");
      lexer_.list(")", [&] {
        if (count == values.size()) lexer_.fail_expecting("at most 3 dimensions");
        values[count++] = read();
      });
    };
    dimensions("grid", function.grid, [&] { return exprs_.expression(index_type); });
    limit_count(function.grid, offset);
    dimensions("threads", function.threads,
               [&] { return lexer_.expect_count("a number of threads", 1, text_limits::threads); });
    if (lexer_.accept("cluster")) {
      lexer_.expect("(");
      function.cluster = lexer_.expect_count("a number of blocks", 1, text_limits::stages);
      lexer_.expect(")");
    }
    const auto [x, y, z] = function.threads;
    if (std::int64_t{x} * y * z > text_limits::threads) {
      lexer_.fail(offset,
                  fmt::format("the block is past the limit of {} threads", text_limits::threads));
    }
    const auto allocate = [&](Scope scope, std::size_t at) {
      count_declaration();
      item_offsets_.push_back(at);
      const Buffer& buffer = function.allocations.emplace_back(allocation(scope));
      if (scope != Scope::shared || !lexer_.accept("at")) return;
      function.shared_offsets[buffer] = lexer_.expect_count("an offset", 0, 1 << 30);
    };
    syntax::KernelBody body =
        syntax::parse_kernel_body(lexer_, scopes_, exprs_, statements_, allocate);
    function.body = std::move(body.block);
    item_offsets_.insert(item_offsets_.end(), body.offsets.begin(), body.offsets.end());
  }

  syntax::Lexer lexer_;
  syntax::Scopes scopes_{lexer_};
  syntax::ExprParser exprs_{lexer_, scopes_};
  Program program_{.name = "main"};
  int statements_ = 0;
  int declarations_ = 0;
  // Where each item starts, gathered into the order that Fault::item counts.
  std::vector<std::size_t> item_offsets_;
  std::array<std::vector<std::size_t>, 4> declaration_offsets_;
};

}  // namespace

Program parse_program(std::string_view text) { return Parser(text).run(); }

}  // namespace warpfold::ir
