#include "warpfold/dlpack.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/arguments.h"
#include "runtime/arrays/dlpack_codes.h"
#include "runtime/driver.h"
#include "runtime/types.h"

namespace warpfold {
namespace {

constexpr DLPackVersion own_version{1, 0};
constexpr std::uint64_t read_only_flag = 1;
constexpr std::uint8_t bool_code = 6;  // kDLBool, which is newer than DLPack 0.6.
// kDLFloat8_e4m3fn and its like, from DLPack 1.1.
constexpr std::pair<DType, std::uint8_t> fp8_codes[] = {
    {f8e4m3, 10}, {f8e4m3fnuz, 11}, {f8e5m2, 12}, {f8e5m2fnuz, 13}};

constexpr std::int64_t no_stream = -1;
constexpr std::int64_t cuda_legacy_stream = 1;
constexpr std::int64_t cuda_per_thread_stream = 2;

std::uint8_t code_of(DType type) {
  if (type.is_bool()) return bool_code;
  if (type.is_complex()) return kDLComplex;
  for (const auto& [format, code] : fp8_codes) {
    if (type == format) return code;
  }
  if (type.is_float()) return type == bf16 ? kDLBfloat : kDLFloat;
  return type.is_signed() ? kDLInt : kDLUInt;
}

DType type_from(DLDataType given) {
  for (const DType type : runtime::data_types) {
    if (given.code == code_of(type) && given.bits == type.bits && given.lanes == 1) return type;
  }
  throw InputError(fmt::format(
      "a DLPack tensor has type code {} with {} bits and {} lanes. Convert it to bool, an integer "
      "type, an fp8 type, f16, bf16, f32, f64, c64 or c128",
      given.code, given.bits, given.lanes));
}

// Gives a tensor back to its producer.
template <class Managed>
class Lease {
 public:
  explicit Lease(Managed* tensor) : tensor_(tensor) {
    if (tensor == nullptr) throw InputError("cannot import a DLPack tensor from a null pointer");
  }
  Lease(Lease&& other) noexcept
      : tensor_(std::exchange(other.tensor_, nullptr)), context_(other.context_) {}

  ~Lease() {
    if (tensor_ == nullptr || tensor_->deleter == nullptr) return;
    try {
      if (context_ != nullptr) context_->synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device runs nothing more.
    }
    tensor_->deleter(tensor_);
  }

  // With `waits`, the tensor goes back only after the work that is queued on its device.
  Array to_array(bool waits) && {
    bool read_only = false;
    if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
      if (const DLPackVersion version = tensor_->version; version.major != own_version.major) {
        throw InputError(fmt::format("a tensor has DLPack version {}.{}. Ask its producer for {}.x",
                                     version.major, version.minor, own_version.major));
      }
      read_only = (tensor_->flags & read_only_flag) != 0;
    }
    const Argument tensor(tensor_->dl_tensor);
    if (waits) context_ = &runtime::context_of(tensor.device);
    Array array = runtime::view_of(tensor, std::make_shared<Lease>(std::move(*this)));
    return read_only ? array.read_only() : std::move(array);
  }

