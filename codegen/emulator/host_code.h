// A device module, moved to the host. This header includes none of LLVM's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "codegen/emulator/intrinsics.h"

namespace warpfold::codegen::emulator {

// A pointer to global or shared memory holds the number of its buffer above an offset, so an access
// is held to that buffer's bounds however far it strays. The host's own addresses have number 0.

constexpr int offset_bits = 48;
constexpr std::uint64_t pointer_to(std::uint64_t buffer) {
  return (2 * buffer + 1) << (offset_bits - 1);
}
constexpr std::size_t buffer_of(std::uint64_t pointer) { return pointer >> offset_bits; }

/// An instruction that calls one of the hooks below.
struct Site {
  int statement = 0;  ///< 0 if the optimiser dropped it.

  bool writes = false;
  int bytes = 0;
  int alignment = 1;
  /// A load that the optimiser may have moved out of a branch, because it cannot fault.
  bool speculative = false;

  const Intrinsic* intrinsic = nullptr;
  bool orders_shared = false;
  bool orders_global = false;
};

struct SharedArray {
  std::string symbol;
  std::int64_t bytes = 0;
  int alignment = 1;
};

struct HostCode {
  /// Each runs one thread, on the pointers and then the words of its ir::Signature.
  std::vector<void (*)(const std::uint64_t* arguments)> kernels;
  std::vector<Site> sites;
  std::vector<SharedArray> shared;  ///< Buffers number 1 and up.
  std::size_t stack_bytes = 0;      ///< A bound for one thread, without the hooks' own frames.
  std::shared_ptr<void> owner;
};

/// Throws Error, naming it, for an intrinsic or an instruction that is not emulated.
HostCode move_to_host(const std::string& bitcode, const std::vector<std::string>& kernels);

/// What the code calls. They act on the running thread.
namespace hooks {

/// Where a load or a store is to go.
void* access(std::uint32_t site, std::uint64_t pointer) noexcept;
/// A barrier or an exchange.
std::uint32_t wait(std::uint32_t site, std::uint32_t a, std::uint32_t b, std::uint32_t c,
                   std::uint32_t d, std::uint32_t e, std::uint32_t f) noexcept;
void iterate(std::uint32_t site) noexcept;
/// Never comes back.
void trap(std::uint32_t site) noexcept;
std::uint64_t poison() noexcept;

}  // namespace hooks
}  // namespace warpfold::codegen::emulator
