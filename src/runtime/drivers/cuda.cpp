// NVIDIA GPUs, through the CUDA driver API of version 12.0 or later.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>

#include "runtime/containers.h"
#include "runtime/driver.h"
#include "runtime/library.h"
#include "runtime/process_exit.h"

namespace warpfold::runtime {
namespace {

/// The version of CUDA that made a binary, as the driver counts: 13000 for 13.0. NVRTC signs its
/// PTX, and from CUDA 13 the assembler signs its cubins. Without a signature it is 0.
int toolkit_version(const std::string& binary) {
  constexpr std::string_view signature = "Cuda compilation tools, release ";
  const std::size_t at = binary.find(signature);
  if (at == std::string::npos) return 0;
  char* rest = nullptr;
  const long major = std::strtol(&binary[at + signature.size()], &rest, 10);
  const long minor = *rest == '.' ? std::strtol(rest + 1, nullptr, 10) : 0;
  return static_cast<int>(major % 1000 * 1000 + minor % 100 * 10);
}

/// Names and types are pinned to a version. The header's own macros follow the toolkit, and may
/// name functions that an older driver lacks.
struct Api {
  Library library{"the CUDA driver",
                  "WARPFOLD_CUDA_DRIVER",
                  {"libcuda.so.1"},
                  "Use a machine with an NVIDIA GPU and install NVIDIA's driver: 580 or later for "
                  "code from CUDA 13, or 525 for CUDA 12"};
  PFN_cuGetErrorName_v6000 error_name = library["cuGetErrorName"];
  PFN_cuDriverGetVersion_v2020 driver_version = library["cuDriverGetVersion"];
  PFN_cuInit_v2000 init = library["cuInit"];
  PFN_cuDeviceGetCount_v2000 device_count = library["cuDeviceGetCount"];
  PFN_cuDeviceGet_v2000 device_get = library["cuDeviceGet"];
  PFN_cuDeviceGetName_v2000 device_name = library["cuDeviceGetName"];
  PFN_cuDeviceGetAttribute_v2000 device_attribute = library["cuDeviceGetAttribute"];
  PFN_cuDevicePrimaryCtxRetain_v7000 retain_primary = library["cuDevicePrimaryCtxRetain"];
  PFN_cuCtxGetCurrent_v4000 current_context = library["cuCtxGetCurrent"];
  PFN_cuCtxGetDevice_v2000 current_device = library["cuCtxGetDevice"];
  PFN_cuCtxGetId_v12000 context_id = library["cuCtxGetId"];
  PFN_cuCtxPushCurrent_v4000 push_context = library["cuCtxPushCurrent_v2"];
  PFN_cuCtxPopCurrent_v4000 pop_context = library["cuCtxPopCurrent_v2"];
  PFN_cuCtxSynchronize_v2000 synchronize = library["cuCtxSynchronize"];
  PFN_cuMemAlloc_v3020 allocate = library["cuMemAlloc_v2"];
  PFN_cuMemFree_v3020 free = library["cuMemFree_v2"];
  PFN_cuMemHostAlloc_v2020 allocate_host = library["cuMemHostAlloc"];
  PFN_cuMemcpyAsync_v4000 copy = library["cuMemcpyAsync"];
  PFN_cuStreamCreate_v2000 create_stream = library["cuStreamCreate"];
  PFN_cuStreamDestroy_v4000 destroy_stream = library["cuStreamDestroy_v2"];
  PFN_cuStreamSynchronize_v2000 synchronize_stream = library["cuStreamSynchronize"];
  PFN_cuStreamIsCapturing_v10000 is_capturing = library["cuStreamIsCapturing"];
  PFN_cuStreamWaitEvent_v3020 wait_event = library["cuStreamWaitEvent"];
  PFN_cuEventCreate_v2000 create_event = library["cuEventCreate"];
  PFN_cuEventDestroy_v4000 destroy_event = library["cuEventDestroy_v2"];
  PFN_cuEventRecord_v2000 record_event = library["cuEventRecord"];
  PFN_cuEventQuery_v2000 query_event = library["cuEventQuery"];
  PFN_cuEventSynchronize_v2000 synchronize_event = library["cuEventSynchronize"];
  PFN_cuEventElapsedTime_v2000 elapsed_time = library["cuEventElapsedTime"];
  PFN_cuModuleLoadData_v2000 load_module = library["cuModuleLoadData"];
  PFN_cuModuleUnload_v2000 unload_module = library["cuModuleUnload"];
  PFN_cuModuleGetFunction_v2000 get_function = library["cuModuleGetFunction"];
  PFN_cuFuncGetAttribute_v2020 function_attribute = library["cuFuncGetAttribute"];
  PFN_cuFuncSetAttribute_v9000 set_function_attribute = library["cuFuncSetAttribute"];
  PFN_cuTensorMapEncodeTiled_v12000 encode_map = library["cuTensorMapEncodeTiled"];
  PFN_cuLaunchKernel_v4000 launch = library["cuLaunchKernel"];

