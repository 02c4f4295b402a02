// The entry points of a CUDA 12.0 driver. The header gives each its versioned name and its type.
#include <cuda.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include "codegen/emulator/tensor_map.h"
#include "tests/runtime/standin/gpu/gpu.h"
#include "warpfold/error.h"

// Newer toolkits ask for a second version, which that driver lacks.
#undef cuEventElapsedTime

using namespace standin;

namespace {

constexpr Vendor nvidia = Vendor::nvidia;

struct Code {
  CUresult result;
  const char* name;
};
#define CODE(result) \
  Code { result, #result }
/// In the order of Status.
constexpr std::array codes{
    CODE(CUDA_ERROR_INVALID_VALUE),   CODE(CUDA_ERROR_INVALID_CONTEXT),
    CODE(CUDA_ERROR_INVALID_HANDLE),  CODE(CUDA_ERROR_OUT_OF_MEMORY),
    CODE(CUDA_ERROR_NOT_FOUND),       CODE(CUDA_ERROR_NO_BINARY_FOR_GPU),
    CODE(CUDA_ERROR_NO_DEVICE),       CODE(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH),
    CODE(CUDA_ERROR_ILLEGAL_ADDRESS), CODE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
    CODE(CUDA_ERROR_NOT_READY),       CODE(CUDA_ERROR_INVALID_IMAGE)};

bool initialized = false;

CUresult result_of(std::optional<Status> status) {
  return status ? codes.at(static_cast<int>(*status)).result : CUDA_SUCCESS;
}

CUresult call(const std::function<void()>& body, bool may_fail = true) {
  return initialized ? result_of(enter(body, may_fail)) : CUDA_ERROR_NOT_INITIALIZED;
}
CUresult release(const std::function<void()>& body) { return call(body, false); }

// A device's handle need not be its ordinal.
constexpr CUdevice first_device = 100;
CUcontext handle_of(int context) { return reinterpret_cast<CUcontext>(context + std::intptr_t{1}); }
int context_of(CUcontext handle) {
  const int context = reinterpret_cast<std::intptr_t>(handle) - 1;
  device_of(context);
  return context;
}

int attribute(CUdevice_attribute which, const Chip& chip) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return std::stoi(chip.arch.substr(3)) / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return std::stoi(chip.arch.substr(3)) % 10;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return chip.warp_size;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return chip.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    default: throw Status::invalid_value;
  }
}

}  // namespace

