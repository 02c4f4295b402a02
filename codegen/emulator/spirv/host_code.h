// A device module, moved to the host. This header includes none of LLVM's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "codegen/emulator/image.h"
#include "codegen/emulator/spirv/intrinsics.h"

namespace warpfold::codegen::emulator::spirv {

/// A pointer to shared memory is this plus its address there.
constexpr std::uint64_t shared_window = std::uint64_t{1} << 48;

/// An instruction that calls one of the hooks below.
struct Hooked {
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

struct HostCode {
  /// Each runs one thread, on the pointers and then the words of its ir::Signature.
  std::vector<void (*)(const std::uint64_t* arguments)> kernels;
  std::vector<Hooked> sites;
  std::vector<int> parameters;      ///< How many each kernel has.
  std::vector<SharedArray> shared;  ///< Of all the kernels.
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
void multiply(std::uint32_t site, MatrixOperands* operands) noexcept;
void iterate(std::uint32_t site) noexcept;
/// Never comes back.
void trap(std::uint32_t site) noexcept;
std::uint64_t poison() noexcept;

}  // namespace hooks
}  // namespace warpfold::codegen::emulator::spirv