  std::string name(CUresult result) const {
    const char* text = nullptr;
    if (error_name(result, &text) == CUDA_SUCCESS && text != nullptr) return text;
    return fmt::format("error {}", static_cast<int>(result));
  }

  void check(CUresult result, const DeviceInfo& device, std::string_view action) const {
    if (result == CUDA_SUCCESS) return;
    throw Error(fmt::format("cannot {} on {}: {}{}", action, device.device.name(), name(result),
                            remedy(result, device)));
  }

  static std::string remedy(CUresult result, const DeviceInfo& device) {
    switch (result) {
      case CUDA_ERROR_OUT_OF_MEMORY: return ". The device is out of memory";
      case CUDA_ERROR_NO_BINARY_FOR_GPU: return ". Compile for this device, " + device.arch;
      case CUDA_ERROR_INVALID_IMAGE:
      case CUDA_ERROR_INVALID_PTX:
      case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        return ". Compile for " + device.arch + ", with a toolkit no newer than the driver";
      case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: return ". Do this outside the graph's capture";
      case CUDA_ERROR_INVALID_HANDLE:
        return ". Streams and events must belong to the current context, and an event must be "
               "recorded before it is timed";
      default: return "";
    }
  }

  /// Throws if the driver is too old for the toolkit that made `binary`. It loads cubins from any
  /// toolkit of its own major version, but compiles PTX only from toolkits up to its own.
  void check_version(const std::string& binary, const DeviceInfo& device, bool as_ptx) const {
    int driver = 0;
    check(driver_version(&driver), device, "read the driver's version");
    const int toolkit = toolkit_version(binary);
    if (as_ptx ? toolkit <= driver : toolkit / 1000 <= driver / 1000) return;
    const auto text = [](int v) { return fmt::format("{}.{}", v / 1000, v % 1000 / 10); };
    throw Error(fmt::format(
        "cannot load a kernel on {0}: it was compiled with CUDA {1}, but the driver supports only "
        "CUDA {2}. Upgrade NVIDIA's driver to one for CUDA {1}, or compile for {3} with "
        "WARPFOLD_CUDA_ROOT set to a toolkit of CUDA {2} or earlier",
        device.device.name(), text(toolkit), text(driver), device.arch));
  }

  int attribute(CUdevice_attribute which, CUdevice handle, const DeviceInfo& device) const {
    int value = 0;
    check(device_attribute(&value, which, handle), device, "read an attribute");
    return value;
  }
};

class CudaContext final : public Context {
 public:
  CudaContext(const Api& api, const DeviceInfo& device, CUcontext handle, unsigned long long id,
              int max_blocks)
      : api_(api), device_(device), handle_(handle), id_(id), max_blocks_(max_blocks) {}

  unsigned long long id() const { return id_; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    CUdeviceptr address = 0;
    call(fmt::format("allocate {} bytes", bytes), api_.allocate, &address, bytes);
    return {reinterpret_cast<void*>(address),
            [this, address](void*) { release(api_.free, address, /*wait=*/true); }};
  }

