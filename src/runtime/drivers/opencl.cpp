// Intel GPUs through OpenCL, and on request any runtime for CPUs that takes the same code. Memory
// comes from Intel's unified shared memory extension, so that a tensor has a plain address.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <CL/cl_ext.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <map>

#include "runtime/driver.h"
#include "runtime/library.h"
#include "runtime/process_exit.h"
#include "runtime/settings.h"

namespace warpfold::runtime {
namespace {

struct Api {
  Library library{"the OpenCL loader",
                  "WARPFOLD_OPENCL_LOADER",
                  {"libOpenCL.so.1", "libOpenCL.so"},
                  "Use a machine with an Intel GPU and install ocl-icd-libopencl1 and "
                  "intel-opencl-icd, or install PoCL 7 and set WARPFOLD_OPENCL_CPU=1"};
  decltype(&clGetPlatformIDs) platforms = library["clGetPlatformIDs"];
  decltype(&clGetDeviceIDs) devices = library["clGetDeviceIDs"];
  decltype(&clGetDeviceInfo) device_info = library["clGetDeviceInfo"];
  decltype(&clGetExtensionFunctionAddressForPlatform) extension =
      library["clGetExtensionFunctionAddressForPlatform"];
  decltype(&clCreateContext) create_context = library["clCreateContext"];
  decltype(&clCreateCommandQueueWithProperties) create_queue =
      library["clCreateCommandQueueWithProperties"];
  decltype(&clRetainCommandQueue) retain_queue = library["clRetainCommandQueue"];
  decltype(&clReleaseCommandQueue) release_queue = library["clReleaseCommandQueue"];
  decltype(&clFlush) flush = library["clFlush"];
  decltype(&clFinish) finish = library["clFinish"];
  decltype(&clEnqueueMarkerWithWaitList) mark = library["clEnqueueMarkerWithWaitList"];
  decltype(&clEnqueueBarrierWithWaitList) hold = library["clEnqueueBarrierWithWaitList"];
  decltype(&clWaitForEvents) wait = library["clWaitForEvents"];
  decltype(&clGetEventProfilingInfo) event_time = library["clGetEventProfilingInfo"];
  decltype(&clReleaseEvent) release_event = library["clReleaseEvent"];
  decltype(&clCreateProgramWithIL) from_spirv = library["clCreateProgramWithIL"];
  decltype(&clCreateProgramWithBinary) from_binary = library["clCreateProgramWithBinary"];
  decltype(&clBuildProgram) build = library["clBuildProgram"];
  decltype(&clGetProgramBuildInfo) build_info = library["clGetProgramBuildInfo"];
  decltype(&clReleaseProgram) release_program = library["clReleaseProgram"];
  decltype(&clCreateKernel) create_kernel = library["clCreateKernel"];
  decltype(&clGetKernelWorkGroupInfo) kernel_info = library["clGetKernelWorkGroupInfo"];
  decltype(&clSetKernelArg) set_word = library["clSetKernelArg"];
  decltype(&clEnqueueNDRangeKernel) launch = library["clEnqueueNDRangeKernel"];
  decltype(&clReleaseKernel) release_kernel = library["clReleaseKernel"];
};

template <class Object>
std::shared_ptr<Object> owned(Object* object, cl_int (*release)(Object*)) {
  return {object, [release](Object* it) {
            if (!process_is_exiting()) release(it);
          }};
}

/// The answer to one of OpenCL's queries for a list. Empty if it fails.
template <class T, class Query, class... Args>
std::vector<T> list_of(Query query, Args... args) {
  std::size_t bytes = 0;
  if (query(args..., 0, nullptr, &bytes) != CL_SUCCESS) return {};
  std::vector<T> list(bytes / sizeof(T));
  if (query(args..., list.size() * sizeof(T), list.data(), nullptr) != CL_SUCCESS) return {};
  return list;
}

template <class Query, class... Args>
std::string text_of(Query query, Args... args) {
  const std::vector<char> text = list_of<char>(query, args...);
  return {text.begin(), std::ranges::find(text, '\0')};
}

struct Hardware {
  const Api& api;
  cl_platform_id platform;
  cl_device_id id;

