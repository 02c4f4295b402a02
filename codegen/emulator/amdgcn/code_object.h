// An AMD code object, read from its ELF file. LLVM's "User Guide for AMDGPU Backend" has the
// format.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/emulator/image.h"

namespace warpfold::codegen::emulator::amdgcn {

using Word = std::uint32_t;

/// `count` bits of `word`, from bit `first` up.
constexpr Word field(std::uint64_t word, int first, int count) {
  return static_cast<Word>((word >> first) & ((std::uint64_t{1} << count) - 1));
}

// Where a launch finds things. The last two are the upper halves of flat addresses.
inline constexpr std::uint64_t arguments_address = Segment::lowest;
inline constexpr std::uint64_t packet_address = Segment::lowest + (1 << 24);
inline constexpr std::uint64_t load_address = 2 * Segment::lowest;
inline constexpr Word shared_aperture = 0xffff0000;
inline constexpr Word private_aperture = 0xfffe0000;

struct Chip {
  std::string name;
  int generation = 0;  ///< 9 for gfx942, 11 for gfx1100.
  int cdna = 0;        ///< 1 for gfx908, 2 for gfx90a, 3 for gfx942, 4 for gfx950.
  /// With error-correcting registers, a 16-bit load clears the other half of its register.
  bool ecc = false;
};

/// What the kernel descriptor tells the chip about starting a wave.
struct Descriptor {
  /// Which values the first scalar registers hold, in the order in which they get them.
  enum class User : std::uint8_t {
    scratch_buffer,
    packet,
    queue,
    arguments,
    dispatch_id,
    flat_scratch,
    scratch_size,
  };

  Word shared_bytes = 0;
  Word scratch_bytes = 0;  ///< For each lane.
  Word code = 0;           ///< The address of the first instruction.
  Word user_values = 0;    ///< One bit for each User.
  int user_registers = 0;
  int preloaded_words = 0;  ///< Arguments that arrive in scalar registers.
  int first_preloaded_word = 0;
  Word block_indices = 0;  ///< One bit for each of x, y and z.
  bool block_info = false;
  bool scratch_offset = false;
  int thread_indices = 1;    ///< How many of x, y and z.
  int vector_registers = 0;  ///< With the accumulators.
  int first_accumulator = 0;
  Word mode = 0;  ///< The first value of the MODE register.
  /// The waves of a block may run on different compute units, behind different caches.
  bool spans_units = false;
};

struct Kernel {
  /// An argument that the runtime supplies, such as "hidden_block_count_x".
  struct Hidden {
    std::string kind;
    Entry::Parameter place;
  };

  Entry entry;
  Descriptor descriptor;
  std::vector<Hidden> hidden;
  std::size_t argument_bytes = 0;
};

struct CodeObject {
  Chip chip;
  std::vector<Kernel> kernels;
  std::string code;
  Word code_address = 0;               ///< Like a Site, it leaves out `load_address`.
  std::map<Word, Word> function_ends;  ///< By their first address.
  std::vector<Segment> data;           ///< Relocated.
  std::map<std::string, std::string> debug_sections;
};

/// These throw InputError for what is damaged.
CodeObject read_code_object(std::string_view bytes);
/// Sets the chip and the kernels, all but their descriptors. Returns the descriptors' symbols.
std::vector<std::string> read_metadata(std::string_view note, CodeObject& object);

[[noreturn]] void damaged(const std::string& what);

}  // namespace warpfold::codegen::emulator::amdgcn
