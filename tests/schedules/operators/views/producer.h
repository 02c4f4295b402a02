// Another library, as the producer of DLPack tensors.
#pragma once

#include <warpfold/dlpack.h>

#include <functional>

namespace warpfold::test {

/// `count` f32 with null strides. The deleter calls `on_release` and frees the struct.
template <class Managed>
Managed* produce(void* data, std::int64_t count, DLDevice device,
                 std::function<void()> on_release) {
  struct Owner {
    std::int64_t count;
    std::function<void()> on_release;
    Managed managed{.dl_tensor = {.device = {kDLCPU, 0}}};
  };
  auto* const owner = new Owner{count, std::move(on_release)};
  Managed& managed = owner->managed;
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) managed.version = {1, 0};
  managed.dl_tensor = {data, device, 1, {kDLFloat, 32, 1}, &owner->count};
  managed.manager_ctx = owner;
  managed.deleter = [](Managed* self) {
    const std::unique_ptr<Owner> freed(static_cast<Owner*>(self->manager_ctx));
    freed->on_release();
  };
  return &managed;
}

}  // namespace warpfold::test