  /// Zero if the driver does not say.
  template <class T>
  T number(cl_device_info what) const {
    const std::vector<T> list = list_of<T>(api.device_info, id, what);
    return list.empty() ? T{} : list[0];
  }
  std::string text(cl_device_info what) const { return text_of(api.device_info, id, what); }
  bool is_cpu() const { return (number<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0; }
  std::vector<std::size_t> warp_sizes() const {
    return list_of<std::size_t>(api.device_info, id, CL_DEVICE_SUB_GROUP_SIZES_INTEL);
  }

  /// Why we do not use it, or "".
  std::string obstacle() const {
    if (text(CL_DEVICE_IL_VERSION).find("SPIR-V") == std::string::npos) return "takes no SPIR-V";
    const std::string extensions = text(CL_DEVICE_EXTENSIONS) + " ";
    for (const std::string needed : {"cl_intel_subgroups", "cl_intel_unified_shared_memory"}) {
      if (extensions.find(needed + " ") == std::string::npos) return "lacks " + needed;
    }
    // A CPU must not pass for a GPU unasked.
    return is_cpu() && environment("WARPFOLD_OPENCL_CPU") != "1" ? "is a CPU" : "";
  }

  std::string arch() const {
    if (is_cpu()) return "cpu";
    const auto pci_id = number<cl_uint>(CL_DEVICE_ID_INTEL);
    const std::map<cl_uint, std::string> families{{0x9a, "tgllp"}, {0x56, "dg2"}, {0x0b, "pvc"}};
    const auto found = families.find(pci_id >> 8);
    return found != families.end() ? found->second : fmt::format("{:#06x}", pci_id);
  }
};

/// What a SPIR-V module asks of a device. Drivers report either lack obscurely, if at all.
struct Needs {
  bool is_spirv = false;
  bool f64 = false;
  std::size_t warp_size = 0;

  explicit Needs(const std::string& binary) {
    constexpr std::uint32_t magic = 0x07230203;
    constexpr std::uint32_t op_execution_mode = 16, sub_group_size = 35;
    constexpr std::uint32_t op_capability = 17, float64 = 10;
    std::vector<std::uint32_t> words(binary.size() / 4);
    std::copy_n(binary.data(), words.size() * 4, reinterpret_cast<char*>(words.data()));
    is_spirv = !words.empty() && words[0] == magic;
    for (std::size_t at = 5; is_spirv && at + 3 < words.size();
         at += std::max(words[at] >> 16, 1U)) {
      const std::uint32_t op = words[at] & 0xffff;
      if (op == op_capability && words[at + 1] == float64) f64 = true;
      if (op == op_execution_mode && words[at + 2] == sub_group_size) warp_size = words[at + 3];
    }
  }
};

class OpenClContext final : public Context {
 public:
  OpenClContext(const Hardware& hardware, Device device)
      : api_(hardware.api), hardware_(hardware), device_(device) {
    context_ =
        create("start OpenCL", api_.create_context, nullptr, 1, &hardware_.id, nullptr, nullptr);
    default_queue_ = new_queue();
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    // The extension may refuse an alignment above that of OpenCL's widest type, 128 bytes.
    std::size_t space = bytes + max_alignment;
    // Intel's GPUs allocate at most 4 GiB unless asked, and no header of Khronos has these names.
    constexpr cl_mem_properties_intel mem_flags_intel = 0x10001;
    constexpr cl_mem_properties_intel allow_unrestricted_size = 1 << 23;
    constexpr std::array<cl_mem_properties_intel, 3> any_size{mem_flags_intel,
                                                              allow_unrestricted_size, 0};
    const bool large =
        space > hardware_.number<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE) && !hardware_.is_cpu();
    void* const memory = create(fmt::format("allocate {} bytes", bytes), allocate_, context_,
                                hardware_.id, large ? any_size.data() : nullptr, space, 0);
    void* start = memory;
    return {std::align(max_alignment, bytes, start, space), [this, memory](void* /*start*/) {
              if (process_is_exiting()) return;
              finish_queues(nullptr);
              free_(context_, memory);
            }};
  }

  void* allocate_mapped(std::size_t bytes) override {
    return create("allocate host memory", allocate_host_, context_, nullptr, bytes, 0);
  }

