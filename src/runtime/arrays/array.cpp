#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/arrays/layout.h"
#include "runtime/driver.h"
#include "runtime/half.h"
#include "runtime/types.h"

namespace warpfold {
namespace {

using runtime::context_of;
using runtime::layout_of;

std::string describe(DType type, std::span<const std::int64_t> shape) {
  return fmt::format("{} [{}]", type.name(), fmt::join(shape, ", "));
}

std::size_t bytes_of(const Array& array) { return array.size() * array.type().bytes(); }

std::int64_t checked_count(const std::vector<std::int64_t>& shape, DType type) {
  if (std::ranges::count(runtime::data_types, type) == 0)
    DType::parse(type.name());  // It explains.
  if (const auto count = runtime::element_count(shape, type.bytes())) return *count;
  throw InputError(
      fmt::format("an array cannot be {}: a size is negative or too large", describe(type, shape)));
}

int parts_of(DType type) { return type.is_complex() ? 2 : 1; }

/// Returns whether there is anything to copy.
bool check_copy(const Array& to, const Array& from) {
  if (to.type() != from.type() || to.shape() != from.shape()) {
    throw InputError(fmt::format("cannot copy an array of {} into one of {}",
                                 describe(from.type(), from.shape()),
                                 describe(to.type(), to.shape())));
  }
  if (to.size() == 0) return false;
  if (to.data() == nullptr || from.data() == nullptr) {
    throw InputError("cannot copy an array that has no data. Construct it with a shape and a type");
  }
  if (!layout_of(to).row_major())
    throw InputError("cannot copy into an array that is not row-major");
  if (to.is_conjugated() || to.is_read_only())
    throw InputError("cannot copy into a view that is conjugated or read-only");
  return true;
}

/// Copies the axes from `axis` on into row-major order, and returns the end of what it wrote.
std::byte* gather(std::byte* to, const std::byte* from, const runtime::Layout& layout,
                  std::size_t axis = 0) {
  if (axis == layout.shape.size()) {
    std::memcpy(to, from, layout.element_bytes);
    return to + layout.element_bytes;
  }
  for (std::int64_t i = 0; i < layout.shape[axis]; ++i) {
    to = gather(to, from + i * layout.strides[axis] * layout.element_bytes, layout, axis + 1);
  }
  return to;
}

void copy_and_wait(Device device, void* to, const void* from, std::size_t bytes) {
  runtime::Context& context = context_of(device);
  context.copy(to, from, bytes, nullptr);
  context.synchronize_stream(nullptr);
}

/// A row-major copy on the host.
Array pack(const Array& array) {
  const runtime::Layout layout = layout_of(array);
  const auto* first = array.data<const std::byte>();
  std::vector<std::byte> fetched;
  if (array.device() != Device{}) {
    const auto [low, high] = *layout.reach();
    fetched.resize(high - low);
    copy_and_wait(array.device(), fetched.data(), first + low, fetched.size());
    first = fetched.data() - low;
  }
  Array packed(array.shape(), array.type());
  gather(packed.data<std::byte>(), first, layout);
  const int bytes = layout.element_bytes;
  for (std::int64_t i = 0; array.is_conjugated() && i < packed.size(); ++i) {
    packed.data<std::byte>()[i * bytes + bytes - 1] ^= std::byte{0x80};  // The imaginary sign.
  }
  return packed;
}

/// Floats become integers by truncating and saturating, with NaN as 0.
std::uint64_t to_bits(DType type, double value) {
  if (type.is_float()) return runtime::float_to_bits(type, value);
  if (type.is_bool()) return value != 0;
  if (std::isnan(value)) return 0;
  const int digits = type.bits - (type.is_signed() ? 1 : 0);
  const double limit = std::ldexp(1, digits);
  if (value >= limit) return std::numeric_limits<std::uint64_t>::max() >> (64 - digits);
  if (value >= 0) return static_cast<std::uint64_t>(value);
  return type.is_signed() ? static_cast<std::int64_t>(std::max(value, -limit)) : 0;
}

double from_bits(DType type, std::uint64_t bits) {
  if (type.is_float()) return runtime::float_from_bits(type, bits);
  if (!type.is_signed()) return static_cast<double>(bits);
  const int unused = 64 - type.bits;
  return static_cast<double>(static_cast<std::int64_t>(bits << unused) >> unused);
}

}  // namespace

Array::Array(std::vector<std::int64_t> shape, DType type, Device device)
    : shape_(std::move(shape)), strides_(shape_.size()), type_(type), device_(device) {
  const std::int64_t count = checked_count(shape_, type);
  runtime::fill_row_major(shape_, strides_.data());
  runtime::Context& context = context_of(device);
  if (count != 0) data_ = context.allocate(count * type.bytes());
}

Array Array::view(void* data, std::vector<std::int64_t> shape, DType type, Device device,
                  std::vector<std::int64_t> strides) {
  return view({std::shared_ptr<void>(), data}, std::move(shape), type, device, std::move(strides));
}

Array Array::view(std::shared_ptr<void> data, std::vector<std::int64_t> shape, DType type,
                  Device device, std::vector<std::int64_t> strides) {
  const bool empty = checked_count(shape, type) == 0;
  if (strides.empty()) {
    strides.resize(shape.size());
    runtime::fill_row_major(shape, strides.data());
  }
  Array array;
  array.data_ = std::move(data);
  array.shape_ = std::move(shape);
  array.strides_ = std::move(strides);
  array.type_ = type;
  array.device_ = device;
  if (array.strides_.size() != array.shape_.size() || (!empty && !layout_of(array).reach())) {
    throw InputError(fmt::format("a view of {} cannot have strides [{}]",
                                 describe(type, array.shape_), fmt::join(array.strides_, ", ")));
  }
  if (array.data() == nullptr && !empty) {
    throw InputError(fmt::format("a view of {} needs data, but the pointer is null",
                                 describe(type, array.shape_)));
  }
  return array;
}

Array Array::from_values(std::vector<std::int64_t> shape, DType type,
                         const std::vector<double>& values) {
  if (const std::int64_t count = checked_count(shape, type) * parts_of(type);
      count != std::ssize(values)) {
    throw InputError(fmt::format("an array of {} takes {} values, not {}", describe(type, shape),
                                 count, values.size()));
  }
  Array array(std::move(shape), type);
  const DType part = type.part();
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t bits = to_bits(part, values[i]);
    std::memcpy(array.data<std::byte>() + i * part.bytes(), &bits, part.bytes());
  }
  return array;
}

