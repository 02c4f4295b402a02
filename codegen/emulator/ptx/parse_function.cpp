// A kernel or a function: its parameters, its nested scopes and its statements.
#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <utility>

#include "codegen/emulator/ptx/parser.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using Kind = Operand::Kind;

/// `%r<100>`. Only the registers that are used come to exist, so a huge count costs nothing.
struct RegisterRange {
  s64 count = 0;
  Declaration declaration;
};

struct Scope {
  Symbols symbols;
  std::unordered_map<std::string_view, RegisterRange> ranges;
  std::size_t first_statement = 0;
  std::size_t first_table = 0;
};

class FunctionParser {
 public:
  explicit FunctionParser(Parser& parser)
      : parser_(parser), lexer_(parser.lexer), statements_(parser.module.statements) {}

  void run(bool is_kernel) {
    function_.is_kernel = is_kernel;
    function_.line = lexer_.peek().line;
    open_scope();
    if (!is_kernel && lexer_.at("(")) function_.results = parameters();
    function_.name = lexer_.expect(Token::Kind::name, "a name");
    if (lexer_.at("(")) function_.parameters = parameters();
    while (lexer_.at(Token::Kind::directive)) attribute();

    std::vector<Function>& functions = parser_.module.functions;
    const auto [symbol, is_new] = parser_.globals.emplace(
        function_.name, Symbol{Kind::function, static_cast<u32>(functions.size())});
    const auto [kind, index] = symbol->second;
    lexer_.count_part();
    if (is_new) functions.push_back(function_);
    if (lexer_.accept(";")) return;
    if (kind != Kind::function || functions[index].defined) {
      refuse(function_.line, fmt::format("{} is defined twice", function_.name));
    }
    body();
    functions[index] = std::move(function_);
  }

 private:
  std::vector<Operand> parameters() {
    std::vector<Operand> result;
    lexer_.expect("(");
    while (!lexer_.accept(")")) {
      if (!result.empty()) lexer_.expect(",");
      if (!function_.is_kernel && lexer_.accept(".reg")) {
        const Declaration declaration = parse_declaration(lexer_);
        result.push_back(named(declare_register(declaration)));
      } else {
        lexer_.expect(".param");
        const u32 index = parse_variable(parser_, StateSpace::param, parse_declaration(lexer_),
                                         false, scopes_.back().symbols);
        result.push_back({.kind = Kind::variable, .index = index});
      }
    }
    return result;
  }

  void attribute() {
    const std::string_view name = lexer_.next().text;
    if (name == ".pragma") return skip_past(lexer_, ";");
    Extent sizes{1, 1, 1};
    for (s64& size : sizes) {
      if (!lexer_.at(Token::Kind::number)) break;
      size = lexer_.count(1 << 16, "as a size");
      if (!lexer_.accept(",")) break;
    }
    const s64 product = sizes[0] * sizes[1] * sizes[2];
    // These only guide the assembler.
    static constexpr std::string_view hints[] = {
        ".minnctapersm", ".maxnctapersm",         ".maxnreg",        ".maxclusterrank", ".noreturn",
        ".abi_preserve", ".abi_preserve_control", ".explicitcluster"};
    if (name == ".maxntid") {
      function_.max_threads = static_cast<int>(std::min<s64>(product, function_.max_threads));
    } else if (name == ".reqntid") {
      function_.required_threads = sizes;
    } else if (name == ".reqnctapercluster" && product == sizes[0] && product >= 1 &&
               product <= 8) {
      function_.cluster = static_cast<int>(product);
    } else if (std::ranges::count(hints, name) == 0) {
      function_.unknown_directive = name;
    }
  }

  void body() {
    lexer_.expect("{");
    function_.defined = true;
    function_.begin = static_cast<u32>(statements_.size());
    open_scope();
    while (scopes_.size() > 1) {
      if (lexer_.accept("{")) {
        open_scope();
      } else if (lexer_.accept("}")) {
        close_scope();
      } else if (lexer_.at(Token::Kind::directive)) {
        directive();
      } else if (!lexer_.accept(";")) {
        statement();
      }
    }
    function_.end = static_cast<u32>(statements_.size());
    for (u32 i = function_.begin; i < function_.end; ++i) {
      for (const Operand& operand : statements_[i].operands)
        note_uses(operand, statements_[i].line);
    }
    for (std::vector<u32>* list : {&function_.variables, &function_.callees}) {
      std::ranges::sort(*list);
      list->erase(std::unique(list->begin(), list->end()), list->end());
    }
  }

  void note_uses(const Operand& operand, int line) {
    if (operand.kind == Kind::variable) function_.variables.push_back(operand.index);
    if (operand.kind == Kind::function) function_.callees.push_back(operand.index);
    if (operand.kind == Kind::special && !operand.name.starts_with('%')) {
      refuse(line, fmt::format("{} is not declared", operand.name));
    }
    for (const Operand& item : operand.items) note_uses(item, line);
  }

  void open_scope() {
    check_limit(lexer_.peek().line, std::ssize(scopes_), limits::nesting, "nested scopes");
    scopes_.push_back(
        {.first_statement = statements_.size(), .first_table = function_.branch_tables.size()});
  }

