// What HIP 6 adds: device properties in a new layout.
#include "tests/standin/gpu/gpu.h"

extern "C" int hipGetDevicePropertiesR0600(void* properties, int device) {
  standin::write_hip_properties(properties, device, 1472, 1160);
  return 0;
}
