// What HIP 6 adds: device properties in a new layout.
#include "tests/runtime/standin/gpu/gpu.h"

// Named as in the headers of HIP 6, which need not be installed.
enum hipError_t { hipSuccess };
struct hipDeviceProp_tR0600;

extern "C" hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
  standin::write_hip_properties(properties, device, 1472, 1160);
  return hipSuccess;
}
