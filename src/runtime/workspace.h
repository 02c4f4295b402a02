// Scratch memory for callers who bring no workspace.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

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

/// Scratch memory for as long as one call queues its launches: from the caller's allocator if there
/// is one, and otherwise leased from `kept`.
class Scratch {
 public:
  /// `user` names the kernel or model, for the error if a graph would capture leased memory.
  Scratch(std::string_view user, const Allocator& allocator, GrowingList<Workspace>& kept,
          Context& context, void* stream, std::size_t bytes);

  /// Aligned to max_alignment.
  void* data() const { return data_; }

 private:
  std::optional<Array> allocated_;
  std::optional<WorkspaceLease> lease_;
  void* data_ = nullptr;
};

}  // namespace warpfold::runtime
