// The entry points of a HIP 5 runtime.
#include <hip/hip_runtime_api.h>

#include <cstddef>

#include "tests/runtime/standin/gpu/gpu.h"

// From HIP 6 on, the header means the newer function by this name.
#undef hipGetDeviceProperties

using namespace standin;

namespace {

constexpr Vendor amd = Vendor::amd;

struct Code {
  hipError_t result;
  const char* name;
};
#define CODE(result) \
  Code { result, #result }
/// In the order of Status.
constexpr std::array codes{CODE(hipErrorInvalidValue),   CODE(hipErrorInvalidContext),
                           CODE(hipErrorInvalidHandle),  CODE(hipErrorOutOfMemory),
                           CODE(hipErrorNotFound),       CODE(hipErrorNoBinaryForGpu),
                           CODE(hipErrorNoDevice),       CODE(hipErrorInsufficientDriver),
                           CODE(hipErrorIllegalAddress), CODE(hipErrorStreamCaptureUnsupported),
                           CODE(hipErrorNotReady),       CODE(hipErrorInvalidImage)};

hipError_t call(const std::function<void()>& body, bool may_fail = true) {
  const std::optional<Status> status = enter(body, may_fail);
  return status ? codes.at(static_cast<int>(*status)).result : hipSuccess;
}
hipError_t release(const std::function<void()>& body) { return call(body, false); }

}  // namespace

extern "C" {

const char* hipGetErrorName(hipError_t result) {
  for (const Code& code : codes) {
    if (code.result == result) return code.name;
  }
  return "hipErrorUnknown";
}

hipError_t hipGetDeviceCount(int* count) {
  return call([&] { *count = device_count(amd); });
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
#if HIP_VERSION_MAJOR == 5
  static_assert(sizeof(hipDeviceProp_t) == 792 && offsetof(hipDeviceProp_t, gcnArchName) == 396);
#endif
  return call([&] { write_hip_properties(properties, device, 792, 396); });
}
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device) {
  return call([&] {
    require(which == hipDeviceAttributeWarpSize || which == hipDeviceAttributeMultiprocessorCount);
    *value = which == hipDeviceAttributeWarpSize ? chip(amd, device).warp_size
                                                 : chip(amd, device).multiprocessors;
  });
}
hipError_t hipGetDevice(int* device) {
  return release([&] { *device = device_of(current_context(amd)); });
}
hipError_t hipSetDevice(int device) {
  return release([&] {
    require(device >= 0 && device < devices);
    context_stack(amd).back() = primary_context(amd, device);
  });
}
hipError_t hipDeviceSynchronize() {
  return release([] { synchronize(amd); });
}

hipError_t hipMalloc(void** data, std::size_t bytes) {
  return call([&] { *data = allocate(amd, bytes, false); });
}
hipError_t hipHostMalloc(void** data, std::size_t bytes, unsigned flags) {
  return call([&] {
    require((flags & hipHostMallocMapped) != 0);
    *data = allocate(amd, bytes, true);
  });
}
hipError_t hipFree(void* data) {
  return release([&] {
    synchronize(amd);
    free(amd, data);
  });
}
hipError_t hipMemcpyAsync(void* to, const void* from, std::size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  return call([&] {
    require(kind == hipMemcpyDefault);
    copy(amd, to, from, bytes, stream);
  });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return call([&] {
    require(flags == hipStreamNonBlocking);
    *stream = static_cast<hipStream_t>(create_stream(amd));
  });
}
hipError_t hipStreamDestroy(hipStream_t stream) {
  return release([&] { destroy_stream(amd, stream); });
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
  return release([&] { synchronize_stream(amd, stream); });
}
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return call([&] {
    *status = capturing(amd, stream) ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  });
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned /*flags*/) {
  return call([&] { wait(amd, stream, event); });
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode /*mode*/) {
  begin_capture(stream);
  return hipSuccess;
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  const Graph captured = end_capture(stream);
  if (!captured) return hipErrorStreamCaptureInvalidated;
  *graph = reinterpret_cast<hipGraph_t>(new Graph(captured));
  return hipSuccess;
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* runnable, hipGraph_t graph,
                                        unsigned long long /*flags*/) {
  return call([&] {
    *runnable = reinterpret_cast<hipGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  });
}
hipError_t hipGraphLaunch(hipGraphExec_t runnable, hipStream_t /*stream*/) {
  (*reinterpret_cast<Graph*>(runnable))();
  return hipSuccess;
}
hipError_t hipGraphExecDestroy(hipGraphExec_t runnable) {
  return release([&] { delete reinterpret_cast<Graph*>(runnable); });
}
hipError_t hipGraphDestroy(hipGraph_t graph) {
  return release([&] { delete reinterpret_cast<Graph*>(graph); });
}

hipError_t hipEventCreate(hipEvent_t* event) {
  return call([&] { *event = static_cast<hipEvent_t>(create_event(amd)); });
}
hipError_t hipEventDestroy(hipEvent_t event) {
  return release([&] { destroy_event(amd, event); });
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return call([&] { record(amd, event, stream); });
}
hipError_t hipEventQuery(hipEvent_t event) {
  return call([&] { query_event(amd, event); });
}
hipError_t hipEventSynchronize(hipEvent_t event) {
  return release([&] { synchronize_event(amd, event); });
}
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  return call([&] { *milliseconds = elapsed(amd, start, end); });
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return call([&] { *module = static_cast<hipModule_t>(load_module(amd, image)); });
}
hipError_t hipModuleUnload(hipModule_t module) {
  return release([&] { unload_module(amd, module); });
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* symbol) {
  return call([&] { *function = static_cast<hipFunction_t>(get_function(amd, module, symbol)); });
}
hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute which, hipFunction_t function) {
  return call([&] {
    require(which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    *value = max_threads(amd, function);
  });
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  return call([&] {
    LaunchRequest request{
        function,  {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream,
        parameters};
    if (extra != nullptr) {
      require(extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER &&
              extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE && extra[4] == HIP_LAUNCH_PARAM_END);
      request.packed = extra[1];
      request.packed_bytes = *static_cast<std::size_t*>(extra[3]);
    }
    launch(amd, request);
  });
}

}  // extern "C"
