// An instruction, decoded into the form in which a wave executes it.
#pragma once

#include <array>
#include <cstdint>

#include "codegen/emulator/amdgcn/code_object.h"
#include "codegen/emulator/matrix_unit.h"

namespace warpfold::codegen::emulator::amdgcn {

class Wave;

/// Every vector register has room for this many lanes, so the upper words of a 64-bit value lie
/// this far beyond the lower ones.
inline constexpr int max_lanes = 64;

/// Our own numbers for the scalar registers that follow s0 to s105.
namespace scalar {
inline constexpr int vcc = 106;
inline constexpr int ttmp = 108;
inline constexpr int m0 = 124;
inline constexpr int scc = 125;
inline constexpr int exec = 126;
inline constexpr int flat_scratch = 128;
inline constexpr int discarded = 130;  ///< Takes what is written to `null`.
inline constexpr int count = 132;
}  // namespace scalar

/// How an instruction reads or writes an operand. The letters spell the signatures of operations.
enum class Type : char {
  none = 0,
  b32 = 'u',
  b64 = 'q',
  i64 = 'Q',
  f32 = 'f',
  f64 = 'd',
  // These four are widened to 32 bits for the operation, and its result is narrowed.
  u16 = 'w',
  i16 = 's',
  f16 = 'h',
  bf16 = 'g',
  two_f16 = 'H',
  two_bf16 = 'G',
  mask = 'm',  ///< One bit a lane, in scalar registers.
};

constexpr bool is_narrow(Type type) {
  return type == Type::u16 || type == Type::i16 || type == Type::f16 || type == Type::bf16;
}
constexpr bool is_wide(Type type) {
  return type == Type::b64 || type == Type::i64 || type == Type::f64;
}

struct Operand {
  enum class Kind : std::uint8_t { none, constant, scalar, vector };

  Kind kind = Kind::none;
  Type type = Type::b32;
  std::uint8_t words = 1;
  // The part of a word that is read or written.
  std::uint8_t shift = 0;
  std::uint8_t bits = 32;
  bool sign_extends = false;
  std::uint16_t index = 0;  ///< Of its first register.
  // Bits of the highest word that abs and neg change, after any widening.
  Word clear = 0;
  Word flip = 0;
  std::uint64_t value = 0;  ///< Of a constant.

  bool present() const { return kind != Kind::none; }
  bool is_vector() const { return kind == Kind::vector; }
  bool is_scalar() const { return kind == Kind::scalar; }
  bool is_modified() const { return bits != 32 || (clear | flip) != 0; }
};

/// The lanes of each source of a vector operation.
struct Sources {
  std::array<const Word*, 4> lanes{};
  Word immediate = 0;
};

/// Where a Compute puts a result that is one bit a lane, as all ones or zero.
inline constexpr int flags_at = 2 * max_lanes;

using Compute = void (*)(const Sources& in, Word* out, int lanes);
using ScalarCompute = std::uint64_t (*)(std::uint64_t a, std::uint64_t b, Word& scc);
/// The new value in memory.
using AtomicCompute = std::uint64_t (*)(std::uint64_t old, std::uint64_t a, std::uint64_t b);

/// Which lane each lane reads, in DPP and its like.
struct Route {
  static constexpr std::int8_t nowhere = -1;
  static constexpr std::int8_t past_the_end = -2;

  std::array<std::int8_t, max_lanes> from{};
  LaneSet enabled = ~LaneSet{0};
  bool fetches_inactive = false;
  bool zero_fills = false;  ///< Otherwise a lane that has no source is not written.
};

/// What happens to the result of a vector operation.
struct Output {
  enum class Rest : std::uint8_t { preserved, zeroed, sign_extended };

  Rest rest = Rest::preserved;  ///< Of a register that is written in part.
  bool clamps = false;
  float scale = 1;
};

/// The shape of an access to memory.
struct Transfer {
  std::uint8_t bytes = 0;    ///< For each lane and address.
  std::uint8_t padding = 0;  ///< See padding.h.
  bool sign_extends = false;
  bool strong = false;
  bool compares = false;             ///< A compare-and-swap.
  bool paired = false;               ///< Two addresses in LDS, at `offset` and `second_offset`.
  bool to_lds = false;               ///< It loads into the LDS, at M0, and into no register.
  std::uint8_t transposed_bits = 0;  ///< Of an element, if it transposes what it loads.
  bool has_index = false;
  bool has_offset = false;
  std::int32_t offset = 0;
  std::int32_t second_offset = 0;
};

/// One step of a wave. Most machine instructions are one step; a packed or dual one is several.
struct Instruction {
  using Handler = void (*)(Wave& wave, const Instruction& instruction);

  Handler run = nullptr;
  Site site = 0;
  Word immediate = 0;
  Compute compute = nullptr;
  Compute compute_in_ieee_mode = nullptr;  ///< Where that differs.
  std::array<Operand, 2> results;
  std::array<Operand, 4> sources;
  Output output;
  bool routed = false;   ///< Whether the first source goes through `route`.
  bool loads = false;    ///< Whether its result arrives later.
  bool selects = false;  ///< Whether the third source chooses between the first two.
  bool falls_through = true;
  Transfer transfer;
  ScalarCompute scalar_compute = nullptr;
  AtomicCompute atomic_compute = nullptr;
  const Instruction* target = nullptr;  ///< Of a branch.
  Route route;
  MatrixUnit matrix;
};

}  // namespace warpfold::codegen::emulator::amdgcn
