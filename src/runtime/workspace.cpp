#include "runtime/workspace.h"

#include <fmt/format.h>

namespace warpfold::runtime {
namespace {

/// Streams beyond this many take turns, so that short-lived streams cannot use up the memory.
constexpr int max_streams = 8;

Workspace& claim(GrowingList<Workspace>& kept, Context& context, void* stream) {
  int count = 0;
  Workspace* found = kept.find([&](Workspace& workspace) {
    if (&workspace.context != &context) return false;
    ++count;
    return workspace.stream == stream && workspace.claim();
  });
  if (found == nullptr && count >= max_streams) {
    found = kept.find(
        [&](Workspace& workspace) { return &workspace.context == &context && workspace.claim(); });
  }
  return found != nullptr ? *found : kept.add(context, stream);
}

}  // namespace

WorkspaceLease::WorkspaceLease(GrowingList<Workspace>& kept, Context& context, void* stream,
                               std::size_t bytes)
    : workspace_(claim(kept, context, stream)) {
  try {
    workspace_.stream = stream;
    // Equal handles prove no order: handles are reused, and one stands for each thread's stream.
    if (workspace_.last_use) {
      context.wait(stream, workspace_.last_use.get());
    } else {
      workspace_.last_use = context.create_event();
    }
    if (workspace_.bytes < bytes) {
      workspace_.bytes = 0;
      workspace_.memory.reset();
      workspace_.memory = context.allocate(bytes);
      workspace_.bytes = bytes;
    }
  } catch (...) {
    workspace_.release();
    throw;
  }
}

WorkspaceLease::~WorkspaceLease() {
  try {
    workspace_.context.record(workspace_.last_use.get(), workspace_.stream);
  } catch (const Error&) {
    // Without the event it cannot be shared safely. Freeing it waits for the launches.
    workspace_.bytes = 0;
    workspace_.memory.reset();
  }
  workspace_.release();
}

Scratch::Scratch(std::string_view user, const Allocator& allocator, GrowingList<Workspace>& kept,
                 Context& context, void* stream, std::size_t bytes) {
  if (allocator) {
    std::size_t space = bytes + max_alignment;
    data_ = allocated_.emplace(allocator({static_cast<std::int64_t>(space)}, u8)).data();
    std::align(max_alignment, bytes, data_, space);
    return;
  }
  // A replay could not take its turn with the other users of leased memory.
  if (context.capturing(stream)) {
    throw InputError(fmt::format(
        "a graph cannot capture {}, which needs a workspace. Pass one in RunOptions. In Python, "
        "capture the current stream of a library that lends its allocator, as PyTorch does",
        user));
  }
  data_ = lease_.emplace(kept, context, stream, bytes).data();
}

}  // namespace warpfold::runtime
