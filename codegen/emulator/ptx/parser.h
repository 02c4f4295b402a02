// What the parts of the parser share.
#pragma once

#include <array>
#include <map>
#include <string_view>
#include <unordered_map>

#include "codegen/emulator/ptx/lexer.h"
#include "codegen/emulator/ptx/syntax.h"

namespace warpfold::codegen::emulator::ptx {

/// What a name stands for.
struct Symbol {
  Operand::Kind kind = Operand::Kind::reg;
  u32 index = 0;
};
using Symbols = std::unordered_map<std::string_view, Symbol>;

struct Parser {
  Lexer lexer;
  Module module;
  Symbols globals;
  /// The latest position with each file, line and column, for `inlined_at` to refer to.
  std::map<std::array<s64, 3>, int> positions;
  u64 next_constant = variable_gap;
  u64 next_global = first_global_variable;
  s64 variable_bytes = 0;
};

/// What stands between a state space, or `.reg`, and the names that it declares.
struct Declaration {
  Type type;
  int vector = 1;
  s64 alignment = 0;
  bool pointer = false;
  bool opaque = false;  ///< A texture, a sampler or a surface.
};

/// Reads a state space, if one is next.
std::optional<StateSpace> accept_state_space(Lexer& lexer);
Declaration parse_declaration(Lexer& lexer);
/// Reads one name with its extents and its initialiser, and adds it to the module and to `scope`.
u32 parse_variable(Parser& parser, StateSpace space, const Declaration& declaration, bool external,
                   Symbols& scope);
/// Reads all that follows `.entry` or `.func`.
void parse_function(Parser& parser, bool is_kernel);
/// Reads all that follows `.file`.
void parse_file(Parser& parser);
/// Passes over the tokens up to `last`, and over that.
void skip_past(Lexer& lexer, std::string_view last);

}  // namespace warpfold::codegen::emulator::ptx
