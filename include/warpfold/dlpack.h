// Passing arrays to and from other libraries with no copy.
#pragma once

#include <cstdint>
#include <optional>

#include "warpfold/runtime.h"

// What DLPack 1.0 added, for systems whose header is older.
#ifndef DLPACK_MAJOR_VERSION
struct DLPackVersion {
  std::uint32_t major;
  std::uint32_t minor;
};

struct DLManagedTensorVersioned {
  DLPackVersion version;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned* self);
  std::uint64_t flags;
  DLTensor dl_tensor;
};
#endif

namespace warpfold {

/// Takes the tensor over, even if it then throws. Its deleter is called once: after the last view
/// of the array is dropped and the work queued on its device has ended.
Array from_dlpack(DLManagedTensor* tensor);
Array from_dlpack(DLManagedTensorVersioned* tensor);

/// The code to give a producer, so that `stream` waits for its work. None for the CPU.
std::optional<std::int64_t> dlpack_stream_code(Device device, const Stream& stream = {});

struct Handover {
  /// Where the work on the array is queued.
  Stream producer;
  /// The code of the stream that must wait for that work, as in Python's `__dlpack__`. None is the
  /// default stream, and -1 asks for no wait.
  std::optional<std::int64_t> consumer;
};

/// The array's memory lives until the consumer calls the deleter. The host does not wait.
DLManagedTensor* to_dlpack(const Array& array, const Handover& handover = {});
DLManagedTensorVersioned* to_dlpack_versioned(const Array& array, const Handover& handover = {});

}  // namespace warpfold
