#include "codegen/emulator/fault_log.h"

#include <fmt/format.h>

#include <future>

#include "ir/text.h"

namespace warpfold::codegen::emulator {

std::string FaultLog::quote(int statement) const {
  if (statement < 1 || statement > std::ssize(source_->statements)) {
    return "a statement that the optimiser moved";
  }
  constexpr std::size_t longest = 200;
  const auto [stmt, number] = source_->statements[statement - 1];
  // Faults are found on a fiber, whose stack is too small to print a deep expression.
  const std::string text =
      std::async(std::launch::async, [at = stmt] { return ir::to_text(*at); }).get();
  return fmt::format("`{}{}` (statement {})", text.substr(0, longest),
                     text.size() > longest ? "..." : "", number);
}

void FaultLog::report(Fault::Kind kind, const void* buffer,
                      const std::function<std::string()>& message) {
  --patience_;
  const auto [found, added] = positions_.try_emplace({kind, source_, buffer}, faults_.size());
  if (added) {
    faults_.push_back({kind, (source_ ? "in kernel " + source_->name + ", " : "") + message()});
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
