// The real OpenCL loader, except that every device describes itself as an Arc A770.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <CL/cl_ext.h>
#include <dlfcn.h>

#include <array>
#include <cstring>

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info what, size_t room, void* value,
                       size_t* size) {
  const auto answer = [&](const auto& fact) {
    if (size != nullptr) *size = sizeof(fact);
    if (value == nullptr) return CL_SUCCESS;
    if (room < sizeof(fact)) return CL_INVALID_VALUE;
    std::memcpy(value, &fact, sizeof(fact));
    return CL_SUCCESS;
  };
  if (what == CL_DEVICE_TYPE) return answer(cl_device_type{CL_DEVICE_TYPE_GPU});
  if (what == CL_DEVICE_ID_INTEL) return answer(cl_uint{0x56a0});
  if (what == CL_DEVICE_DOUBLE_FP_CONFIG) return answer(cl_device_fp_config{0});
  if (what == CL_DEVICE_SUB_GROUP_SIZES_INTEL) return answer(std::array<size_t, 3>{8, 16, 32});
  const auto real =
      reinterpret_cast<decltype(&clGetDeviceInfo)>(dlsym(RTLD_NEXT, "clGetDeviceInfo"));
  return real(device, what, room, value, size);
}
