// Devices and types as DLPack writes them. Each throws InputError for one that the other side
// lacks.
#pragma once

#include "warpfold/runtime.h"

namespace warpfold::runtime {

Device device_from(const DLDevice& device);
DLDevice dlpack_device(Device device);
DLDataType dlpack_type(DType type);

}  // namespace warpfold::runtime