  /// A label may be used before it is defined, so labels are looked up only here.
  void close_scope() {
    const Scope& scope = scopes_.back();
    const auto resolve = [&](std::vector<Operand>& operands) {
      for (Operand& operand : operands) {
        if (operand.kind != Kind::special) continue;
        const auto found = scope.symbols.find(operand.name);
        if (found == scope.symbols.end() || !is_label(found->second)) continue;
        operand.kind = found->second.kind;
        operand.index = found->second.index;
      }
    };
    for (std::size_t i = scope.first_statement; i < statements_.size(); ++i) {
      resolve(statements_[i].operands);
    }
    for (std::size_t i = scope.first_table; i < function_.branch_tables.size(); ++i) {
      resolve(function_.branch_tables[i]);
    }
    scopes_.pop_back();
  }

  static bool is_label(Symbol symbol) {
    return symbol.kind == Kind::label || symbol.kind == Kind::table;
  }

  void declare(Scope& scope, std::string_view name, Symbol symbol) {
    lexer_.count_part();
    if (!scope.symbols.emplace(name, symbol).second) {
      refuse(lexer_.peek().line, fmt::format("{} is declared twice", name));
    }
  }

  /// A vector, or a register of 128 bits, is a run of plain registers.
  Symbol add_register(Scope& scope, std::string_view name, const Declaration& declaration) {
    const bool split = declaration.type.total_bits() > 64;
    const int count = split ? 2 : declaration.vector;
    const Symbol symbol{count > 1 ? Kind::vector : Kind::reg,
                        static_cast<u32>(function_.registers.size())};
    declare(scope, name, symbol);
    function_.registers.insert(function_.registers.end(), count,
                               split ? types::b64 : declaration.type);
    function_.mentions.resize(function_.registers.size());
    if (count > 1) vector_lengths_[symbol.index] = count;
    return symbol;
  }

  std::string_view declare_register(const Declaration& declaration) {
    const std::string_view name = lexer_.expect(Token::Kind::name, "a register's name");
    if (lexer_.accept("<")) {
      lexer_.count_part();
      scopes_.back().ranges[name] = {lexer_.count(INT32_MAX, "registers"), declaration};
      lexer_.expect(">");
    } else {
      add_register(scopes_.back(), name, declaration);
    }
    return name;
  }

  void directive() {
    if (lexer_.accept(".loc")) return location();
    if (lexer_.accept(".file")) return parse_file(parser_);
    if (lexer_.accept(".pragma")) return pragma();
    const bool is_register = lexer_.accept(".reg");
    const bool external = !is_register && lexer_.accept(".extern");
    const auto space = is_register ? std::nullopt : accept_state_space(lexer_);
    if (!is_register && !space) lexer_.expected("a declaration or an instruction");
    const Declaration declaration = parse_declaration(lexer_);
    do {
      if (is_register) {
        declare_register(declaration);
      } else {
        parse_variable(parser_, *space, declaration, external, scopes_.back().symbols);
      }
    } while (lexer_.accept(","));
    lexer_.expect(";");
  }

  /// Most only guide the assembler.
  void pragma() {
    constexpr std::string_view mask = "used_bytes_mask ";
    const std::string text = lexer_.string();
    if (text.starts_with(mask)) used_bytes_ = std::strtoul(&text[mask.size()], nullptr, 0);
    skip_past(lexer_, ";");
  }

  void location() {
    const auto place = [&] {
      std::array<s64, 3> numbers{};
      for (s64& number : numbers) number = lexer_.count(INT32_MAX, "as a line or a column");
      return numbers;
    };
    std::vector<Position>& positions = parser_.module.positions;
    const auto add = [&](const std::array<s64, 3>& at, int inlined_at) {
      lexer_.count_part();
      positions.push_back({static_cast<u64>(at[0]), static_cast<int>(at[1]), inlined_at});
      return parser_.positions[at] = static_cast<int>(positions.size()) - 1;
    };
    // LLVM counts on through the lines of inline assembly, as if they stood in the source. Triton's
    // do not, so all of them keep the position of their statement.
    const bool counted = lexer_.in_inline_asm();
    const std::array<s64, 3> own = place();
    int inlined_at = -1;
    while (lexer_.accept(",")) {
      if (lexer_.accept("function_name")) {
        lexer_.next();
        lexer_.offset();
      } else {
        lexer_.expect("inlined_at");
        const std::array<s64, 3> call = place();
        const auto found = parser_.positions.find(call);
        inlined_at = found != parser_.positions.end() ? found->second : add(call, -1);
      }
    }
    if (!counted) position_ = add(own, inlined_at);
  }

  void label(std::string_view name) {
    Symbol symbol{Kind::label, static_cast<u32>(statements_.size())};
    if (lexer_.accept(".branchtargets")) {
      symbol = {Kind::table, static_cast<u32>(function_.branch_tables.size())};
      function_.branch_tables.push_back(operands(";", 0));
    } else if (lexer_.accept(".callprototype") || lexer_.accept(".calltargets")) {
      skip_past(lexer_, ";");
    }
    declare(scopes_.back(), name, symbol);
  }

