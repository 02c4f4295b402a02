// The top level of a PTX file, and the declarations of variables.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <span>

#include "codegen/emulator/ptx/parser.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using Kind = Token::Kind;

/// Reads `name`, `generic(name)` or either with an offset.
u64 parse_address(Parser& parser, Variable& holder) {
  Lexer& lexer = parser.lexer;
  const bool generic = lexer.accept("generic");
  if (generic) lexer.expect("(");
  const auto found = parser.globals.find(lexer.peek().text);
  if (found == parser.globals.end()) lexer.expected("a number, or a name that has been declared");
  lexer.next();
  if (generic) lexer.expect(")");
  const auto [kind, index] = found->second;
  // Nothing can call through a pointer, so a function's address need only be its own.
  if (kind == Operand::Kind::function) return index + 1;
  lexer.count_part();
  holder.variables.push_back(index);
  const Variable& target = parser.module.variables[index];
  return target.address + (generic ? window_of(target.space) : 0) + lexer.offset();
}

u64 parse_element(Parser& parser, Variable& variable, Type type) {
  Lexer& lexer = parser.lexer;
  if (lexer.at(Kind::name)) return parse_address(parser, variable);
  const int line = lexer.peek().line;
  const std::optional<u64> bits = literal_bits(lexer.literal(), type);
  if (!bits) refuse(line, fmt::format("this value does not suit the type of {}", variable.name));
  if (*bits == 0 || !lexer.accept("(")) return *bits;
  // It was a mask, which picks one byte of an address.
  const u64 whole = lexer.at(Kind::name) ? parse_address(parser, variable) : lexer.literal().value;
  lexer.expect(")");
  return (whole & *bits) >> std::countr_zero(*bits);
}

/// `sizes` has the bytes of the part that starts at `offset`, then those of its rows, and so on.
/// Returns the bytes that the part took.
s64 parse_initializer(Parser& parser, Variable& variable, Type type, s64 offset,
                      std::span<const s64> sizes) {
  Lexer& lexer = parser.lexer;
  if (sizes.size() == 1 || !lexer.accept("{")) {
    if (type.bytes() > 8) lexer.expected("no value for a variable this wide");
    const u64 bits = parse_element(parser, variable, type);
    variable.initial.resize(offset + type.bytes());
    std::memcpy(&variable.initial[offset], &bits, type.bytes());
    return type.bytes();
  }
  s64 used = 0;
  while (!lexer.accept("}")) {
    if (used > 0) lexer.expect(",");
    if (used + (lexer.at("{") ? sizes[1] : type.bytes()) > sizes[0]) {
      refuse(lexer.peek().line, fmt::format("{} is given more values than fit", variable.name));
    }
    used += parse_initializer(parser, variable, type, offset + used, sizes.subspan(1));
  }
  return sizes[0];
}

void place(Parser& parser, Variable& variable) {
  const bool constant = variable.space == StateSpace::constant;
  u64& next = constant ? parser.next_constant : parser.next_global;
  variable.address = round_up(next, variable.alignment);
  next = round_up(variable.address + variable.bytes + variable_gap, variable_gap);
  check_limit(variable.line, parser.variable_bytes += variable.bytes, limits::variable_bytes,
              "bytes of global and constant variables");
  if (next > (constant ? Segment::lowest : Segment::highest)) {
    refuse(variable.line, "the file has more variables than the emulator can place");
  }
}

void parse_header(Parser& parser) {
  Lexer& lexer = parser.lexer;
  if (!lexer.accept(".version")) lexer.expected("`.version`, with which PTX starts");
  lexer.expect(Kind::number, "a version");
  lexer.expect(".target");
  do {
    const std::string_view name = lexer.expect(Kind::name, "a target such as sm_90");
    if (!name.starts_with("sm_")) continue;
    parser.module.target = name;
    std::from_chars(name.data() + 3, name.data() + name.size(), parser.module.capability);
  } while (lexer.accept(","));
  if (parser.module.capability <= 0) refuse(lexer.peek().line, "`.target` names no chip");
  if (!lexer.accept(".address_size") || !lexer.accept("64")) lexer.expected("`.address_size 64`");
}

void parse_definition(Parser& parser) {
  Lexer& lexer = parser.lexer;
  const bool external = lexer.accept(".extern");
  if (lexer.at(".visible") || lexer.at(".weak") || lexer.at(".common")) lexer.next();
  if (lexer.at(".entry") || lexer.at(".func")) {
    return parse_function(parser, lexer.next().text == ".entry");
  }
  const std::optional<StateSpace> space = accept_state_space(lexer);
  if (!space) lexer.expected("a kernel, a function or a variable");
  const Declaration declaration = parse_declaration(lexer);
  do {
    parse_variable(parser, *space, declaration, external, parser.globals);
  } while (lexer.accept(","));
  lexer.expect(";");
}

void parse_alias(Parser& parser) {
  Lexer& lexer = parser.lexer;
  const std::string_view alias = lexer.expect(Kind::name, "a name");
  lexer.expect(",");
  const auto found = parser.globals.find(lexer.peek().text);
  if (found == parser.globals.end()) lexer.expected("a function that has been declared");
  const Symbol symbol = found->second;
  lexer.count_part();
  parser.globals[alias] = symbol;
  lexer.next();
  lexer.expect(";");
}

}  // namespace

