// AMD GPUs, through the HIP runtime of version 5, 6 or 7.
#include <fmt/format.h>
#include <hip/hip_runtime_api.h>

#include <array>
#include <cstring>
#include <deque>
#include <limits>

#include "runtime/driver.h"
#include "runtime/grid_rows.h"
#include "runtime/library.h"
#include "runtime/process_exit.h"

struct hipDeviceProp_tR0600;  // Unknown to the headers of HIP 5.

namespace warpfold::runtime {
namespace {

struct Api {
  Library library{"the HIP runtime",
                  "WARPFOLD_HIP_RUNTIME",
                  {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                   "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so.5"},
                  "Use a machine with an AMD GPU, install ROCm and get access to /dev/kfd"};
  decltype(&hipGetErrorName) error_name = library["hipGetErrorName"];
  decltype(&hipGetDeviceCount) device_count = library["hipGetDeviceCount"];
  decltype(&hipDeviceGetAttribute) device_attribute = library["hipDeviceGetAttribute"];
  decltype(&hipGetDevice) get_device = library["hipGetDevice"];
  decltype(&hipSetDevice) set_device = library["hipSetDevice"];
  decltype(&hipDeviceSynchronize) synchronize = library["hipDeviceSynchronize"];
  // The header overloads these two with templates.
  hipError_t (*allocate)(void**, std::size_t) = library["hipMalloc"];
  hipError_t (*allocate_host)(void**, std::size_t, unsigned) = library["hipHostMalloc"];
  decltype(&hipFree) free = library["hipFree"];
  decltype(&hipMemcpyAsync) copy = library["hipMemcpyAsync"];
  decltype(&hipStreamCreateWithFlags) create_stream = library["hipStreamCreateWithFlags"];
  decltype(&hipStreamDestroy) destroy_stream = library["hipStreamDestroy"];
  decltype(&hipStreamSynchronize) synchronize_stream = library["hipStreamSynchronize"];
  decltype(&hipStreamIsCapturing) is_capturing = library["hipStreamIsCapturing"];
  decltype(&hipStreamWaitEvent) wait_event = library["hipStreamWaitEvent"];
  decltype(&hipEventCreate) create_event = library["hipEventCreate"];
  decltype(&hipEventDestroy) destroy_event = library["hipEventDestroy"];
  decltype(&hipEventRecord) record_event = library["hipEventRecord"];
  decltype(&hipEventQuery) query_event = library["hipEventQuery"];
  decltype(&hipEventSynchronize) synchronize_event = library["hipEventSynchronize"];
  decltype(&hipEventElapsedTime) elapsed_time = library["hipEventElapsedTime"];
  decltype(&hipModuleLoadData) load_module = library["hipModuleLoadData"];
  decltype(&hipModuleUnload) unload_module = library["hipModuleUnload"];
  decltype(&hipModuleGetFunction) get_function = library["hipModuleGetFunction"];
  decltype(&hipFuncGetAttribute) function_attribute = library["hipFuncGetAttribute"];
  decltype(&hipModuleLaunchKernel) launch = library["hipModuleLaunchKernel"];

  std::string name(hipError_t result) const {
    const char* text = error_name(result);
    return text != nullptr ? text : fmt::format("error {}", static_cast<int>(result));
  }

  void check(hipError_t result, const DeviceInfo& device, std::string_view action) const {
    if (result == hipSuccess) return;
    throw Error(fmt::format("cannot {} on {}: {}{}", action, device.device.name(), name(result),
                            remedy(result, device)));
  }

  static std::string remedy(hipError_t result, const DeviceInfo& device) {
    switch (result) {
      case hipErrorOutOfMemory: return ". The device is out of memory";
      case hipErrorNoBinaryForGpu:
      case hipErrorInvalidImage:
      case hipErrorInvalidKernelFile:
      case hipErrorSharedObjectInitFailed: return ". Compile for this device, " + device.arch;
      case hipErrorStreamCaptureUnsupported: return ". Do this outside the graph's capture";
      case hipErrorInvalidHandle:
        return ". Streams and events must belong to the device, and an event must be recorded "
               "before it is timed";
      default: return "";
    }
  }