std::int64_t Array::size() const { return *runtime::element_count(shape_, type_.bytes()); }

Array Array::to(Device device) const {
  Array copy(shape_, type_, device);
  copy.copy_from(*this);
  return copy;
}

void Array::copy_from(const Array& source) const {
  if (!check_copy(*this, source)) return;
  synchronize(source.device_);
  if (device_ != source.device_) synchronize(device_);
  const bool one_context =
      device_ == source.device_ || device_ == Device{} || source.device_ == Device{};
  const bool direct = one_context && !source.conjugated_ && layout_of(source).row_major() &&
                      !runtime::overlap(layout_of(*this), layout_of(source));
  const Array from = direct ? source : pack(source);
  copy_and_wait(device_ == Device{} ? from.device_ : device_, data(), from.data(), bytes_of(from));
}

void Array::copy_from(const Array& source, const Stream& stream) const {
  runtime::check_stream(stream, device_);
  if (!check_copy(*this, source)) return;
  if (source.device_ != device_ || source.conjugated_ || !layout_of(source).row_major() ||
      runtime::overlap(layout_of(*this), layout_of(source))) {
    throw InputError(
        "a queued copy needs two separate row-major arrays on one device. Copy without a stream");
  }
  context_of(device_).copy(data(), source.data(), bytes_of(source), stream.handle());
}

std::vector<double> Array::values() const {
  const Array host = to({});
  std::vector<double> values(size() * parts_of(type_));
  const DType part = type_.part();
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, host.data<std::byte>() + i * part.bytes(), part.bytes());
    values[i] = from_bits(part, bits);
  }
  return values;
}

}  // namespace warpfold
