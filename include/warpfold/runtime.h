#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "warpfold/dtype.h"
#include "warpfold/error.h"

namespace warpfold {

namespace runtime {
class Executable;
}

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, rocm, opencl };

  Kind kind = Kind::cpu;
  int index = 0;

  /// "cpu", "cuda:0" and so on.
  std::string name() const;
  friend bool operator==(Device, Device) = default;
};

struct DeviceInfo {
  Device device;
  std::string name;  ///< As the vendor sells it.
  std::string arch;  ///< As in a target string.
  int warp_size = 1;
  int multiprocessors = 1;
};

/// The devices of one kind. Throws Error, saying what to install, if there are none.
std::vector<DeviceInfo> devices(Device::Kind kind);

/// A queue of work on a device. A default Stream stands for the default stream of whichever device
/// it is used with.
class Stream {
 public:
  Stream() = default;
  /// Creates a stream that does not block on the default one.
  explicit Stream(Device device);
  /// Borrows the caller's CUstream, hipStream_t or cl_command_queue.
  Stream(Device device, void* handle);

  Device device() const { return device_; }
  void* handle() const { return handle_.get(); }
  /// Waits for the queued work, and throws if a kernel in it met an index out of range.
  void synchronize() const;

 private:
  Device device_;
  std::shared_ptr<void> handle_;
};

/// Waits for all work on a device, and throws if a kernel met an index out of range.
void synchronize(Device device);

/// A point in a stream, timed by the device.
class Event {
 public:
  explicit Event(Device device);
  void record(const Stream& stream = {});
  /// Waits for this event.
  double milliseconds_since(const Event& start) const;

 private:
  Device device_;
  std::shared_ptr<void> handle_;
};

/// A strided view of memory on a device. Copies share the memory.
class Array {
 public:
  Array() = default;
  /// Allocates a row-major array, uninitialised and aligned for every target.
  Array(std::vector<std::int64_t> shape, DType type, Device device = {});
  /// Views the caller's memory. Strides count elements; none means row-major.
  static Array view(void* data, std::vector<std::int64_t> shape, DType type, Device device = {},
                    std::vector<std::int64_t> strides = {});
  /// The same, keeping `data` alive for as long as any copy or view of the array.
  static Array view(std::shared_ptr<void> data, std::vector<std::int64_t> shape, DType type,
                    Device device = {}, std::vector<std::int64_t> strides = {});
  /// A CPU array of `values` in row-major order, each converted as by `cast`. A complex element
  /// takes two.
  static Array from_values(std::vector<std::int64_t> shape, DType type,
                           const std::vector<double>& values);

  const std::vector<std::int64_t>& shape() const { return shape_; }
  const std::vector<std::int64_t>& strides() const { return strides_; }
  DType type() const { return type_; }
  Device device() const { return device_; }
  std::int64_t size() const;
  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_.get());
  }
  /// Whether the elements are the conjugates of what the memory holds.
  bool is_conjugated() const { return conjugated_; }
  bool is_read_only() const { return read_only_; }

  // Views of the same memory. Negative axes count from the end.

  /// Every `step`th element from `begin` to `end - 1` along an axis.
  Array slice(int axis, std::int64_t begin, std::int64_t end, std::int64_t step = 1) const;
  /// Axis `i` of the result is axis `axes[i]` of this array.
  Array permute(const std::vector<int>& axes) const;
  Array reverse(int axis) const;
  /// Repeats the array along new leading axes and axes of size 1, with a stride of 0.
  Array broadcast(const std::vector<std::int64_t>& shape) const;
  /// A Kernel refuses a conjugated view; <warpfold/views.h> and the copies below take it.
  Array conjugate() const;
  /// The conjugate, with the last two axes swapped.
  Array adjoint() const;
  /// A view that is refused as an output.
  Array read_only() const;

  /// A row-major copy on `device`. It waits for the work queued on both devices.
  Array to(Device device) const;
  /// Overwrites this row-major array with one of the same shape and type, from any device.
  void copy_from(const Array& source) const;
  /// Queues that copy without waiting. Both arrays are row-major and on the stream's device.
  void copy_from(const Array& source, const Stream& stream) const;
  /// The elements in row-major order, with two values for a complex one.
  std::vector<double> values() const;

 private:
  std::shared_ptr<void> data_;
  std::vector<std::int64_t> shape_;
  std::vector<std::int64_t> strides_;
  DType type_;
  Device device_;
  bool conjugated_ = false;
  bool read_only_ = false;
};

/// One argument of a call. It borrows the tensor that it is made from.
struct Argument {
  enum class Kind : std::uint8_t { tensor, integer, real };

  Argument(const Array& array);
  Argument(const DLTensor& tensor);
  template <std::integral T>
  Argument(T value) : kind(Kind::integer), integer(static_cast<std::int64_t>(value)) {}
  Argument(double value) : kind(Kind::real), real(value) {}

  Kind kind = Kind::tensor;
  DType type;
  Device device;
  void* data = nullptr;
  std::span<const std::int64_t> shape;
  const std::int64_t* strides = nullptr;  ///< Null for row-major.
  std::int64_t integer = 0;
  double real = 0;
  bool conjugated = false;
  bool read_only = false;
};

struct RunOptions {
  Stream stream;
  /// CPU threads, the caller's included. 0 means one for each core that the process may use, or
  /// just one if every tensor is tiny.
  int threads = 0;
  /// At least Kernel::workspace_bytes() on the arguments' device, aligned to 256 bytes. Without it
  /// the kernel keeps a workspace of its own, which it may have to allocate.
  std::span<std::byte> workspace;
  /// Replaces the built-in thread pool: calls `task(0)` to `task(count - 1)` and waits for them.
  std::function<void(int count, const std::function<void(int)>& task)> parallel_for;
};

/// A compiled operator. It may be called from many threads at once.
class Kernel {
 public:
  Kernel() = default;
  explicit Kernel(std::shared_ptr<runtime::Executable> executable)
      : executable_(std::move(executable)) {}

  /// Checks the arguments, picks the variant that fits them and queues it.
  void run(std::span<const Argument> arguments, const RunOptions& options = {}) const;
  template <class... Args>
  void operator()(const Args&... arguments) const {
    run(std::array<Argument, sizeof...(Args)>{Argument(arguments)...});
  }

  /// Allocates the outputs that go with `inputs`: every argument but the outputs, in order.
  std::vector<Array> allocate_outputs(std::span<const Argument> inputs) const;

  /// Builds and loads every variant now. After this, a run with the caller's workspace never
  /// allocates, compiles, loads or synchronises, so a graph can capture it.
  void load(Device device) const;
  std::size_t workspace_bytes(std::span<const Argument> arguments) const;

  runtime::Executable& executable() const;

 private:
  std::shared_ptr<runtime::Executable> executable_;
};

}  // namespace warpfold