  /// hipDeviceProp_t changed in HIP 6, so the header at hand may not describe the library at hand.
  /// Both layouts start with the name.
  void read_properties(DeviceInfo& device) const {
    hipError_t (*const newer)(hipDeviceProp_tR0600*, int) =
        library.find("hipGetDevicePropertiesR0600");
    const std::size_t arch_offset = newer != nullptr ? 1160 : 396;
    alignas(std::max_align_t) std::array<char, 4096> properties{};
    const auto query = [&]<class Layout>(hipError_t (*function)(Layout*, int)) {
      return function(reinterpret_cast<Layout*>(properties.data()), device.device.index);
    };
    check(newer != nullptr ? query(newer)
                           : query.operator()<hipDeviceProp_t>(library["hipGetDeviceProperties"]),
          device, "read the properties");
    device.name = properties.data();
    // Such as "gfx942:sramecc+:xnack-".
    const char* arch = &properties[arch_offset];
    device.arch.assign(arch, std::strcspn(arch, ":"));
  }

  int attribute(hipDeviceAttribute_t which, const DeviceInfo& device) const {
    int value = 0;
    check(device_attribute(&value, which, device.device.index), device, "read an attribute");
    return value;
  }
};

/// HIP has one context a device, and each thread has a current device.
class HipContext final : public Context {
 public:
  HipContext(const Api& api, DeviceInfo device) : api_(api), device_(std::move(device)) {}

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    void* data = nullptr;
    call(fmt::format("allocate {} bytes", bytes), api_.allocate, &data, bytes);
    // hipFree waits for the device.
    return {data, [this](void* memory) { release(api_.free, memory); }};
  }

  void* allocate_mapped(std::size_t bytes) override {
    void* data = nullptr;
    call("allocate host memory", api_.allocate_host, &data, bytes,
         hipHostMallocMapped | hipHostMallocCoherent);
    return data;
  }

  void copy(void* to, const void* from, std::size_t bytes, void* stream) override {
    call("copy memory", api_.copy, to, from, bytes, hipMemcpyDefault,
         static_cast<hipStream_t>(stream));
  }

  std::shared_ptr<void> create_stream() override {
    hipStream_t stream = nullptr;
    call("create a stream", api_.create_stream, &stream, hipStreamNonBlocking);
    return {stream, [this](hipStream_t handle) { release(api_.destroy_stream, handle); }};
  }

  void synchronize_stream(void* stream) override {
    call("finish a stream's work", api_.synchronize_stream, static_cast<hipStream_t>(stream));
  }

  void synchronize() override { call("finish the queued work", api_.synchronize); }

  bool capturing(void* stream) override {
    // The null stream cannot capture, and asking about it fails while a blocking stream does.
    if (stream == nullptr) return false;
    hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
    call("query a stream", api_.is_capturing, static_cast<hipStream_t>(stream), &status);
    return status != hipStreamCaptureStatusNone;
  }

  std::shared_ptr<void> create_event() override {
    hipEvent_t event = nullptr;
    call("create an event", api_.create_event, &event);
    return {event, [this](hipEvent_t handle) { release(api_.destroy_event, handle); }};
  }

  void record(void* event, void* stream) override {
    call("record an event", api_.record_event, static_cast<hipEvent_t>(event),
         static_cast<hipStream_t>(stream));
  }

  void wait(void* stream, void* event) override {
    call("wait for an event", api_.wait_event, static_cast<hipStream_t>(stream),
         static_cast<hipEvent_t>(event), 0U);
  }

  bool passed(void* event) override {
    const hipError_t result = inside(api_.query_event, static_cast<hipEvent_t>(event));
    if (result != hipErrorNotReady) api_.check(result, device_, "query an event");
    return result == hipSuccess;
  }

  double milliseconds_between(void* start, void* end) override {
    for (void* event : {start, end}) {
      call("wait for an event", api_.synchronize_event, static_cast<hipEvent_t>(event));
    }
    float milliseconds = 0;
    call("time two events", api_.elapsed_time, &milliseconds, static_cast<hipEvent_t>(start),
         static_cast<hipEvent_t>(end));
    return milliseconds;
  }

  std::unique_ptr<Module> load(const Code& code) override {
    return std::make_unique<HipModule>(*this, code);
  }