 private:
  Managed* tensor_;
  runtime::Context* context_ = nullptr;
};

// The driver's handle. CUDA's for its per-thread stream is that stream's code.
void* stream_of(std::int64_t code, Device device) {
  const bool cuda = device.kind == Device::Kind::cuda;
  if (device.kind == Device::Kind::cpu) {
    throw InputError("the CPU has no streams. Leave out the consumer's stream code");
  }
  if (code == (cuda ? cuda_legacy_stream : 0)) return nullptr;
  if (code >= cuda_per_thread_stream + (cuda ? 0 : 1)) return reinterpret_cast<void*>(code);
  throw InputError(fmt::format(
      "{} is no stream code for {}. Give a stream's handle, -1 for no wait, or {}", code,
      device.name(),
      cuda ? "1 or 2 for the legacy or per-thread default stream" : "0 for the default stream"));
}

void hand_over(Device device, const Handover& handover) {
  runtime::check_stream(handover.producer, device);
  if (handover.consumer == no_stream) return;
  void* const consumer = handover.consumer ? stream_of(*handover.consumer, device) : nullptr;
  runtime::order_streams(device, handover.producer.handle(), consumer);
}

template <class Managed>
Managed* lend(const Array& array, const Handover& handover) {
  if (array.is_conjugated()) {
    throw InputError("DLPack cannot carry a conjugated view. Copy it first, with Array::to");
  }
  if (array.data() == nullptr && array.size() != 0) {
    throw InputError(
        "cannot export an array that has no data. Construct it with a shape and a type");
  }
  const DLDevice device = runtime::dlpack_device(array.device());
  hand_over(array.device(), handover);

  // The consumer gets its own shape and strides, as it may write to them.
  struct Loan {
    Array array;
    std::vector<std::int64_t> shape = array.shape();
    std::vector<std::int64_t> strides = array.strides();
    Managed managed{.dl_tensor = {.device = {kDLCPU, 0}}};
  };
  auto* const loan = new Loan{array};
  loan->managed.manager_ctx = loan;
  loan->managed.deleter = [](Managed* self) { delete static_cast<Loan*>(self->manager_ctx); };
  // The offset is in the pointer, as some consumers ignore `byte_offset`.
  loan->managed.dl_tensor = {.data = array.size() != 0 ? array.data() : nullptr,
                             .device = device,
                             .ndim = static_cast<int>(loan->shape.size()),
                             .dtype = runtime::dlpack_type(array.type()),
                             .shape = loan->shape.data(),
                             .strides = loan->strides.data()};
  return &loan->managed;
}

}  // namespace

namespace runtime {

Device device_from(const DLDevice& device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost: return {};
    case kDLCUDA:
    case kDLCUDAManaged: return {Device::Kind::cuda, device.device_id};
    case kDLROCM: return {Device::Kind::rocm, device.device_id};
    default:
      throw InputError(
          fmt::format("a DLPack tensor has device type {}. Move it to the CPU, CUDA or ROCm",
                      static_cast<int>(device.device_type)));
  }
}

DLDevice dlpack_device(Device device) {
  switch (device.kind) {
    case Device::Kind::cpu: return {kDLCPU, 0};
    case Device::Kind::cuda: return {kDLCUDA, device.index};
    case Device::Kind::rocm: return {kDLROCM, device.index};
    case Device::Kind::opencl: break;
  }
  throw InputError("DLPack cannot carry memory on " + device.name() + ". Copy it to the CPU");
}

DLDataType dlpack_type(DType type) { return {code_of(type), type.bits, 1}; }

Array borrow_dlpack(DLManagedTensor* tensor) { return Lease(tensor).to_array(false); }
Array borrow_dlpack(DLManagedTensorVersioned* tensor) { return Lease(tensor).to_array(false); }

}  // namespace runtime

Argument::Argument(const DLTensor& tensor)
    : type(type_from(tensor.dtype)),
      device(runtime::device_from(tensor.device)),
      strides(tensor.strides) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    throw InputError("a DLPack tensor has a negative rank or a null shape");
  }
  shape = {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
  if (tensor.data != nullptr) data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

Array from_dlpack(DLManagedTensor* tensor) { return Lease(tensor).to_array(true); }
Array from_dlpack(DLManagedTensorVersioned* tensor) { return Lease(tensor).to_array(true); }

std::optional<std::int64_t> dlpack_stream_code(Device device, const Stream& stream) {
  runtime::check_stream(stream, device);
  const DLDeviceType kind = runtime::dlpack_device(device).device_type;
  if (kind == kDLCPU) return std::nullopt;
  if (kind == kDLCUDA && stream.handle() == nullptr) return cuda_legacy_stream;
  return reinterpret_cast<std::int64_t>(stream.handle());
}

DLManagedTensor* to_dlpack(const Array& array, const Handover& handover) {
  if (array.is_read_only()) {
    throw InputError("a legacy DLPack tensor cannot be read-only. Use to_dlpack_versioned");
  }
  return lend<DLManagedTensor>(array, handover);
}

DLManagedTensorVersioned* to_dlpack_versioned(const Array& array, const Handover& handover) {
  auto* const managed = lend<DLManagedTensorVersioned>(array, handover);
  managed->version = own_version;
  managed->flags = array.is_read_only() ? read_only_flag : 0;
  return managed;
}

}  // namespace warpfold