  void copy(void* to, const void* from, std::size_t bytes, void* stream) override {
    enqueue("copy memory", copy_, stream, CL_FALSE, to, from, bytes, 0, nullptr, nullptr);
  }

  std::shared_ptr<void> create_stream() override { return owned(new_queue(), api_.release_queue); }

  void synchronize_stream(void* stream) override {
    check(finish_queues(queue_of(stream)), "finish a stream's work");
  }

  void synchronize() override { check(finish_queues(nullptr), "finish the queued work"); }

  std::shared_ptr<void> create_event() override { return std::make_shared<Marker>(); }

  void record(void* event, void* stream) override {
    cl_event marker = nullptr;
    enqueue("record an event", api_.mark, stream, 0, nullptr, &marker);
    const std::scoped_lock lock(mutex_);
    *static_cast<Marker*>(event) = owned(marker, api_.release_event);
  }

  void wait(void* stream, void* event) override {
    const Marker marker = last_record(event);
    cl_event handle = marker.get();
    if (marker) enqueue("wait for an event", api_.hold, stream, 1, &handle, nullptr);
  }

  double milliseconds_between(void* start, void* end) override {
    const cl_long began = nanoseconds_at(start);
    return static_cast<double>(nanoseconds_at(end) - began) / 1e6;
  }

  std::unique_ptr<Module> load(const Code& code) override {
    return std::make_unique<OpenClModule>(*this, code);
  }

 private:
  /// An OpenCL event happens once, so ours holds the latest.
  using Marker = std::shared_ptr<_cl_event>;
  using Program = std::shared_ptr<_cl_program>;

  class OpenClModule final : public Module {
   public:
    OpenClModule(OpenClContext& context, const Code& code) : context_(context) {
      const Api& api = context.api_;
      const Program program = context.build(code.binary);
      for (const Launch& launch : code.launches) {
        cl_kernel kernel = context.create("find kernel " + launch.symbol, api.create_kernel,
                                          program.get(), launch.symbol.c_str());
        kernels_.push_back(owned(kernel, api.release_kernel));
        std::size_t limit = 0;
        context.check(api.kernel_info(kernel, context.hardware_.id, CL_KERNEL_WORK_GROUP_SIZE,
                                      sizeof(limit), &limit, nullptr),
                      "query a kernel");
        check_threads(launch, static_cast<int>(limit), context.device_);
      }
    }

    void launch(const LaunchCall& call) override {
      const Launch& launch = call.code.launches[call.index];
      check_blocks(call, std::numeric_limits<std::int32_t>::max(), context_.device_);
      cl_kernel kernel = kernels_[call.index].get();
      // The arguments are part of the kernel's state until it is queued.
      const std::scoped_lock lock(mutex_);
      for (cl_uint i = 0; i < call.arguments.size(); ++i) {
        const std::int64_t& value = call.arguments[i];
        context_.check(i < launch.pointers.size()
                           ? context_.set_pointer_(kernel, i, reinterpret_cast<void*>(value))
                           : context_.api_.set_word(kernel, i, sizeof(value), &value),
                       "pass an argument");
      }
      const std::size_t threads = launch.threads;
      const std::size_t total = threads * call.blocks;
      context_.enqueue("launch a kernel", context_.api_.launch, call.options.stream.handle(),
                       kernel, 1, nullptr, &total, &threads, 0, nullptr, nullptr);
    }

   private:
    OpenClContext& context_;
    std::mutex mutex_;
    std::vector<std::shared_ptr<_cl_kernel>> kernels_;
  };

  void check(cl_int result, std::string_view action) const {
    if (result == CL_SUCCESS) return;
    throw Error(fmt::format("cannot {} on {}: OpenCL error {}{}", action, device_.name(), result,
                            remedy(result)));
  }

  static std::string_view remedy(cl_int result) {
    switch (result) {
      case CL_MEM_OBJECT_ALLOCATION_FAILURE:
      case CL_OUT_OF_RESOURCES:
      case CL_OUT_OF_HOST_MEMORY:
      case CL_INVALID_BUFFER_SIZE: return ". The device is out of memory";
      case CL_INVALID_BINARY: return ". Compile for this device, with the target spirv";
      case CL_INVALID_CONTEXT:
      case CL_INVALID_COMMAND_QUEUE:
        return ". A queue must share the context of a Stream of this device";
      case CL_INVALID_EVENT:
      case CL_PROFILING_INFO_NOT_AVAILABLE:
        return ". An event must be recorded, on a queue that profiles, before it is timed";
      default: return "";
    }
  }