void skip_past(Lexer& lexer, std::string_view last) {
  while (!lexer.at(Kind::end) && !lexer.at(last)) lexer.next();
  lexer.expect(last);
}

std::optional<StateSpace> accept_state_space(Lexer& lexer) {
  if (lexer.accept(".global")) return StateSpace::global;
  if (lexer.accept(".const")) return StateSpace::constant;
  if (lexer.accept(".shared")) return StateSpace::shared;
  if (lexer.accept(".local")) return StateSpace::local;
  if (lexer.accept(".param")) return StateSpace::param;
  return std::nullopt;
}

Declaration parse_declaration(Lexer& lexer) {
  Declaration result;
  while (lexer.at(Kind::directive)) {
    if (const std::optional<Type> type = type_named(lexer.peek().text.substr(1))) {
      result.type = *type;
      lexer.next();
    } else if (lexer.accept(".align")) {
      const s64 alignment = lexer.count(variable_gap, "bytes of alignment");
      if (!std::has_single_bit<u64>(alignment)) {
        refuse(lexer.peek().line, "an alignment must be a power of two");
      }
      // After `.ptr` it describes the memory that is pointed to.
      if (!result.pointer) result.alignment = alignment;
    } else if (lexer.at(".v2") || lexer.at(".v4")) {
      result.vector = lexer.next().text[2] - '0';
    } else if (lexer.accept(".ptr")) {
      result.pointer = true;
      accept_state_space(lexer);
    } else if (lexer.accept(".attribute")) {
      skip_past(lexer, ")");
    } else if (lexer.accept(".texref") || lexer.accept(".samplerref") || lexer.accept(".surfref")) {
      result.type = types::b64;
      result.opaque = true;
    } else {
      lexer.expected("a type");
    }
  }
  if (result.type.bits == 0) lexer.expected("a type");
  return result;
}

u32 parse_variable(Parser& parser, StateSpace space, const Declaration& declaration, bool external,
                   Symbols& scope) {
  Lexer& lexer = parser.lexer;
  lexer.count_part();
  const Type type = declaration.type;
  Variable variable{
      .line = lexer.peek().line,
      .space = space,
      .alignment = std::max<s64>(declaration.alignment, type.bytes() * declaration.vector),
      .external = external,
      .pointer = declaration.pointer};
  variable.name = lexer.expect(Kind::name, "a name");
  if (type == types::pred) refuse(variable.line, "only a register can be a predicate");

  std::vector<s64> sizes;
  while (lexer.accept("[")) {
    sizes.push_back(lexer.at("]") ? 0
                                  : lexer.count(limits::variable_bytes, "elements in an array"));
    lexer.expect("]");
    check_limit(variable.line, std::ssize(sizes), limits::nesting, "dimensions");
  }
  if (declaration.vector > 1) sizes.push_back(declaration.vector);
  sizes.push_back(type.bytes());
  for (std::size_t i = sizes.size() - 1; i-- > 0;) {
    check_limit(variable.line, sizes[i] *= sizes[i + 1], limits::variable_bytes,
                "bytes in an array");
  }
  variable.bytes = sizes[0];

  const bool is_static = space == StateSpace::global || space == StateSpace::constant;
  if (is_static && lexer.accept("=")) {
    if (declaration.opaque) {
      skip_past(lexer, "}");
    } else {
      // An array with no stated size is as long as its initialiser.
      if (sizes[0] == 0) sizes[0] = limits::variable_bytes;
      parse_initializer(parser, variable, type, 0, sizes);
      variable.bytes = std::max(variable.bytes, std::ssize(variable.initial));
    }
  }
  if (is_static) place(parser, variable);

  const auto index = static_cast<u32>(parser.module.variables.size());
  if (!scope.emplace(variable.name, Symbol{Operand::Kind::variable, index}).second) {
    refuse(variable.line, fmt::format("{} is declared twice", variable.name));
  }
  parser.module.variables.push_back(std::move(variable));
  return index;
}

void parse_file(Parser& parser) {
  Lexer& lexer = parser.lexer;
  lexer.count_part();
  std::string& name = parser.module.files[lexer.count(INT32_MAX, "files")];
  name = lexer.string();
  if (lexer.at(Kind::string)) name += "/" + lexer.string();
  while (lexer.accept(",")) lexer.expect(Kind::number, "a time or a size");
}

Module parse(std::string_view text) {
  Parser parser{Lexer(text)};
  Lexer& lexer = parser.lexer;
  parse_header(parser);
  while (!lexer.at(Kind::end)) {
    if (lexer.accept(".file")) {
      parse_file(parser);
    } else if (lexer.accept(".section")) {
      skip_past(lexer, "}");
    } else if (lexer.accept(".pragma")) {
      skip_past(lexer, ";");
    } else if (lexer.accept(".alias")) {
      parse_alias(parser);
    } else {
      parse_definition(parser);
    }
  }
  return std::move(parser.module);
}

}  // namespace warpfold::codegen::emulator::ptx
