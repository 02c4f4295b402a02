#include "ir/stmt_parser.h"

#include <fmt/core.h>

#include <tuple>
#include <utility>

#include "ir/syntax.h"
#include "ir/text.h"

namespace warpfold::ir::syntax {
namespace {

class StmtParser {
 public:
  StmtParser(Lexer& lexer, Scopes& visible, ExprParser& exprs, int& statements,
             const Allocate& allocate)
      : lexer_(lexer),
        scopes_(visible),
        exprs_(exprs),
        statements_(statements),
        allocate_(allocate) {}

  KernelBody run() && {
    Block body = block();
    return {std::move(body), std::move(offsets_)};
  }

 private:
  void descend() {
    if (++depth_ <= text_limits::block_depth) return;
    lexer_.fail(lexer_.peek().offset, fmt::format("blocks are nested deeper than the limit of {}",
                                                  text_limits::block_depth));
  }

  Block block() {
    descend();
    lexer_.expect("{");
    const std::size_t scope = scopes_.open();
    Block body;
    while (!lexer_.accept("}")) {
      const std::size_t offset = lexer_.peek().offset;
      if (const auto memory = accept_one<Scope>(lexer_, scopes, 1)) {
        allocate_(*memory, offset);
      } else {
        body.push_back(statement());
      }
      lexer_.accept(";");
    }
    scopes_.close(scope);
    --depth_;
    return body;
  }

  Stmt statement() {
    tally(lexer_, statements_, text_limits::statements, "statements");
    offsets_.push_back(lexer_.peek().offset);
    if (lexer_.accept("let")) return let();
    if (lexer_.accept("if")) return branch();
    if (const auto kind = accept_one<LoopKind>(lexer_, loop_kinds)) return loop(*kind);
    if (lexer_.accept("barrier")) return Barrier{};
    if (lexer_.accept("stage")) return pipeline_stage();
    if (lexer_.accept("multiply")) return matrix_product();
    if (lexer_.accept("commit")) return Commit{};
    if (lexer_.accept("wait")) return wait();
    if (lexer_.accept("copy")) return tile_copy();
    if (lexer_.accept("prefetch")) {
      const auto [buffer, index] = element();
      return Prefetch{buffer, index};
    }
    if (lexer_.accept("@")) return Call{.name = lexer_.expect_name().name(), .args = tuple()};
    if (lexer_.peek_second().text != "[") lexer_.fail_expecting("a statement or '}'");
    return store();
  }

  // Bare numbers take the types of `models`.
  Tuple tuple_items(const Tuple& models) {
    Tuple items;
    lexer_.list(")", [&] {
      const bool known = items.size() < models.size();
      items.push_back(known ? exprs_.expression(models[items.size()]->type) : exprs_.expression());
    });
    return items;
  }
  Tuple tuple(const Tuple& models = {}) {
    lexer_.expect("(");
    return tuple_items(models);
  }

  Store store() {
    const Buffer buffer = scopes_.buffer(lexer_.expect_name());
    const Access place = exprs_.access();
    const bool streaming = lexer_.accept("streaming");
    const bool ahead = lexer_.accept("ahead");
    const bool async = lexer_.accept("async");
    lexer_.expect("]");
    lexer_.expect("=");
    const Expr value = exprs_.expression(buffer->type);
    return {.buffer = buffer,
            .index = place.index,
            .value = value->lanes == 1 ? broadcast(value, place.index->lanes) : value,
            .predicate = place.predicate,
            .alignment = place.alignment,
            .streaming = streaming,
            .ahead = ahead,
            .async = async};
  }

  std::pair<Buffer, Expr> element() {
    const Buffer buffer = scopes_.buffer(lexer_.expect_name());
    lexer_.expect("[");
    const Expr index = exprs_.expression();
    lexer_.expect("]");
    return {buffer, index};
  }

  Stmt wait() {
    if (const auto what = accept_one<Wait::For>(lexer_, awaited)) {
      return Wait{*what, lexer_.expect_count("a number of groups", 0, text_limits::stages)};
    }
    if (!lexer_.accept("signal")) lexer_.fail_expecting("copies, products or signal");
    const auto [signals, slot] = element();
    lexer_.expect("round");
    return TileWait{signals, slot, exprs_.expression()};
  }

  TileCopy tile_copy() {
    TileCopy copy{.map = scopes_.buffer(lexer_.expect_name())};
    lexer_.expect("[");
    lexer_.list("]", [&] { copy.origin.push_back(exprs_.expression()); });
    lexer_.expect("boxes");
    copy.boxes = lexer_.expect_count("a number of boxes", 1, text_limits::lanes);
    lexer_.expect("to");
    std::tie(copy.buffer, copy.index) = element();
    lexer_.expect("signal");
    std::tie(copy.signals, copy.slot) = element();
    return copy;
  }

  // `word(first, second)`.
  void two_counts(std::string_view word, int& first, int& second) {
    lexer_.expect(word);
    for (int* count : {&first, &second}) {
      lexer_.expect(count == &first ? "(" : ",");
      *count = lexer_.expect_count("a number of lanes or elements", 1, text_limits::lanes);
    }
    lexer_.expect(")");
  }

