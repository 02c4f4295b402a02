// Devices, types and tensors as DLPack writes them. Each function throws InputError for one that
// the other side lacks.
#pragma once

#include "warpfold/dlpack.h"

namespace warpfold::runtime {

Device device_from(const DLDevice& device);
DLDevice dlpack_device(Device device);
DLDataType dlpack_type(DType type);

/// As from_dlpack, but the deleter is called as soon as the last view is dropped. The caller makes
/// sure that no queued work still needs the memory.
Array borrow_dlpack(DLManagedTensor* tensor);
Array borrow_dlpack(DLManagedTensorVersioned* tensor);

}  // namespace warpfold::runtime
