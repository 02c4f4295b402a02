// The launches of one layer of a model on the CPU, kept so that the next run can repeat them.
//
// Between two runs of a layer, the weights of the others push its plan out of the cache. Checking
// its arguments and evaluating its formulas again would then cost a language model's step about as
// much as its attention does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/module.h"

namespace warpfold::runtime {

/// A launch of native code, without its arguments.
struct CpuLaunch {
  /// None if the module is not native code.
  static std::optional<CpuLaunch> of(const Module& module, const LaunchCall& call);
  /// `name` is the kernel's, for an error.
  void run(const std::int64_t* arguments, const RunOptions& options, const std::string& name) const;

  CpuFunction function;
  std::int64_t blocks;
  std::int64_t threads;
  std::int64_t scratch_bytes;
};

/// It must not move, since its launches hold the address of its error word.
class Recording {
 public:
  /// Forgets the launches.
  void clear() {
    is_complete_ = false;
    words_.clear();
  }
  /// The launches are only for runs in which `values` has `value` at this position.
  void depend_on(std::size_t position, std::int64_t value) {
    words_.insert(words_.end(), {static_cast<std::int64_t>(position), value});
    conditions_ = words_.size();
  }
  void add(const CpuLaunch& launch, std::span<const std::int64_t> arguments);
  /// `name` is the kernel's, and outlives this.
  void complete(const std::string& name) {
    name_ = &name;
    is_complete_ = true;
  }
  std::int32_t& error_word() { return error_; }

  /// Runs the launches again. Returns false, having done nothing, if they are not for these values.
  bool repeat(std::span<const std::int64_t> values, const RunOptions& options);

 private:
  /// Pairs of a position and a value. Then for each launch a CpuLaunch, a count and its arguments.
  std::vector<std::int64_t> words_;
  std::size_t conditions_ = 0;
  const std::string* name_ = nullptr;
  std::int32_t error_ = 0;
  bool is_complete_ = false;
};

/// run_layer, which also adds its launches to `recording` and completes that, if they are native.
void record_layer(const Kernel& kernel, std::string_view layer, std::span<const Argument> arguments,
                  const RunOptions& options, Recording& recording);

/// Throws the error for a kernel on the host that has set its error word.
[[noreturn]] void report_index_error(const std::string& name);

}  // namespace warpfold::runtime
