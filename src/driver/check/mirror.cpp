#include "driver/check/mirror.h"

#include "driver/check/samples.h"
#include "runtime/arrays/layout.h"
#include "runtime/driver.h"

namespace warpfold::driver {
namespace {

/// A view like `model` whose lowest byte is the first of `bytes`.
Array laid_out_like(const Array& model, const Array& bytes) {
  return Array::view(bytes.data<std::byte>() - runtime::layout_of(model).reach()->low,
                     model.shape(), model.type(), bytes.device(), model.strides());
}

}  // namespace

Mirror::Mirror(const Array& view, Device device) : view_(view), array_(view) {
  if (device == Device{}) return;
  if (view.size() == 0) {
    array_ = view.to(device);
    return;
  }
  const auto [low, high] = *runtime::layout_of(view).reach();
  std::byte* const first = view.data<std::byte>() + low;
  const auto skew =
      static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(first) % runtime::max_alignment);
  bytes_ = Array({skew + high - low}, u8, device).slice(0, skew, skew + high - low);
  bytes_.copy_from(Array::view(first, {high - low}, u8));
  array_ = laid_out_like(view, bytes_);
}

void Mirror::write_back() const {
  if (bytes_.data() == nullptr) return;
  const Array bytes = bytes_.to({});
  fill(view_, laid_out_like(view_, bytes).to({}));
}

}  // namespace warpfold::driver
