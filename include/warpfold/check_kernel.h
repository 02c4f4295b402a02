// The checker, for kernels that other compilers made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "warpfold/check.h"

namespace warpfold {

/// What one parameter of a kernel gets.
struct KernelArgument {
  /// A pointer to the first element of an array on the CPU, which the kernel may update in place.
  KernelArgument(Array pointee, std::string label = "")
      : array(std::move(pointee)), name(std::move(label)) {}
  KernelArgument(std::nullptr_t) : bytes(sizeof(std::uint64_t)) {}
  /// A value, whose type must have the parameter's size.
  template <class T>
    requires std::is_arithmetic_v<T>
  KernelArgument(T value) : KernelArgument(std::as_bytes(std::span(&value, 1))) {}
  /// Any other value, such as a half or a struct.
  explicit KernelArgument(std::span<const std::byte> value) : bytes(value.begin(), value.end()) {}

  std::optional<Array> array;
  std::string name;  ///< For reports. Without one, the third argument is "arg2".
  std::vector<std::byte> bytes;
  /// Makes it a fault to read an element of the array before it is written.
  bool uninitialized = false;
  /// If not empty, the parameter is an NVIDIA tensor map of the array, for tiles of this shape.
  std::vector<int> box;
  int swizzle_bytes = 0;  ///< Of that map: 0, 32, 64 or 128.
};

struct KernelCheckOptions {
  std::int64_t shared_bytes = 0;  ///< Dynamic shared memory.
  /// Of the kernel, if the code holds several: its symbol, or its name in C++.
  std::string name;
  std::uint64_t seed = 0;  ///< Chooses the order of warps, and what undefined values read as.
  std::int64_t loop_limit = CheckOptions().loop_limit;
};

/// Runs PTX text or an AMD code object in the emulator, and reports the faults in its use of memory
/// and synchronisation. `grid` and `block` have up to three sizes. Throws InputError for code that
/// is damaged, is not for `target`, or does not take these arguments, and Error, naming it, for an
/// instruction that is not emulated.
CheckReport check_kernel(std::string_view code, const Target& target,
                         const std::vector<std::int64_t>& grid,
                         const std::vector<std::int64_t>& block,
                         const std::vector<KernelArgument>& arguments,
                         const KernelCheckOptions& options = {});

/// The same, for the chip that the code names. It needs no back end for that chip.
CheckReport check_kernel(std::string_view code, const std::vector<std::int64_t>& grid,
                         const std::vector<std::int64_t>& block,
                         const std::vector<KernelArgument>& arguments,
                         const KernelCheckOptions& options = {});

}  // namespace warpfold
