#include "codegen/llvm/start.h"

#include <fmt/core.h>
#include <llvm-c/ErrorHandling.h>
#include <llvm/Config/llvm-config.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <random>
#include <set>

#include "warpfold/error.h"

// LLVM names temporary files with this. It is all that the library would need of glibc 2.36, which
// Ubuntu 22.04 lacks. The version script keeps it from the rest of the process.
extern "C" std::uint32_t arc4random() noexcept { return std::random_device()(); }

namespace warpfold::codegen {

void start_llvm(std::string_view name) {
  // Announcing changes a list that LLVM reads without a lock, so it is done for all at once.
  static const std::vector<LlvmGenerator> generators = [] {
    LLVMInstallFatalErrorHandler(
        [](const char* reason) { throw Error(fmt::format("LLVM failed: {}", reason)); });
    std::vector<LlvmGenerator> all = llvm_generators();
    for (const LlvmGenerator& generator : all) generator.announce();
    return all;
  }();
  const auto found = std::ranges::find(generators, name, &LlvmGenerator::name);
  if (found == generators.end()) {
    throw Error(fmt::format("LLVM's {} code generator is not in this build", name));
  }
  static std::mutex mutex;
  static std::set<std::string_view> started;
  const std::scoped_lock lock(mutex);
  if (!started.insert(found->name).second) return;
  for (const auto start : found->start) start();
}

std::string_view host_generator() { return WARPFOLD_HOST_GENERATOR; }

std::string llvm_version() { return "LLVM " LLVM_VERSION_STRING; }

}  // namespace warpfold::codegen