extern "C" {

CUresult cuGetErrorName(CUresult result, const char** name) {
  *name = nullptr;
  for (const Code& code : codes) {
    if (code.result == result) *name = code.name;
  }
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// STANDIN_CUDA_VERSION makes it another, such as 12040 for 12.4.
CUresult cuDriverGetVersion(int* version) {
  const char* chosen = std::getenv("STANDIN_CUDA_VERSION");
  *version = chosen != nullptr ? std::stoi(chosen) : CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  return result_of(enter([&] { require(initialized = flags == 0); }, true));
}

CUresult cuDeviceGetCount(int* count) {
  return call([&] { *count = device_count(nvidia); });
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call([&] { *device = first_device + ordinal; });
}
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return call(
      [&] { std::snprintf(name, size, "%s", chip(nvidia, device - first_device).name.c_str()); });
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return call([&] { *value = attribute(which, chip(nvidia, device - first_device)); });
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call([&] { *context = handle_of(primary_context(nvidia, device - first_device)); });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return release([&] { *context = handle_of(current_context(nvidia)); });
}
CUresult cuCtxGetDevice(CUdevice* device) {
  return call([&] { *device = first_device + device_of(current_context(nvidia)); });
}
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return release([&] { *id = context_of(context); });
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return release([&] { context_stack(nvidia).push_back(context_of(context)); });
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  return release([&] {
    require(current_context(nvidia) >= 0, Status::invalid_context);
    *context = handle_of(current_context(nvidia));
    context_stack(nvidia).pop_back();
  });
}
CUresult cuCtxSynchronize() {
  return release([] { synchronize(nvidia); });
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return call([&] { *address = reinterpret_cast<CUdeviceptr>(allocate(nvidia, bytes, false)); });
}
CUresult cuMemFree(CUdeviceptr address) {
  return release([&] { free(nvidia, reinterpret_cast<void*>(address)); });
}
CUresult cuMemHostAlloc(void** data, std::size_t bytes, unsigned flags) {
  return call([&] {
    require((flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0);
    *data = allocate(nvidia, bytes, true);
  });
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return call([&] {
    copy(nvidia, reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes, stream);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call([&] {
    require(flags == CU_STREAM_NON_BLOCKING);
    *stream = static_cast<CUstream>(create_stream(nvidia));
  });
}
CUresult cuStreamDestroy(CUstream stream) {
  return release([&] { destroy_stream(nvidia, stream); });
}
CUresult cuStreamSynchronize(CUstream stream) {
  return release([&] { synchronize_stream(nvidia, stream); });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return call([&] {
    *status =
        capturing(nvidia, stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return call([&] { wait(nvidia, stream, event); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  begin_capture(stream);
  return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const Graph captured = end_capture(stream);
  if (!captured) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  *graph = reinterpret_cast<CUgraph>(new Graph(captured));
  return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return call([&] {
    *runnable = reinterpret_cast<CUgraphExec>(new Graph(*reinterpret_cast<Graph*>(graph)));
  });
}
CUresult cuGraphLaunch(CUgraphExec runnable, CUstream /*stream*/) {
  (*reinterpret_cast<Graph*>(runnable))();
  return CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec runnable) {
  return release([&] { delete reinterpret_cast<Graph*>(runnable); });
}
CUresult cuGraphDestroy(CUgraph graph) {
  return release([&] { delete reinterpret_cast<Graph*>(graph); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return call([&] { *event = static_cast<CUevent>(create_event(nvidia)); });
}
CUresult cuEventDestroy(CUevent event) {
  return release([&] { destroy_event(nvidia, event); });
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call([&] { record(nvidia, event, stream); });
}
CUresult cuEventQuery(CUevent event) {
  return call([&] { query_event(nvidia, event); });
}
CUresult cuEventSynchronize(CUevent event) {
  return release([&] { synchronize_event(nvidia, event); });
}
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call([&] { *milliseconds = elapsed(nvidia, start, end); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call([&] { *module = static_cast<CUmodule>(load_module(nvidia, image)); });
}
CUresult cuModuleUnload(CUmodule module) {
  return release([&] { unload_module(nvidia, module); });
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
  return call([&] { *function = static_cast<CUfunction>(get_function(nvidia, module, symbol)); });
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  return call([&] {
    require(which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    *value = max_threads(nvidia, function);
  });
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  return call([&] {
    require(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    allow_shared(nvidia, function, value);
  });
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill fill) {
  return call([&] {
    const std::map<CUtensorMapDataType, int> sizes{{CU_TENSOR_MAP_DATA_TYPE_UINT8, 1},
                                                   {CU_TENSOR_MAP_DATA_TYPE_UINT16, 2},
                                                   {CU_TENSOR_MAP_DATA_TYPE_UINT32, 4},
                                                   {CU_TENSOR_MAP_DATA_TYPE_UINT64, 8}};
    const std::map<CUtensorMapSwizzle, int> rows{{CU_TENSOR_MAP_SWIZZLE_NONE, 0},
                                                 {CU_TENSOR_MAP_SWIZZLE_32B, 32},
                                                 {CU_TENSOR_MAP_SWIZZLE_64B, 64},
                                                 {CU_TENSOR_MAP_SWIZZLE_128B, 128}};
    require(reinterpret_cast<std::uintptr_t>(map) % 64 == 0 && rank >= 1 && rank <= 5);
    require(sizes.contains(type) && rows.contains(swizzle) &&
            std::all_of(steps, steps + rank, [](auto n) { return n == 1; }));
    require(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
            fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    warpfold::runtime::TensorMapValues tensor{.address = reinterpret_cast<std::uintptr_t>(address),
                                              .rank = static_cast<int>(rank),
                                              .element_bytes = sizes.at(type),
                                              .swizzle_bytes = rows.at(swizzle)};
    std::copy_n(shape, rank, tensor.shape.begin());
    std::copy_n(strides, rank - 1, tensor.strides.begin());
    std::copy_n(box, rank, tensor.box.begin());
    try {
      std::memcpy(map, warpfold::codegen::emulator::encode_map(tensor).data(), sizeof *map);
    } catch (const warpfold::InputError&) {
      require(false);
    }
  });
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  return call([&] {
    require(extra == nullptr);
    launch(nvidia, {function,
                    {grid_x, grid_y, grid_z},
                    {block_x, block_y, block_z},
                    shared_bytes,
                    stream,
                    parameters});
  });
}

}  // extern "C"