  void statement() {
    lexer_.count_part();
    Statement result{.line = lexer_.peek().line, .position = position_};
    const char* start = lexer_.peek().text.data();
    if (lexer_.accept("@")) result.guard = term(0);
    result.opcode = lexer_.expect(Token::Kind::name, "an instruction or `}`");
    if (!result.guard && lexer_.accept(":")) return label(result.opcode);
    while (lexer_.at(Token::Kind::directive)) {
      check_limit(result.line, std::ssize(result.modifiers) + 1, 32, "modifiers");
      result.modifiers.push_back(lexer_.next().text.substr(1));
    }
    result.operands = operands(";", 0);
    result.used_bytes = std::exchange(used_bytes_, ~u32{0});
    result.text = {start, list_end_};
    check_limit(result.line, std::ssize(statements_) + 1, limits::instructions, "instructions");
    statements_.push_back(std::move(result));
  }

  std::vector<Operand> operands(std::string_view closer, int depth) {
    check_limit(lexer_.peek().line, depth, limits::nesting, "nested brackets");
    std::vector<Operand> result;
    while (!lexer_.at(closer)) {
      if (!result.empty() && !lexer_.accept(","))
        lexer_.expected(fmt::format("`,` or `{}`", closer));
      Operand first = term(depth);
      if (lexer_.accept("|")) first = {.kind = Kind::pair, .items = {first, term(depth)}};
      result.push_back(std::move(first));
    }
    list_end_ = lexer_.next().text.data();
    return result;
  }

  Operand term(int depth) {
    lexer_.count_part();
    if (lexer_.accept("[")) return {.kind = Kind::address, .items = operands("]", depth + 1)};
    if (lexer_.accept("{")) return {.kind = Kind::vector, .items = operands("}", depth + 1)};
    if (lexer_.accept("(")) return {.kind = Kind::list, .items = operands(")", depth + 1)};
    if (lexer_.accept("_")) return {.kind = Kind::sink};
    if (lexer_.at(Token::Kind::number) || lexer_.at("-") || lexer_.at("WARP_SZ")) {
      return lexer_.literal();
    }
    const bool negated = lexer_.accept("!");
    Operand result = named(lexer_.expect(Token::Kind::name, "an operand"));
    if (lexer_.at(Token::Kind::directive)) select(result, lexer_.next().text);
    result.negated = negated;
    result.value = lexer_.offset();
    return result;
  }

  /// Applies a suffix such as `.x`.
  void select(Operand& operand, std::string_view suffix) {
    const std::size_t found =
        suffix.size() == 2 ? std::string_view("xyzwrgba").find(suffix[1]) : std::string_view::npos;
    if (found != std::string_view::npos && found % 4 < operand.items.size()) {
      operand = Operand(operand.items[found % 4]);
    } else if (found < 3 && operand.kind == Kind::special) {
      operand.component = suffix[1];
    } else {
      // Such as a byte for a video instruction. No instruction that is emulated takes it.
      operand = {.kind = Kind::list, .items = {operand}};
    }
  }

  std::optional<Symbol> find(std::string_view name) {
    const std::size_t digits = name.find_last_not_of("0123456789") + 1;
    for (std::size_t i = scopes_.size(); i-- > 0;) {
      Scope& scope = scopes_[i];
      const auto found = scope.symbols.find(name);
      if (found != scope.symbols.end()) return found->second;
      const auto range = scope.ranges.find(name.substr(0, digits));
      s64 number = INT64_MAX;
      std::from_chars(name.data() + digits, name.data() + name.size(), number);
      if (range != scope.ranges.end() && number < range->second.count) {
        return add_register(scope, name, range->second.declaration);
      }
    }
    const auto found = parser_.globals.find(name);
    return found == parser_.globals.end() ? std::nullopt : std::optional(found->second);
  }

  Operand named(std::string_view name) {
    const std::optional<Symbol> symbol = find(name);
    if (!symbol || is_label(*symbol)) return {.kind = Kind::special, .name = name};
    Operand result{.kind = symbol->kind, .index = symbol->index, .name = name};
    for (u32 i = 0; symbol->kind == Kind::vector && i < vector_lengths_.at(symbol->index); ++i) {
      lexer_.count_part();
      result.items.push_back({.kind = Kind::reg, .index = symbol->index + i, .name = name});
      ++function_.mentions[symbol->index + i];
    }
    if (symbol->kind == Kind::reg) ++function_.mentions[symbol->index];
    return result;
  }

  Parser& parser_;
  Lexer& lexer_;
  std::vector<Statement>& statements_;
  Function function_;
  std::vector<Scope> scopes_;
  std::unordered_map<u32, u32> vector_lengths_;  // By the first register.
  int position_ = -1;
  u32 used_bytes_ = ~u32{0};        // Of the next statement.
  const char* list_end_ = nullptr;  // Where the last list of operands closed.
};

}  // namespace

void parse_function(Parser& parser, bool is_kernel) { FunctionParser(parser).run(is_kernel); }

}  // namespace warpfold::codegen::emulator::ptx
