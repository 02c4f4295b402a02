// The chips' own instructions, as their vendors document them. Nothing here is shared with the
// intrinsic rules, so that a mistake in a rule cannot cancel itself out.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "codegen/emulator/floats.h"

namespace warpfold::codegen::emulator::spirv {

using Operands = std::array<std::uint32_t, 6>;

/// One lane's view of a cross-lane operation, once the whole warp has arrived.
class Lane {
 public:
  int index = 0;
  int warp_size = 0;
  std::string_view arch;
  Operands operands{};

  /// Whether `lane` takes part.
  virtual bool active(int lane) const = 0;
  /// That lane's operand, or poison if it takes no part.
  virtual std::uint32_t read(int lane, int operand) = 0;
  /// For a source past either end of the warp. Each chip gives a `value` of its own, which no
  /// portable kernel may use, so when checking this gives poison.
  virtual std::uint32_t past_the_end(std::uint32_t value) = 0;
  /// Throws Error, naming the chip and `what`, unless the chip has it.
  void require(bool present, std::string_view what) const;

 protected:
  ~Lane() = default;
};

struct Intrinsic {
  enum class Kind : std::uint8_t {
    function,        ///< Concerns one thread alone.
    exchange,        ///< Among a warp, on 32-bit operands.
    hint,            ///< Has no effect.
    barrier,         ///< Orders all memory.
    opencl_barrier,  ///< Orders what its operand says.
  };

  Kind kind = Kind::hint;
  /// Has the C signature of the call that it stands in for.
  void (*function)() = nullptr;
  std::uint32_t (*exchange)(Lane&) = nullptr;
  int mask_operand = -1;  ///< The one that lists the lanes taking part. Without it, all must.
};

template <class Function>
Intrinsic function(Function lambda) {
  return {.kind = Intrinsic::Kind::function, .function = reinterpret_cast<void (*)()>(+lambda)};
}

inline Intrinsic exchange(std::uint32_t (*body)(Lane&), int mask_operand = -1) {
  return {.kind = Intrinsic::Kind::exchange, .exchange = body, .mask_operand = mask_operand};
}

/// By LLVM name, or for inline PTX by its opcodes. An exchange has no type suffix.
using Intrinsics = std::map<std::string, Intrinsic, std::less<>>;
Intrinsics ptx_intrinsics();
Intrinsics opencl_intrinsics();

/// Also knows LLVM's generic intrinsics on scalar floats. Null if unknown.
const Intrinsic* find_intrinsic(std::string_view name);

/// Where the running thread is.
int running_thread();
std::int64_t running_block();

}  // namespace warpfold::codegen::emulator::spirv