 private:
  class HipModule final : public Module {
   public:
    HipModule(HipContext& context, const Code& code)
        : context_(context), reads_rows_(code.binary.find(reads_rows_mark) != std::string::npos) {
      const Api& api = context.api_;
      hipModule_t module = nullptr;
      context.call("load a kernel", api.load_module, &module, code.binary.data());
      module_ = {module, [&context](hipModule_t handle) {
                   context.release(context.api_.synchronize);
                   context.release(context.api_.unload_module, handle);
                 }};
      for (const Launch& launch : code.launches) {
        hipFunction_t function = nullptr;
        context.call("find kernel " + launch.symbol, api.get_function, &function, module,
                     launch.symbol.c_str());
        int limit = 0;
        context.call("query a kernel", api.function_attribute, &limit,
                     HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function);
        check_threads(launch, limit, context.device_.device);
        functions_.push_back(function);
      }
    }

    void launch(const LaunchCall& call) override {
      const Launch& launch = call.code.launches[call.index];
      const int threads = launch.threads;
      const std::int64_t most = std::numeric_limits<std::int32_t>::max();
      const std::int64_t most_flat = std::min(most_blocks_without_rows(threads), most);
      check_blocks(call, reads_rows_ ? most : most_flat, context_.device_.device);
      const std::int64_t columns = call.blocks <= most_flat ? call.blocks : blocks_per_row;
      const std::int64_t rows = (call.blocks + columns - 1) / columns;
      // One packed buffer is the way to pass arguments that every version documents.
      std::size_t bytes = call.arguments.size_bytes();
      std::array<void*, 5> extra{HIP_LAUNCH_PARAM_BUFFER_POINTER,
                                 const_cast<std::int64_t*>(call.arguments.data()),
                                 HIP_LAUNCH_PARAM_BUFFER_SIZE, &bytes, HIP_LAUNCH_PARAM_END};
      context_.call("launch a kernel", context_.api_.launch, functions_[call.index], columns, rows,
                    1, threads, 1, 1, launch.scratch_bytes.evaluate(call.slots),
                    static_cast<hipStream_t>(call.options.stream.handle()), nullptr, extra.data());
    }

   private:
    HipContext& context_;
    bool reads_rows_;
    std::shared_ptr<void> module_;
    std::vector<hipFunction_t> functions_;
  };

  /// Calls a function with this device current, and puts the caller's back.
  template <class Function, class... Args>
  hipError_t inside(Function function, Args... args) const {
    int current = 0;
    if (const hipError_t result = api_.get_device(&current)) return result;
    if (current == device_.device.index) return function(args...);
    if (const hipError_t result = api_.set_device(device_.device.index)) return result;
    const hipError_t result = function(args...);
    const hipError_t restored = api_.set_device(current);
    return result != hipSuccess ? result : restored;
  }

  template <class Function, class... Args>
  void call(std::string_view action, Function function, Args... args) const {
    api_.check(inside(function, args...), device_, action);
  }

  /// A destructor has nobody to report a failure to.
  template <class Function, class... Args>
  void release(Function function, Args... args) const {
    if (!process_is_exiting()) static_cast<void>(inside(function, args...));
  }

  const Api& api_;
  DeviceInfo device_;
};

class HipDriver final : public Driver {
 public:
  HipDriver() {
    // This call starts the runtime. Unlike hipInit, it reports a lack of GPUs alike in all
    // versions.
    int count = 0;
    const hipError_t result = api_.device_count(&count);
    if (result == hipErrorNoDevice || (result == hipSuccess && count == 0)) {
      api_.library.fail("finds no GPU");
    }
    if (result != hipSuccess) api_.library.fail("cannot start: " + api_.name(result));
    for (int index = 0; index < count; ++index) {
      DeviceInfo& device = devices_.emplace_back(DeviceInfo{{Device::Kind::rocm, index}});
      api_.read_properties(device);
      device.warp_size = api_.attribute(hipDeviceAttributeWarpSize, device);
      device.multiprocessors = api_.attribute(hipDeviceAttributeMultiprocessorCount, device);
      contexts_.emplace_back(api_, device);
    }
    watch_for_exit();
  }

  const std::vector<DeviceInfo>& devices() const override { return devices_; }
  Context& context(int index) override { return contexts_[index]; }

 private:
  Api api_;
  std::vector<DeviceInfo> devices_;
  std::deque<HipContext> contexts_;
};

}  // namespace

Driver& rocm_driver() {
  static auto* const driver = new HipDriver;
  return *driver;
}

}  // namespace warpfold::runtime
