#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "codegen/emulator/source.h"
#include "warpfold/check.h"

namespace warpfold::codegen::emulator {

/// Keeps the first fault of each kind for each buffer of each kernel, and counts the rest.
class FaultLog {
 public:
  /// The run stops after `patience` faults.
  explicit FaultLog(std::int64_t patience) : patience_(patience) {}

  /// The kernel that later faults are in, or null.
  void enter(const Source* source) { source_ = source; }
  /// "`x[i] = 0` (statement 3)", for a debug line of that kernel.
  std::string quote(int statement) const;

  void report(Fault::Kind kind, const void* buffer, const std::function<std::string()>& message);
  void stop() { patience_ = 0; }
  bool stopped() const { return patience_ <= 0; }

  std::vector<Fault> faults() const;

 private:
  std::int64_t patience_;
  const Source* source_ = nullptr;
  std::map<std::tuple<Fault::Kind, const Source*, const void*>, std::size_t> positions_;
  std::vector<Fault> faults_;
  std::vector<std::int64_t> repeats_;
};

}  // namespace warpfold::codegen::emulator
