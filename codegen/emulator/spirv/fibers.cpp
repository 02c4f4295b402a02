#include "codegen/emulator/spirv/fibers.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "warpfold/error.h"

namespace warpfold::codegen::emulator::spirv {
namespace {

namespace context = boost::context::detail;

thread_local Fibers own;

}  // namespace

Fibers& Fibers::reserve(int count, std::size_t stack_bytes, void (*work)()) {
  // Stacks a whole number of pages apart would share a few sets of the cache.
  constexpr std::size_t step = 1 << 16;
  constexpr std::size_t stagger = 5 * 64;
  const std::size_t stride = std::max((stack_bytes + step) / step * step + stagger, own.stride_);
  const std::size_t capacity = std::max(std::bit_ceil<std::size_t>(count), own.capacity_);
  if (stride != own.stride_ || capacity != own.capacity_) {
    own.abandon();
    const std::size_t bytes = stride * capacity;
    void* stacks = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (stacks == MAP_FAILED) {
      throw Error("the emulator has no memory for a block's stacks. Use smaller local buffers");
    }
    own.stacks_.reset(static_cast<std::byte*>(stacks), [bytes](void* p) { munmap(p, bytes); });
    own.fibers_.reserve(capacity);
    own.idle_.reserve(capacity);
    own.stride_ = stride;
    own.capacity_ = capacity;
  }
  own.work_ = work;
  own.running_ = own.home();
  return own;
}

Fibers::Context* Fibers::acquire() {
  if (idle_.empty()) {
    std::byte* top = stacks_.get() + (fibers_.size() + 1) * stride_;
    return &fibers_.emplace_back(context::make_fcontext(top, stride_, enter));
  }
  Context* fiber = idle_.back();
  idle_.pop_back();
  return fiber;
}

// Whoever is resumed records where the fiber that it replaces has stopped.

void Fibers::switch_to(Context* fiber) {
  if (fiber == running_) return;
  Context* self = std::exchange(running_, fiber);
  const context::transfer_t from = context::jump_fcontext(*fiber, static_cast<void*>(self));
  *static_cast<Context*>(from.data) = from.fctx;
}

void Fibers::enter(context::transfer_t from) {
  *static_cast<Context*>(from.data) = from.fctx;
  for (;;) own.work_();
}

void Fibers::abandon() { *this = {}; }

bool Fibers::on_stack(const std::byte* address, std::size_t bytes) const {
  const std::byte* bottom = stacks_.get() + (running_ - fibers_.data()) * stride_;
  return address >= bottom && address <= bottom + stride_ - bytes;
}

}  // namespace warpfold::codegen::emulator::spirv
