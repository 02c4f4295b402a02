// Turns the text of one instruction into steps. LLVM does not install the headers that would give
// its operands a meaning, so they are read from what its disassembler prints.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/emulator/amdgcn/instruction.h"

namespace warpfold::codegen::emulator::amdgcn {

/// Vector registers beyond the kernel's own, for values that pass between steps.
inline constexpr int spare_registers = 1;

class Decoding {
 public:
  /// `word` is the first of the instruction's encoding, and `end` the address that follows it.
  Decoding(const Chip& chip, const Kernel& kernel, Site site, Word end, Word word,
           std::string_view text, std::vector<Instruction>& steps);

  const Chip& chip;
  const Kernel& kernel;
  const Word end;
  const Word word;
  const std::string_view text;
  std::string_view name;  ///< The mnemonic, less any suffix such as _e32 that names its encoding.
  bool has_suffix = false;

  // What it tells the caller.
  bool falls_through = true;
  std::optional<Word> branch_target;
  bool polls = false;  ///< It reads global memory in a way that can wait for another block.

  /// Takes up one instruction, which is all of `text` unless that holds a dual one.
  void parse(std::string_view part);
  int wave_size() const { return kernel.entry.warp_size; }

  std::size_t operand_count() const { return operands_.size(); }
  void expect_operands(std::size_t count) const;
  /// Operand `i`, whatever its width. `off` gives none.
  Operand any(std::size_t i, Type type = Type::b32) const;
  /// These check that the operand is as wide as the type, or has that many words.
  Operand source(std::size_t i, Type type) const;
  Operand result(std::size_t i, Type type) const;
  Operand vector(std::size_t i, int words) const;
  /// vcc or exec, as wide as the wave.
  Operand mask_register(int index) const;

  // Asking for a modifier marks it as understood.
  std::optional<std::string_view> modifier(std::string_view key);
  bool flag(std::string_view key) { return modifier(key).has_value(); }
  std::optional<std::int64_t> number(std::string_view key);
  /// A list such as op_sel:[1,0,1], with `bits` bits an item and the first one lowest.
  std::optional<Word> list(std::string_view key, int bits = 1, int* length = nullptr);
  void ignore_modifiers() { modifiers_.clear(); }
  void expect_no_more_modifiers() const;

  Instruction step(Instruction::Handler run) const { return {.run = run, .site = site_}; }
  void emit(const Instruction& instruction) { steps_.push_back(instruction); }

  /// Throws Error: the emulator does not know `what` in this instruction.
  [[noreturn]] void refuse(std::string_view what) const;
  /// Throws InputError: no chip would run this.
  [[noreturn]] void reject(std::string_view why) const;

 private:
  std::int64_t integer(std::string_view digits) const;
  Operand constant(std::string_view token, Type type) const;
  std::optional<Operand> numbered_register(std::string_view token) const;

  Site site_;
  std::vector<Instruction>& steps_;
  std::vector<std::string_view> operands_;
  std::vector<std::string_view> modifiers_;
};

// Each of these returns false if the instruction is not of its family.
bool decode_control(Decoding& d);
bool decode_wait(Decoding& d);
bool decode_scalar(Decoding& d);
bool decode_memory(Decoding& d);
bool decode_cross_lane(Decoding& d);
bool decode_matrix(Decoding& d);
bool decode_vector(Decoding& d);

/// Reads any DPP modifiers into the instruction's route.
void decode_dpp(Decoding& d, Instruction& instruction);

/// These remove the affix, if it is there.
inline bool strip_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}
inline bool strip_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

std::vector<std::string_view> split(std::string_view text, char separator);
/// Whether `name` is one of the words of `names`.
bool is_among(std::string_view name, std::string_view names);

}  // namespace warpfold::codegen::emulator::amdgcn
