// A PTX file after parsing: its variables, functions and statements, with every name resolved.
// What an instruction means is decided later, and only for a kernel that is launched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/emulator/image.h"

namespace warpfold::codegen::emulator::ptx {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

/// Code that passes one of these is refused, so that no file takes unbounded time or memory.
namespace limits {
constexpr s64 parts = 1 << 22;           ///< Statements, operands and declarations in a file.
constexpr s64 nesting = 64;              ///< Of braces, brackets and calls.
constexpr s64 variable_bytes = 1 << 26;  ///< All the global and constant variables of a file.
constexpr s64 shared_bytes = 1 << 18;    ///< One kernel's static shared memory.
constexpr s64 parameter_bytes = 1 << 15;
constexpr s64 local_bytes = 1 << 16;     ///< For each thread.
constexpr s64 register_bytes = 1 << 17;  ///< Likewise.
constexpr s64 instructions = 1 << 20;    ///< In a file, and in one kernel with its calls inlined.
}  // namespace limits

/// Throws InputError.
[[noreturn]] void refuse(int line, const std::string& what);
/// Refuses a `count` of `things` that is over `limit`.
void check_limit(int line, s64 count, s64 limit, std::string_view things);

struct Type {
  enum class Kind : u8 { predicate, untyped, natural, integer, ieee, bfloat, tf32, e4m3, e5m2 };

  Kind kind = Kind::untyped;
  int bits = 0;   ///< Of one element.
  int count = 1;  ///< Two for a packed type such as f16x2.

  int total_bits() const { return bits * count; }
  int bytes() const { return total_bits() / 8; }
  Type element() const { return {kind, bits}; }
  bool is_signed() const { return kind == Kind::integer; }
  bool is_float() const { return kind >= Kind::ieee; }
  bool operator==(const Type&) const = default;
};

namespace types {
constexpr Type pred{Type::Kind::predicate, 1};
constexpr Type b32{Type::Kind::untyped, 32};
constexpr Type b64{Type::Kind::untyped, 64};
constexpr Type f16{Type::Kind::ieee, 16};
constexpr Type bf16{Type::Kind::bfloat, 16};
constexpr Type f32{Type::Kind::ieee, 32};
constexpr Type f64{Type::Kind::ieee, 64};
}  // namespace types

/// `name` has no dot.
std::optional<Type> type_named(std::string_view name);

enum class StateSpace : u8 { generic, global, constant, shared, local, param };

/// Where a state space appears among generic addresses. Each window is 4 GiB long, and lies where
/// no buffer does. Parameters are kept with local memory.
constexpr u64 window_of(StateSpace space) {
  switch (space) {
    case StateSpace::constant: return Segment::lowest;
    case StateSpace::shared: return u64{1} << 48;
    case StateSpace::local:
    case StateSpace::param: return u64{2} << 48;
    default: return 0;
  }
}
constexpr u64 first_global_variable = 2 * Segment::lowest;
/// Left empty between two variables, so that an overrun of one does not land in the next.
constexpr u64 variable_gap = 1 << 16;

constexpr u64 round_up(u64 value, u64 multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

struct Operand {
  enum class Kind : u8 {
    reg,       ///< `index` is into Function::registers.
    integer,   ///< In `value`.
    single,    ///< `value` has the bits of an f32.
    real,      ///< `value` has the bits of an f64.
    variable,  ///< `index` is into Module::variables.
    function,  ///< `index` is into Module::functions.
    label,     ///< `index` is into Module::statements.
    table,     ///< `index` is into Function::branch_tables.
    special,   ///< Any other `name`, such as %tid.
    sink,      ///< `_`
    address,   ///< `[items]`
    vector,    ///< `{items}`
    list,      ///< `(items)`
    pair,      ///< `first|second`
  };

  Kind kind = Kind::sink;
  bool negated = false;  ///< By `!`.
  char component = 0;    ///< Of a special register: 'x', 'y' or 'z'.
  u32 index = 0;
  u64 value = 0;  ///< For a register or a variable, the offset that is added to it.
  std::string_view name;
  std::vector<Operand> items;
};

/// The bits of a literal as a value of `type`, or nothing if it cannot be one.
std::optional<u64> literal_bits(const Operand& literal, Type type);

struct Statement {
  int line = 0;
  int position = -1;  ///< Into Module::positions, if it has one.
  /// From `.pragma "used_bytes_mask"`, for a load that a compiler has widened: a bit for each byte.
  u32 used_bytes = ~u32{0};
  std::string_view text;
  std::optional<Operand> guard;
  std::string_view opcode;
  std::vector<std::string_view> modifiers;  ///< Without their dots.
  std::vector<Operand> operands;
};

/// What a `.loc` says.
struct Position {
  u64 file = 0;
  int line = 0;
  int inlined_at = -1;  ///< An earlier position.
};

struct Variable {
  std::string_view name;
  int line = 0;
  StateSpace space = StateSpace::global;
  s64 bytes = 0;
  s64 alignment = 1;
  bool external = false;
  bool pointer = false;            ///< A parameter with `.ptr`.
  u64 address = 0;                 ///< In its own space, if that is global or constant.
  std::vector<std::byte> initial;  ///< Zeros follow.
  std::vector<u32> variables;      ///< Those whose addresses it starts with.
};

struct Function {
  std::string_view name;
  int line = 0;
  bool is_kernel = false;
  bool defined = false;
  std::vector<Operand> parameters;  ///< Variables or registers.
  std::vector<Operand> results;
  std::vector<Type> registers;  ///< Only those that it uses.
  std::vector<u32> mentions;    ///< How often it names each of them.
  u32 begin = 0;                ///< Its range of Module::statements.
  u32 end = 0;
  std::vector<std::vector<Operand>> branch_tables;
  std::vector<u32> variables;  ///< Those that its statements name.
  std::vector<u32> callees;
  int max_threads = 1024;
  Extent required_threads{};
  int cluster = 1;
  std::string_view unknown_directive;  ///< One that is not emulated, if it has any.
};

/// It holds views of the text that it was parsed from.
struct Module {
  std::string target;  ///< Such as "sm_90a".
  int capability = 0;  ///< 90 for that.
  std::vector<Variable> variables;
  std::vector<Function> functions;
  std::vector<Statement> statements;  ///< A Site is an index into these.
  std::vector<Position> positions;
  std::map<u64, std::string> files;
};

Module parse(std::string_view text);

}  // namespace warpfold::codegen::emulator::ptx