  /// For a function that returns its status through a last argument.
  template <class Result, class... Parameters, class... Args>
  Result create(std::string_view action, Result (*function)(Parameters...), Args... args) const {
    cl_int result = CL_SUCCESS;
    Result created = function(args..., &result);
    check(result, action);
    return created;
  }

  Library::Symbol extension(const char* name) const {
    void* const address = api_.extension(hardware_.platform, name);
    if (address == nullptr) api_.library.fail(fmt::format("finds a driver without {}", name));
    return {address};
  }

  cl_command_queue new_queue() const {
    const std::array<cl_queue_properties, 3> timed{CL_QUEUE_PROPERTIES, CL_QUEUE_PROFILING_ENABLE,
                                                   0};
    return create("create a stream", api_.create_queue, context_, hardware_.id, timed.data());
  }

  cl_command_queue queue_of(void* stream) const {
    return stream != nullptr ? static_cast<cl_command_queue>(stream) : default_queue_;
  }

  /// Queues a command and starts it. OpenCL cannot wait for a whole device, so we note the queue.
  template <class Function, class... Args>
  void enqueue(std::string_view action, Function function, void* stream, Args... args) {
    cl_command_queue queue = queue_of(stream);
    check(function(queue, args...), action);
    check(api_.flush(queue), action);
    const std::scoped_lock lock(mutex_);
    BusyQueue& busy = busy_[queue];
    if (!busy.reference) {
      check(api_.retain_queue(queue), action);
      busy.reference = {queue, api_.release_queue};
    }
    busy.last_command = ++commands_;
  }

  /// Waits for one queue, or for all if it is null. Returns the status of one that failed.
  cl_int finish_queues(cl_command_queue only) {
    std::unique_lock lock(mutex_);
    auto awaited = busy_;
    lock.unlock();
    if (only != nullptr) {
      awaited.try_emplace(only);
      std::erase_if(awaited, [&](const auto& entry) { return entry.first != only; });
    }
    cl_int status = CL_SUCCESS;
    for (const auto& [queue, busy] : awaited) {
      if (const cl_int result = api_.finish(queue)) status = result;
      lock.lock();
      const auto now = busy_.find(queue);
      if (now != busy_.end() && now->second.last_command == busy.last_command) busy_.erase(now);
      lock.unlock();
    }
    return status;
  }

  Marker last_record(void* event) {
    const std::scoped_lock lock(mutex_);
    return *static_cast<Marker*>(event);
  }

  cl_long nanoseconds_at(void* event) {
    const Marker marker = last_record(event);
    cl_event handle = marker.get();
    check(marker ? api_.wait(1, &handle) : CL_INVALID_EVENT, "wait for an event");
    cl_long time = 0;
    check(api_.event_time(handle, CL_PROFILING_COMMAND_END, sizeof(time), &time, nullptr),
          "time an event");
    return time;
  }

  void require(const Needs& needs) const {
    if (needs.f64 && hardware_.number<cl_device_fp_config>(CL_DEVICE_DOUBLE_FP_CONFIG) == 0) {
      throw InputError(fmt::format("{} has no f64. Use f32, or another device", device_.name()));
    }
    const std::vector<std::size_t> sizes = hardware_.warp_sizes();
    if (needs.warp_size != 0 && !sizes.empty() && std::ranges::count(sizes, needs.warp_size) == 0) {
      throw InputError(fmt::format("{} has no warps of {} lanes. Choose from warp={}",
                                   device_.name(), needs.warp_size, fmt::join(sizes, ", warp=")));
    }
  }

