// Copies a model's input into row-major, aligned memory, which is all that its kernels take.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "runtime/containers.h"
#include "warpfold/runtime.h"

namespace warpfold::runtime {

class InputPacker {
 public:
  /// Gives a kernel that copies any view of this type and rank into a row-major array, if it can.
  using Source = std::function<std::optional<Kernel>(DType type, std::size_t rank)>;

  explicit InputPacker(Source source) : source_(std::move(source)) {}

  /// Queues the copy to `to`, on the input's device. Only a conjugated view, or one that there is
  /// no kernel for, goes through the host and waits.
  void pack(std::string_view name, const Array& input, void* to, const RunOptions& options);

 private:
  struct Known {
    DType type;
    std::size_t rank;
    std::optional<Kernel> kernel;
  };

  const std::optional<Kernel>& kernel_for(DType type, std::size_t rank);

  Source source_;
  GrowingList<Known> known_;
};

}  // namespace warpfold::runtime
