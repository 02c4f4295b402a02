// Runs the code that a GPU back end generated, on the host. No LLVM type appears here.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "codegen/backend.h"
#include "codegen/emulator/guards.h"
#include "warpfold/check.h"

namespace warpfold::codegen::emulator {

/// A module whose launch `i` runs function `i` of `program`, which has been through the passes, on
/// CPU memory. It looks only for faults that cost nothing to find, and throws the first as Error.
std::unique_ptr<runtime::Module> load(const Backend& backend, const ir::Program& program,
                                      const ir::TargetInfo& target);

struct Findings {
  std::vector<Fault> faults;
  Counters counters;
  bool finished = true;  ///< False if a kernel had to be abandoned.
};

/// Watches one call of a kernel at a time, from one thread.
class Checker {
 public:
  Checker();
  ~Checker();

  /// As emulator::load, with every check. The module reports here and must not outlive this.
  /// Unless `used` is null, it gets what the assembler says of each kernel.
  std::unique_ptr<runtime::Module> load(const Backend& backend, const ir::Program& program,
                                        const ir::TargetInfo& target, Guards guards,
                                        std::vector<Resources>* used);
  /// Call these before and after each call of the kernel. See Run::seed.
  void start(std::uint64_t seed, std::int64_t loop_limit);
  Findings finish();
  /// The totals so far, between those two.
  Counters counters() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warpfold::codegen::emulator
