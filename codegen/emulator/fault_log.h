#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "warpfold/check.h"

namespace warpfold::codegen::emulator {

/// Keeps the first fault of each kind for each buffer of each kernel, and counts the rest.
class FaultLog {
 public:
  /// The run stops after `patience` faults.
  explicit FaultLog(std::int64_t patience) : patience_(patience) {}

  /// Names the kernel that later faults are in, or none.
  void enter(std::string kernel) { kernel_ = std::move(kernel); }

  void report(Fault::Kind kind, const std::string& buffer,
              const std::function<std::string()>& message);
  void stop() { patience_ = 0; }
  bool stopped() const { return patience_ <= 0; }

  std::vector<Fault> faults() const;

 private:
  std::int64_t patience_;
  std::string kernel_;
  std::map<std::tuple<Fault::Kind, std::string, std::string>, std::size_t> positions_;
  std::vector<Fault> faults_;
  std::vector<std::int64_t> repeats_;
};

}  // namespace warpfold::codegen::emulator
