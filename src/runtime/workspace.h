// The workspaces that a kernel keeps for callers who bring none.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "runtime/containers.h"
#include "runtime/driver.h"

namespace warpfold::runtime {

struct Workspace : Claimable {
  Workspace(Context& context, void* stream) : context(context), stream(stream) {}

  Context& context;
  std::atomic<void*> stream;       ///< The one that used it last.
  std::shared_ptr<void> last_use;  ///< An event after that use.
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

/// Holds a workspace while a call queues its launches. Whoever gets it next is queued after them.
class WorkspaceLease {
 public:
  WorkspaceLease(GrowingList<Workspace>& kept, Context& context, void* stream, std::size_t bytes);
  WorkspaceLease(const WorkspaceLease&) = delete;
  WorkspaceLease& operator=(const WorkspaceLease&) = delete;
  ~WorkspaceLease();

  void* data() const { return workspace_.memory.get(); }

 private:
  Workspace& workspace_;
};

}  // namespace warpfold::runtime
