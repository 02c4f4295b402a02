// The real OpenCL loader, except that every device describes itself as an Arc A770 that
// allocates at most 1 MiB unless asked for more, and that crashes if a queue is released after
// it has shut down.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <CL/cl_ext.h>
#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <cstring>

namespace {

constexpr cl_ulong usual_limit = 1 << 20;
decltype(&clDeviceMemAllocINTEL) real_allocate = nullptr;

void* allocate(cl_context context, cl_device_id device, const cl_mem_properties_intel* properties,
               size_t bytes, cl_uint alignment, cl_int* status) {
  const bool unrestricted =
      properties != nullptr && properties[0] == 0x10001 && properties[1] == 1 << 23;
  if (bytes <= usual_limit || unrestricted)
    return real_allocate(context, device, nullptr, bytes, alignment, status);
  *status = CL_INVALID_BUFFER_SIZE;
  return nullptr;
}

bool shut_down = false;
[[maybe_unused]] const int shutdown_registered = std::atexit([] { shut_down = true; });

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

void* clGetExtensionFunctionAddressForPlatform(cl_platform_id platform, const char* name) {
  void* const found = real<decltype(clGetExtensionFunctionAddressForPlatform)>(
      "clGetExtensionFunctionAddressForPlatform")(platform, name);
  if (std::strcmp(name, "clDeviceMemAllocINTEL") != 0) return found;
  real_allocate = reinterpret_cast<decltype(real_allocate)>(found);
  return reinterpret_cast<void*>(&allocate);
}

cl_int clReleaseCommandQueue(cl_command_queue queue) {
  if (shut_down) std::abort();
  return real<decltype(clReleaseCommandQueue)>("clReleaseCommandQueue")(queue);
}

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
  if (what == CL_DEVICE_MAX_MEM_ALLOC_SIZE) return answer(usual_limit);
  if (what == CL_DEVICE_DOUBLE_FP_CONFIG) return answer(cl_device_fp_config{0});
  if (what == CL_DEVICE_SUB_GROUP_SIZES_INTEL) return answer(std::array<size_t, 3>{8, 16, 32});
  return real<decltype(clGetDeviceInfo)>("clGetDeviceInfo")(device, what, room, value, size);
}