  /// From SPIR-V or from ocloc's output.
  Program build(const std::string& binary) const {
    const Needs needs(binary);
    require(needs);
    const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
    const std::size_t size = binary.size();
    const Program program(needs.is_spirv
                              ? create("load a kernel", api_.from_spirv, context_, bytes, size)
                              : create("load a kernel", api_.from_binary, context_, 1,
                                       &hardware_.id, &size, &bytes, nullptr),
                          api_.release_program);
    std::string options = hardware_.is_cpu() ? "" : "-cl-intel-greater-than-4GB-buffer-required";
    if ((hardware_.number<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) &
         CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0) {
      options += " -cl-fp32-correctly-rounded-divide-sqrt";
    }
    const cl_int result =
        api_.build(program.get(), 1, &hardware_.id, options.c_str(), nullptr, nullptr);
    if (result == CL_BUILD_PROGRAM_FAILURE) {
      throw Error(
          fmt::format("the driver of {} cannot compile a kernel: {}", device_.name(),
                      text_of(api_.build_info, program.get(), hardware_.id, CL_PROGRAM_BUILD_LOG)));
    }
    check(result, "compile a kernel");
    return program;
  }

  struct BusyQueue {
    std::shared_ptr<_cl_command_queue> reference;
    std::uint64_t last_command = 0;
  };

  const Api& api_;
  Hardware hardware_;
  Device device_;
  decltype(&clDeviceMemAllocINTEL) allocate_ = extension("clDeviceMemAllocINTEL");
  decltype(&clHostMemAllocINTEL) allocate_host_ = extension("clHostMemAllocINTEL");
  decltype(&clMemFreeINTEL) free_ = extension("clMemFreeINTEL");
  decltype(&clEnqueueMemcpyINTEL) copy_ = extension("clEnqueueMemcpyINTEL");
  decltype(&clSetKernelArgMemPointerINTEL) set_pointer_ =
      extension("clSetKernelArgMemPointerINTEL");
  cl_context context_ = nullptr;
  cl_command_queue default_queue_ = nullptr;
  std::mutex mutex_;
  std::map<cl_command_queue, BusyQueue> busy_;
  std::uint64_t commands_ = 0;
};

class OpenClDriver final : public Driver {
 public:
  OpenClDriver() {
    std::string passed_over;
    // GPUs come first.
    for (const cl_device_type type : {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_CPU}) {
      for (cl_platform_id platform : handles<cl_platform_id>(api_.platforms)) {
        for (cl_device_id id : handles<cl_device_id>(api_.devices, platform, type)) {
          const Hardware hardware{api_, platform, id};
          if (const std::string obstacle = hardware.obstacle(); obstacle.empty()) {
            add(hardware);
          } else {
            passed_over += fmt::format("; {} {}", hardware.text(CL_DEVICE_NAME), obstacle);
          }
        }
      }
    }
    if (devices_.empty()) api_.library.fail("finds no Intel GPU" + passed_over);
    watch_for_exit();
  }

  const std::vector<DeviceInfo>& devices() const override { return devices_; }

  Context& context(int index) override {
    const std::scoped_lock lock(mutex_);
    return contexts_.try_emplace(index, hardware_[index], devices_[index].device).first->second;
  }

 private:
  /// A platform that fails to list its devices must not hide the others'.
  template <class Handle, class Query, class... Args>
  static std::vector<Handle> handles(Query query, Args... args) {
    cl_uint count = 0;
    if (query(args..., 0, nullptr, &count) != CL_SUCCESS) return {};
    std::vector<Handle> list(count);
    if (query(args..., count, list.data(), nullptr) != CL_SUCCESS) return {};
    return list;
  }

  void add(const Hardware& hardware) {
    constexpr int usual_warp_size = 16;  // Every Intel GPU has it.
    devices_.push_back({.device = {Device::Kind::opencl, static_cast<int>(devices_.size())},
                        .name = hardware.text(CL_DEVICE_NAME),
                        .arch = hardware.arch(),
                        .warp_size = usual_warp_size,
                        .multiprocessors = static_cast<int>(
                            hardware.number<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS))});
    hardware_.push_back(hardware);
  }

  Api api_;
  std::vector<DeviceInfo> devices_;
  std::vector<Hardware> hardware_;
  std::mutex mutex_;
  std::map<int, OpenClContext> contexts_;
};

}  // namespace

Driver& opencl_driver() {
  static auto* const driver = new OpenClDriver;
  return *driver;
}

}  // namespace warpfold::runtime
