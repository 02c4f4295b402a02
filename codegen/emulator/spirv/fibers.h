// Stacks for the threads of a block to wait on.
#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <cstddef>
#include <memory>
#include <vector>

namespace warpfold::codegen::emulator::spirv {

/// A fiber calls `work` again and again, so one that is released can serve any later thread. These
/// are Boost's bare contexts: its `fiber` unwinds a stack that is given up, which generated code
/// does not allow.
class Fibers {
 public:
  using Context = boost::context::detail::fcontext_t;

  /// The calling thread's own, with room for `count` fibers at once.
  static Fibers& reserve(int count, std::size_t stack_bytes, void (*work)());

  /// The fiber that was released last, or a new one.
  Context* acquire();
  void release(Context* fiber) { idle_.push_back(fiber); }
  /// Suspends the running fiber, or the thread's own stack, and resumes `fiber`.
  void switch_to(Context* fiber);
  Context* home() { return &home_; }
  /// From home: forgets every fiber, wherever it stands.
  void abandon();

  /// Whether these bytes are on the running fiber's stack.
  bool on_stack(const std::byte* address, std::size_t bytes) const;

 private:
  static void enter(boost::context::detail::transfer_t from);

  void (*work_)() = nullptr;
  std::size_t stride_ = 0;
  std::size_t capacity_ = 0;
  std::shared_ptr<std::byte> stacks_;
  std::vector<Context> fibers_;
  std::vector<Context*> idle_;
  Context home_ = nullptr;
  Context* running_ = nullptr;
};

}  // namespace warpfold::codegen::emulator::spirv