  void* allocate_mapped(std::size_t bytes) override {
    // With unified addressing, which every 64-bit process has, one address serves both sides.
    void* data = nullptr;
    call("allocate host memory", api_.allocate_host, &data, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    return data;
  }

  void copy(void* to, const void* from, std::size_t bytes, void* stream) override {
    call("copy memory", api_.copy, reinterpret_cast<CUdeviceptr>(to),
         reinterpret_cast<CUdeviceptr>(from), bytes, static_cast<CUstream>(stream));
  }

  std::shared_ptr<void> create_stream() override {
    CUstream stream = nullptr;
    call("create a stream", api_.create_stream, &stream, CU_STREAM_NON_BLOCKING);
    return {stream, [this](CUstream handle) { release(api_.destroy_stream, handle); }};
  }

  void synchronize_stream(void* stream) override {
    call("finish a stream's work", api_.synchronize_stream, static_cast<CUstream>(stream));
  }

  void synchronize() override { call("finish the queued work", api_.synchronize); }

  bool capturing(void* stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    call("query a stream", api_.is_capturing, static_cast<CUstream>(stream), &status);
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  std::shared_ptr<void> create_event() override {
    CUevent event = nullptr;
    call("create an event", api_.create_event, &event, CU_EVENT_DEFAULT);
    return {event, [this](CUevent handle) { release(api_.destroy_event, handle); }};
  }

  void record(void* event, void* stream) override {
    call("record an event", api_.record_event, static_cast<CUevent>(event),
         static_cast<CUstream>(stream));
  }

  void wait(void* stream, void* event) override {
    call("wait for an event", api_.wait_event, static_cast<CUstream>(stream),
         static_cast<CUevent>(event), 0U);
  }

  bool passed(void* event) override {
    const CUresult result = inside([&] { return api_.query_event(static_cast<CUevent>(event)); });
    if (result != CUDA_ERROR_NOT_READY) api_.check(result, device_, "query an event");
    return result == CUDA_SUCCESS;
  }

  double milliseconds_between(void* start, void* end) override {
    for (void* event : {start, end}) {
      call("wait for an event", api_.synchronize_event, static_cast<CUevent>(event));
    }
    float milliseconds = 0;
    call("time two events", api_.elapsed_time, &milliseconds, static_cast<CUevent>(start),
         static_cast<CUevent>(end));
    return milliseconds;
  }

  std::unique_ptr<Module> load(const Code& code) override {
    return std::make_unique<CudaModule>(*this, code);
  }

 private:
  class CudaModule final : public Module {
   public:
    CudaModule(CudaContext& context, const Code& code) : context_(context) {
      const Api& api = context.api_;
      CUmodule module = nullptr;
      api.check_version(code.binary, context.device_, /*as_ptx=*/false);
      const CUresult loaded =
          context.inside([&] { return api.load_module(&module, code.binary.c_str()); });
      if (loaded == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        api.check_version(code.binary, context.device_, /*as_ptx=*/true);
      api.check(loaded, context.device_, "load a kernel");
      module_ = {module, [&context](CUmodule handle) {
                   context.release(context.api_.unload_module, handle, /*wait=*/true);
                 }};
      for (const Launch& launch : code.launches) {
        // Under lazy loading, this is the call that puts the function on the device.
        CUfunction function = nullptr;
        context.call("find kernel " + launch.symbol, api.get_function, &function, module,
                     launch.symbol.c_str());
        int limit = 0;
        context.call("query a kernel", api.function_attribute, &limit,
                     CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function);
        check_threads(launch, limit, context.device_.device);
        if (const std::int64_t bytes = launch.scratch_bytes.evaluate(nullptr); bytes > 0) {
          context.call(fmt::format("give a block {} bytes of shared memory", bytes),
                       api.set_function_attribute, function,
                       CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(bytes));
        }
        functions_.push_back(function);
      }
    }

    void launch(const LaunchCall& call) override {
      check_blocks(call, context_.max_blocks_, context_.device_.device);
      const Launch& launch = call.code.launches[call.index];
      StackArray<void*> arguments(call.arguments.size() + launch.maps.size());
      for (std::size_t i = 0; i < call.arguments.size(); ++i) {
        arguments.data()[i] = const_cast<std::int64_t*>(&call.arguments[i]);
      }
      std::vector<CUtensorMap> maps(launch.maps.size());
      for (std::size_t i = 0; i < maps.size(); ++i) {
        encode(launch.maps[i].evaluate(call.slots), maps[i]);
        arguments.data()[call.arguments.size() + i] = &maps[i];
      }
      context_.call("launch a kernel", context_.api_.launch, functions_[call.index], call.blocks, 1,
                    1, launch.threads, 1, 1, launch.scratch_bytes.evaluate(call.slots),
                    static_cast<CUstream>(call.options.stream.handle()), arguments.data(), nullptr);
    }

   private:
    // A copy only moves bits, so any type of the right width serves.
    void encode(const TensorMapValues& tensor, CUtensorMap& map) const {
      constexpr std::array types{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                 CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
      constexpr std::array swizzles{CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B,
                                    CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B};
      constexpr std::array<cuuint32_t, most_map_axes> every_element{1, 1, 1, 1, 1};
      context_.call("describe a tensor", context_.api_.encode_map, &map,
                    types.at(std::countr_zero<unsigned>(tensor.element_bytes)), tensor.rank,
                    reinterpret_cast<void*>(tensor.address), tensor.shape.data(),
                    tensor.strides.data(), tensor.box.data(), every_element.data(),
                    CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzles.at(std::bit_width<unsigned>(tensor.swizzle_bytes / 32)),
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    }

    CudaContext& context_;
    std::shared_ptr<void> module_;
    std::vector<CUfunction> functions_;
  };

  /// Runs `body` with this context current, and puts the caller's back.
  template <class Body>
  CUresult inside(Body body) const {
    CUcontext current = nullptr;
    if (const CUresult result = api_.current_context(&current)) return result;
    if (current == handle_) return body();
    if (const CUresult result = api_.push_context(handle_)) return result;
    const CUresult result = body();
    api_.pop_context(&current);
    return result;
  }

  template <class Function, class... Args>
  void call(std::string_view action, Function function, Args... args) const {
    api_.check(inside([&] { return function(args...); }), device_, action);
  }

  /// Failures are dropped: a context that was destroyed or reset has taken its resources with it.
  template <class Function, class Handle>
  void release(Function function, Handle handle, bool wait = false) const {
    if (process_is_exiting()) return;
    unsigned long long id = 0;
    if (api_.context_id(handle_, &id) != CUDA_SUCCESS || id != id_) return;
    inside([&] {
      if (wait) api_.synchronize();
      return function(handle);
    });
  }

  const Api& api_;
  const DeviceInfo& device_;
  CUcontext handle_;
  unsigned long long id_;  ///< Unlike a handle, it is never used again for another context.
  int max_blocks_;
};

class CudaDriver final : public Driver {
 public:
  CudaDriver() {
    int count = 0;
    CUresult result = api_.init(0);
    if (result == CUDA_SUCCESS) result = api_.device_count(&count);
    if (result == CUDA_ERROR_NO_DEVICE || (result == CUDA_SUCCESS && count == 0)) {
      api_.library.fail("finds no GPU");
    }
    if (result == CUDA_ERROR_STUB_LIBRARY) api_.library.fail("is only the toolkit's stub");
    if (result != CUDA_SUCCESS) api_.library.fail("cannot start: " + api_.name(result));
    gpus_ = std::vector<Gpu>(count);
    for (int index = 0; index < count; ++index) add_device(index);
    watch_for_exit();
  }

  const std::vector<DeviceInfo>& devices() const override { return devices_; }

  Context& context(int index) override {
    const DeviceInfo& device = devices_[index];
    Gpu& gpu = gpus_[index];
    CUcontext handle = nullptr;
    api_.check(api_.current_context(&handle), device, "find the current context");
    CUdevice owner = 0;
    if (handle != nullptr)
      api_.check(api_.current_device(&owner), device, "use the current context");
    if (handle == nullptr || owner != gpu.handle) handle = primary_context(index);

    unsigned long long id = 0;
    api_.check(api_.context_id(handle, &id), device, "use a context");
    const auto same = [&](const CudaContext& context) { return context.id() == id; };
    if (CudaContext* known = contexts_.find(same)) return *known;
    const std::scoped_lock lock(mutex_);
    if (CudaContext* known = contexts_.find(same)) return *known;
    return contexts_.add(api_, device, handle, id, gpu.max_blocks);
  }

 private:
  struct Gpu {
    CUdevice handle = 0;
    int max_blocks = 0;
    std::atomic<CUcontext> primary = nullptr;
  };

  void add_device(int index) {
    DeviceInfo& device = devices_.emplace_back(DeviceInfo{{Device::Kind::cuda, index}});
    Gpu& gpu = gpus_[index];
    api_.check(api_.device_get(&gpu.handle, index), device, "open the device");
    std::array<char, 256> name{};
    api_.check(api_.device_name(name.data(), name.size() - 1, gpu.handle), device, "read the name");
    const auto get = [&](auto which) { return api_.attribute(which, gpu.handle, device); };
    device.name = name.data();
    device.arch = fmt::format("sm_{}{}", get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                              get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    device.warp_size = get(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
    device.multiprocessors = get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    gpu.max_blocks = get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
  }

  /// The context that the CUDA runtime and PyTorch use too. It is retained and never released.
  CUcontext primary_context(int index) {
    Gpu& gpu = gpus_[index];
    CUcontext handle = gpu.primary;
    if (handle == nullptr) {
      api_.check(api_.retain_primary(&handle, gpu.handle), devices_[index], "create a context");
      gpu.primary = handle;
    }
    return handle;
  }

  Api api_;
  std::vector<DeviceInfo> devices_;
  std::vector<Gpu> gpus_;
  std::mutex mutex_;
  GrowingList<CudaContext> contexts_;
};

}  // namespace

Driver& cuda_driver() {
  static auto* const driver = new CudaDriver;
  return *driver;
}

}  // namespace warpfold::runtime
