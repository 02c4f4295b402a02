// The chips' own instructions, as their vendors document them. Nothing here is shared with the
// intrinsic rules, so that a mistake in a rule cannot cancel itself out.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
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
  Operands operands{};

  /// That lane's operand, or poison if it takes no part.
  virtual std::uint32_t read(int lane, int operand) = 0;
  /// For a source past either end of the warp. Each chip gives a `value` of its own, which no
  /// portable kernel may use, so when checking this gives poison.
  virtual std::uint32_t past_the_end(std::uint32_t value) = 0;

 protected:
  ~Lane() = default;
};

/// The three vectors of a matrix instruction, each from a multiple of 8 words. The result replaces
/// the last.
using MatrixOperands = std::array<std::uint32_t, 24>;

struct Intrinsic {
  enum class Kind : std::uint8_t {
    function,  ///< Concerns one thread alone.
    exchange,  ///< Among a warp, on 32-bit operands.
    product,   ///< Of matrices that a whole warp holds.
    barrier,   ///< Orders what its operand says.
  };

  Kind kind = Kind::function;
  /// Has the C signature of the call that it stands in for.
  void (*function)() = nullptr;
  std::uint32_t (*exchange)(Lane&) = nullptr;
  std::function<void(std::span<MatrixOperands* const> lanes)> product;
};

template <class Function>
Intrinsic function(Function lambda) {
  return {.kind = Intrinsic::Kind::function, .function = reinterpret_cast<void (*)()>(+lambda)};
}

inline Intrinsic exchange(std::uint32_t (*body)(Lane&)) {
  return {.kind = Intrinsic::Kind::exchange, .exchange = body};
}

/// By LLVM name.
using Intrinsics = std::map<std::string, Intrinsic, std::less<>>;
Intrinsics opencl_intrinsics();

/// Also knows LLVM's generic intrinsics on scalar floats. Null if unknown.
const Intrinsic* find_intrinsic(std::string_view name);

/// Where the running thread is.
int running_thread();
std::int64_t running_block();

}  // namespace warpfold::codegen::emulator::spirv
