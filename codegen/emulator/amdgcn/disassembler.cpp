#include "codegen/emulator/amdgcn/disassembler.h"

#include <fmt/format.h>
#include <llvm-c/Disassembler.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "codegen/llvm/start.h"
#include "warpfold/error.h"

extern "C" void LLVMInitializeAMDGPUDisassembler();

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using Context = std::unique_ptr<void, decltype([](void* context) { LLVMDisasmDispose(context); })>;

LLVMDisasmContextRef context_for(const Chip& chip, int wave_size) {
  thread_local std::map<std::pair<std::string, int>, Context> contexts;
  Context& context = contexts[{chip.name, wave_size}];
  if (context) return context.get();
  start_llvm("AMDGPU");
  static std::once_flag started;
  std::call_once(started, LLVMInitializeAMDGPUDisassembler);
  // Without real-true16, LLVM does not print which half of a register an operand is.
  const std::string features =
      fmt::format("+wavefrontsize{}{}", wave_size, chip.generation >= 11 ? ",+real-true16" : "");
  context.reset(LLVMCreateDisasmCPUFeatures("amdgcn-amd-amdhsa", chip.name.c_str(),
                                            features.c_str(), nullptr, 0, nullptr, nullptr));
  if (!context) throw Error("LLVM has no disassembler for " + chip.name);
  return context.get();
}

/// LLVM's printer takes it for granted that an SDWA instruction selects parts that exist.
bool selects_no_part(const Chip& chip, Word first, Word second) {
  if (chip.generation > 10 || field(first, 31, 1) != 0 || field(first, 0, 9) != 0xf9) return false;
  const bool compares = field(first, 25, 6) == 0x3e;
  return field(second, 16, 3) == 7 || field(second, 24, 3) == 7 ||
         (!compares && (field(second, 8, 3) == 7 || field(second, 11, 2) == 3));
}

/// LLVM 22 crashes while it words the complaint that an instruction has no room for its literal.
/// On gfx9 none of 64 bits has.
bool lacks_room_for_literal(const Chip& chip, Word first, Word second) {
  constexpr Word literal = 0xff;
  if (chip.generation != 9) return false;
  const Word encoding = field(first, 26, 6);
  if (encoding == 0x38 || encoding == 0x3a) return field(second, 24, 8) == literal;  // Buffers.
  return encoding == 0x34 && (field(second, 0, 9) == literal || field(second, 9, 9) == literal ||
                              field(second, 18, 9) == literal);
}

}  // namespace

Disassembled disassemble(const Chip& chip, int wave_size, std::string_view code) {
  std::array<Word, 5> words{};
  const std::size_t available = std::min(code.size(), sizeof words);
  std::memcpy(words.data(), code.data(), available);
  // A scaled matrix instruction is two of 64 bits.
  const bool doubled = chip.cdna >= 4 && field(words[0], 16, 16) == 0xd3ac;
  if (selects_no_part(chip, words[0], words[1]) ||
      lacks_room_for_literal(chip, words[0], words[1]) ||
      (doubled && lacks_room_for_literal(chip, words[2], words[3]))) {
    return {};
  }
  std::array<char, 512> text{};
  const std::size_t bytes = LLVMDisasmInstruction(context_for(chip, wave_size),
                                                  reinterpret_cast<std::uint8_t*>(words.data()),
                                                  sizeof words, 0, text.data(), text.size());
  std::string_view line = text.data();
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  line = line.substr(0, line.find_last_not_of(' ') + 1);
  // It describes an operand that the instruction cannot have in a comment.
  const bool valid =
      bytes <= available && !line.empty() && line.find_first_of("/;") == std::string_view::npos;
  return {std::string(line), valid ? static_cast<Word>(bytes) : 0};
}

}  // namespace warpfold::codegen::emulator::amdgcn
