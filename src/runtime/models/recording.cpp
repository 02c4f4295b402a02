#include "runtime/models/recording.h"

#include <fmt/core.h>

#include <array>
#include <bit>

#include "runtime/index_error.h"

namespace warpfold::runtime {
namespace {

using LaunchWords = std::array<std::int64_t, sizeof(CpuLaunch) / sizeof(std::int64_t)>;

}  // namespace

void Recording::add(const CpuLaunch& launch, std::span<const std::int64_t> arguments) {
  const auto own = std::bit_cast<LaunchWords>(launch);
  words_.insert(words_.end(), own.begin(), own.end());
  words_.push_back(std::ssize(arguments));
  words_.insert(words_.end(), arguments.begin(), arguments.end());
}

bool Recording::repeat(std::span<const std::int64_t> values, const RunOptions& options) {
  if (!is_complete_) return false;
  for (std::size_t i = 0; i < conditions_; i += 2) {
    if (values[words_[i]] != words_[i + 1]) return false;
  }
  error_ = 0;
  for (std::size_t i = conditions_; i < words_.size(); i += 1 + words_[i]) {
    LaunchWords own{};
    for (std::int64_t& word : own) word = words_[i++];
    std::bit_cast<CpuLaunch>(own).run(words_.data() + i + 1, options, *name_);
  }
  if (error_ != 0) report_index_error(*name_);
  return true;
}

void report_index_error(const std::string& name) {
  throw IndexError(
      fmt::format("{} met an index out of range. Run `check` on these inputs to see which", name));
}

}  // namespace warpfold::runtime
