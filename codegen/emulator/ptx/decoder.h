// Turns one statement into instructions of a Draft. Each family of instructions has a file that
// adds its opcodes to a table. A modifier or an operand that its function leaves unread is an
// error.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "codegen/emulator/ptx/draft.h"
#include "codegen/emulator/ptx/hoisted_loads.h"
#include "codegen/emulator/ptx/lanewise.h"

namespace warpfold::codegen::emulator::ptx {

/// One copy of a function. Calls are inlined, so a lane needs no stack.
struct Frame {
  const Function& function;
  const Frame* caller = nullptr;
  std::vector<Value> registers;
  std::unordered_map<u32, u32> arguments;  ///< The caller's variable for each parameter.
  std::vector<u32> branches;               ///< Steps whose targets are still statements.
  HoistedLoads hoisted_loads;
  std::vector<bool> product_sums;  ///< Whether a wgmma writes each register. Empty if none does.
};

Frame make_frame(Draft& draft, const Function& function, const Frame* caller);
/// Appends the function's statements to the draft.
void decode_function(Draft& draft, Frame& frame);

class Decoder {
 public:
  Decoder(Draft& draft, Frame& frame, Site site);
  void run();

  Draft& draft() const { return draft_; }
  Frame& frame() const { return frame_; }
  Site site() const { return site_; }
  const Statement& statement() const { return statement_; }
  /// Throws InputError.
  [[noreturn]] void malformed(const std::string& what) const;
  /// Throws Error. `what` is such as "the modifier .x".
  [[noreturn]] void not_emulated(const std::string& what) const;
  /// Refuses a `.target` before sm_`capability`.
  void needs(int capability) const;

  // Modifiers. A list of `names` has spaces between them.

  bool take(std::string_view name);
  /// The position in `names` of the one that the statement has, or -1.
  int take_any(std::string_view names);
  /// The same, where it must have one.
  int take_one(std::string_view names);
  /// The first type that has not been taken, which must be among `names`.
  Type take_type(std::string_view names);
  bool has_type() const;
  StateSpace take_state_space();
  /// The length that `.v2`, `.v4` or `.v8` gives, or 1.
  int take_vector();

  // Operands.

  int operand_count() const { return static_cast<int>(statement_.operands.size()); }
  const Operand& operand(int i);
  /// The `count` items of a vector. One item need not be in braces.
  std::span<const Operand> elements(const Operand& operand, int count) const;
  /// The two results of `a|b`. If there is only `a`, the second is `_`.
  std::pair<const Operand&, const Operand&> pair(const Operand& operand) const;
  /// With `may_be_wider`, as for ld, st and cvt, a wider register is cut or extended to fit.
  Value source(const Operand& operand, Type type, bool may_be_wider = false);
  Value source(int i, Type type) { return source(operand(i), type); }
  /// A register for an instruction to write. Nothing may be read after that.
  Value destination(const Operand& operand, Type type, bool may_be_wider = false);
  void assign(const Operand& operand, Type type, Value value, bool may_be_wider = false);
  /// Assigns to the first operand.
  void result(Type type, Value value) { assign(operand(0), type, value); }
  /// The variable that an operand names, which for a parameter may be the caller's.
  u32 variable_of(const Operand& operand) const;
  /// In the variable's own state space.
  u64 address_of(u32 variable);

  // Instructions. Each has the statement's guard.

