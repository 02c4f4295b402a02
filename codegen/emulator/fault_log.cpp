#include "codegen/emulator/fault_log.h"

#include <fmt/format.h>

namespace warpfold::codegen::emulator {

void FaultLog::report(Fault::Kind kind, const std::string& buffer,
                      const std::function<std::string()>& message) {
  --patience_;
  const auto [found, added] = positions_.try_emplace({kind, kernel_, buffer}, faults_.size());
  if (added) {
    faults_.push_back({kind, (kernel_.empty() ? "" : "in kernel " + kernel_ + ", ") + message()});
    repeats_.push_back(0);
  } else {
    ++repeats_[found->second];
  }
}

std::vector<Fault> FaultLog::faults() const {
  std::vector<Fault> all = faults_;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (repeats_[i] > 0) all[i].message += fmt::format(" (and {} more like it)", repeats_[i]);
  }
  return all;
}

}  // namespace warpfold::codegen::emulator
