// What HIP 6 adds: device properties in a new layout.
#include <hip/hip_runtime_api.h>

#include "tests/standin/gpu/gpu.h"

struct hipDeviceProp_tR0600;

extern "C" hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
  standin::write_hip_properties(properties, device, 1472, 1160);
  return hipSuccess;
}
