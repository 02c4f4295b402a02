#include "driver/tuning_warnings.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <utility>

#include "warpfold/tune.h"

namespace warpfold {
namespace {

struct Use {
  std::string file;
  std::map<std::string, int> record;
  std::map<std::string, std::set<int>> knobs;
};

struct Ledger {
  std::mutex mutex;
  std::atomic<bool> pending = false;
  std::map<std::string, Use> uses;  // By work, since the warnings were last taken.
  std::set<std::string> given;
};

Ledger& ledger() {
  static auto* const instance = new Ledger;
  return *instance;
}

// Empty if the schedule took the value.
std::string complaint(const Use& use, const std::string& knob, int value) {
  if (const auto asked = use.knobs.find(knob); asked != use.knobs.end()) {
    if (asked->second.contains(value)) return "";
    return fmt::format("that knob takes {}", fmt::join(asked->second, ", "));
  }
  std::vector<std::string> names;
  for (const auto& [name, choices] : use.knobs) names.push_back(name);
  if (names.empty()) return "its schedule asked for no knob";
  return fmt::format("there is no such knob, only {}", fmt::join(names, ", "));
}

}  // namespace

void driver::note_record(const std::string& file, const std::string& work,
                         const std::map<std::string, int>& record) {
  const std::scoped_lock lock(ledger().mutex);
  Use& use = ledger().uses[work];
  use.file = file;
  use.record = record;
  ledger().pending = true;
}

void driver::note_knob(const std::string& work, const std::string& knob,
                       const std::vector<int>& choices) {
  const std::scoped_lock lock(ledger().mutex);
  const auto use = ledger().uses.find(work);
  if (use != ledger().uses.end()) use->second.knobs[knob].insert(choices.begin(), choices.end());
}

std::vector<std::string> take_tuning_warnings() {
  if (!ledger().pending) return {};
  const std::scoped_lock lock(ledger().mutex);
  ledger().pending = false;
  std::vector<std::string> warnings;
  for (const auto& [work, use] : std::exchange(ledger().uses, {})) {
    for (const auto& [knob, value] : use.record) {
      const std::string problem = complaint(use, knob, value);
      if (problem.empty()) continue;
      std::string text = fmt::format("{}: {}={} for {} is ignored: {}. Mend or delete it", use.file,
                                     knob, value, work, problem);
      if (ledger().given.insert(text).second) warnings.push_back(std::move(text));
    }
  }
  return warnings;
}

}  // namespace warpfold