  MatrixProduct matrix_product() {
    MatrixProduct product{.sums = scopes_.buffer(lexer_.expect_name())};
    const std::size_t scope = scopes_.open();
    lexer_.expect("over");
    for (const auto& [var, extent] : {std::pair(&product.row, &product.rows),
                                      {&product.column, &product.columns},
                                      {&product.step, &product.depth}}) {
      lexer_.expect(var == &product.row ? "(" : ",");
      *var = scopes_.define_variable(lexer_.expect_name(), index_type);
      lexer_.expect(":");
      *extent = lexer_.expect_count("a size", 1, text_limits::lanes);
    }
    lexer_.expect(")");
    two_counts("lanes", product.lanes.row_lanes, product.lanes.column_lanes);
    two_counts("each", product.lanes.rows_each, product.lanes.run);
    product.lanes.rows_first = lexer_.accept("rows_first");
    product.left_in_lanes = lexer_.accept("left_in_lanes");
    product.async = lexer_.accept("async");
    for (const char* symbol : {"+", "="}) lexer_.expect(symbol);
    for (Expr* factor : {&product.left, &product.right}) {
      if (factor == &product.right) lexer_.expect("*");
      lexer_.expect("(");
      *factor = exprs_.expression(product.sums->type);
      lexer_.expect(")");
    }
    scopes_.close(scope);
    return product;
  }

  PipelineStage pipeline_stage() {
    PipelineStage stage{.iteration = exprs_.expression(index_type)};
    lexer_.expect("of");
    stage.stages = lexer_.expect_count("a number of stages", 2, text_limits::stages);
    lexer_.expect("in");
    stage.buffer = scopes_.buffer(lexer_.expect_name());
    return stage;
  }

  For loop(LoopKind kind) {
    if (kind != LoopKind::serial) lexer_.expect("for");
    const Token name = lexer_.expect_name();
    lexer_.expect("in");
    const Operand begin = exprs_.root();
    lexer_.expect("..");
    For result{.kind = kind};
    result.end = exprs_.expression(begin.expr.defined() ? begin.expr->type : index_type);
    result.begin = exprs_.typed(begin, result.end->type);
    const std::size_t scope = scopes_.open();
    result.var = scopes_.define_variable(name, result.begin->type);
    result.body = block();
    scopes_.close(scope);
    return result;
  }

  If branch() {
    If result{.condition = exprs_.expression(), .then_body = block()};
    if (!lexer_.accept("else")) return result;
    if (!lexer_.at("if")) {
      result.else_body = block();
      return result;
    }
    descend();
    result.else_body.push_back(statement());
    --depth_;
    return result;
  }

  std::vector<Token> names() {
    std::vector<Token> result{lexer_.expect_name()};
    while (lexer_.accept(",")) result.push_back(lexer_.expect_name());
    return result;
  }

  std::vector<Var> define_like(const std::vector<Token>& names, const Tuple& models) {
    if (!names.empty() && names.size() != models.size()) {
      lexer_.fail(names[0].offset,
                  fmt::format("expected {} names, one for each value, but found {}", models.size(),
                              names.size()));
    }
    std::vector<Var> vars;
    for (const Token& name : names) {
      const Expr& model = models[vars.size()];
      vars.push_back(scopes_.define_variable(name, model->type, model->lanes));
    }
    return vars;
  }

  Stmt let() {
    std::vector<Token> prefixes;
    std::vector<Token> totals = names();
    if (lexer_.accept(";")) prefixes = std::exchange(totals, names());
    lexer_.expect("=");
    const bool is_collective =
        (lexer_.at("allreduce") || lexer_.at("scan")) && lexer_.peek_second().text == "(";
    if (!is_collective && prefixes.empty()) {
      const Expr value = exprs_.expression();
      return Let{define_like(totals, {value})[0], value};
    }
    if (!lexer_.accept(prefixes.empty() ? "allreduce" : "scan")) {
      lexer_.fail_expecting("'let totals = allreduce' or 'let prefixes; totals = scan'");
    }
    Collective collective{.values = tuple()};
    lexer_.expect("over");
    lexer_.expect("(");
    lexer_.list(")", [&] {
      const auto axis = accept_one<int>(lexer_, Words{"thread_x", "thread_y", "thread_z"});
      if (!axis) lexer_.fail_expecting("thread_x, thread_y or thread_z");
      collective.axes.at(*axis) = true;
    });
    collective.combiner = combiner(collective.values);
    collective.prefixes = define_like(prefixes, collective.values);
    collective.totals = define_like(totals, collective.values);
    return collective;
  }

  std::shared_ptr<const Combiner> combiner(const Tuple& values) {
    lexer_.expect("identity");
    Combiner result{.identity = tuple(values)};
    const auto symmetry = accept_one<Symmetry>(lexer_, symmetries);
    if (!symmetry) lexer_.fail_expecting("ordered, commutative or bitwise");
    result.symmetry = *symmetry;
    const std::size_t scope = scopes_.open();
    lexer_.expect("(");
    result.earlier = define_like(names(), values);
    lexer_.expect(";");
    result.later = define_like(names(), values);
    lexer_.expect("->");
    result.result = tuple_items(values);
    scopes_.close(scope);
    return std::make_shared<const Combiner>(std::move(result));
  }

  Lexer& lexer_;
  Scopes& scopes_;
  ExprParser& exprs_;
  int& statements_;
  const Allocate& allocate_;
  int depth_ = 0;
  std::vector<std::size_t> offsets_;
};

}  // namespace

void tally(const Lexer& lexer, int& counter, int limit, std::string_view what) {
  if (++counter <= limit) return;
  lexer.fail(lexer.peek().offset, fmt::format("the text is past the limit of {} {}", limit, what));
}

KernelBody parse_kernel_body(Lexer& lexer, Scopes& scopes, ExprParser& exprs, int& statements,
                             const Allocate& allocate) {
  return StmtParser(lexer, scopes, exprs, statements, allocate).run();
}

}  // namespace warpfold::ir::syntax
