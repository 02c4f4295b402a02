#include "runtime/workspace.h"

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

}  // namespace warpfold::runtime