  Value constant(Width width, u64 value);
  Value word(u32 value) { return constant(Width::word, value); }
  Value temporary(Width width);
  /// The same register wherever it is asked for by this name.
  Value implicit(std::string_view name, Width width,
                 Draft::Register::Role role = Draft::Register::Role::named);
  Draft::Step& emit(Handler run, std::span<const Value> results, std::span<const Value> sources,
                    const void* details = nullptr);
  Value compute(Handler run, Width width, std::initializer_list<Value> sources,
                const void* details = nullptr);
  /// Makes `detail` live as long as the program.
  template <class T>
  const T* keep(T detail) {
    auto kept = std::make_shared<const T>(std::move(detail));
    draft_.program.details.push_back(kept);
    return kept.get();
  }
  /// Applies a lambda to each lane. It must be cheap, and safe for any bits.
  template <class Function, class... Values>
  Value map(Function /*function*/, Values... sources) {
    using L = Lanewise<Function>;
    check_widths({sources...}, L::source_widths);
    return compute(L::template run<true>, L::result_width, {sources...});
  }
  /// The same for a lambda that is costly or rare: it is applied to one lane at a time.
  template <class Function, class... Values>
  Value map_slowly(Function /*function*/, Values... sources) {
    using L = Lanewise<Function>;
    check_widths({sources...}, L::source_widths);
    return compute(L::template run<false>, L::result_width, {sources...});
  }
  /// A temporary cannot be read after it has been copied: it may be computed straight into `to`.
  void copy(Value to, Value from);
  /// Copies a value to where lanes that meet at different instructions can all read it.
  Value offer(Value value);
  /// From here on, instructions run whatever the statement's guard says.
  void drop_guard();
  void invert_guard() { guard_inversion_ = ~guard_inversion_; }

 private:
  void decode_guard();
  void check_widths(std::initializer_list<Value> values, std::span<const Width> widths) const;
  Value named_register(const Operand& operand, Type type, bool may_be_wider) const;
  [[noreturn]] void missing_modifier(std::string_view names) const;

  Draft& draft_;
  Frame& frame_;
  const Site site_;
  const Statement& statement_;
  u64 taken_modifiers_ = 0;
  int operands_read_ = 0;
  Value guard_ = Draft::always;
  Mask guard_inversion_ = 0;
  struct Widening {
    Value to;
    Value from;
    Type type;
  };
  std::vector<Widening> widenings_;  // Done at the end of the statement.
};

constexpr Width width_for(Type type) {
  return type == types::pred           ? Width::predicate
         : type.bits * type.count > 32 ? Width::wide
                                       : Width::word;
}

// Operations that several families use.

/// An integer of 8 or 16 bits as a word with the same value. Others are left as they are.
Value extend(Decoder& d, Value value, Type type);
/// Any integer as 64 bits with the same value.
Value widen(Decoder& d, Value value, Type type);
Value low_word(Decoder& d, Value wide);
/// The `i`th run of `bits` bits, in the low bits of a word.
Value extract(Decoder& d, Value packed, int bits, int i);
/// Joins two values of `bits` bits each.
Value pack(Decoder& d, Value low, Value high, int bits);
Value select(Decoder& d, Value condition, Value if_true, Value if_false);

/// A function of two predicates. Bit `2a + b` of its value is its result.
enum class Logic : u8 {
  both = 0b1000,
  either = 0b1110,
  differ = 0b0110,
  first = 0b1100,
  not_first = 0b0011
};
Value logic(Decoder& d, Logic function, Value a, Value b = Draft::always);
Value special_register(Decoder& d, const Operand& operand);

std::vector<bool> find_product_sums(const Module& module, const Function& function);
/// Adds a check, for each of those that the statement uses, that its product has been waited for.
void check_product_sums(Decoder& d);

using Decode = void (*)(Decoder&);
struct Opcodes {
  std::unordered_map<std::string_view, Decode> any;
  /// These go first, if the statement has a float type.
  std::unordered_map<std::string_view, Decode> floats;
};

void add_moves(Opcodes& table);
void add_integer_arithmetic(Opcodes& table);
void add_bit_operations(Opcodes& table);
void add_float_arithmetic(Opcodes& table);
void add_comparisons(Opcodes& table);
void add_conversions(Opcodes& table);
void add_memory_accesses(Opcodes& table);
void add_atomics(Opcodes& table);
void add_async_copies(Opcodes& table);
void decode_bulk_copy(Decoder& d);
void add_signals(Opcodes& table);
void add_clusters(Opcodes& table);
void decode_cluster_barrier(Decoder& d);
void add_cross_lane(Opcodes& table);
void add_matrix_moves(Opcodes& table);
void add_warp_products(Opcodes& table);
void add_group_products(Opcodes& table);
void add_control(Opcodes& table);

}  // namespace warpfold::codegen::emulator::ptx
