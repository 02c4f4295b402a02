#include "warpfold/knobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "codegen/hash.h"
#include "driver/tuning_warnings.h"
#include "schedules/tuning/trial.h"
#include "tensor/definition.h"

namespace warpfold {
namespace {

constexpr std::size_t hash_digits = 8;
// Ends every key. Raise it when the library's formulas change, and with them their hashes.
constexpr std::string_view edition = "/2";

thread_local tuning::Trial* current_trial = nullptr;

// Free of what the tuning file gives a meaning to.
std::string word(std::string text) {
  std::ranges::replace_if(
      text,
      [](unsigned char c) { return std::isgraph(c) == 0 || c == '|' || c == '#' || c == '='; },
      '_');
  return text;
}

std::string describe(const Tensor& tensor) {
  std::vector<std::string> sizes;
  for (const Expr& size : tensor.shape()) sizes.push_back(size.to_string());
  return word(fmt::format("{}[{}]", tensor.type().name(), fmt::join(sizes, ",")));
}

std::string hash_of_formulas(const std::vector<Tensor>& tensors) {
  std::string formulas;
  for (const auto& definition : tensor::dependencies(tensors)) {
    formulas += describe(Tensor(definition, 0));
    tensor::for_each_expr(*definition, [&](const Expr& e) { formulas += e.to_string() + ";"; });
    if (!definition->reduction) continue;
    for (const Expr& e : definition->reduction->combiner->result) formulas += e.to_string() + ";";
  }
  return codegen::strong_hash({formulas}).substr(0, hash_digits);
}

// Finds a record of another edition, whose hash may be out of date, by the rest of its key.
tuning::Values inherited(const tuning::Records& records, const std::string& prefix,
                         const std::string& shapes) {
  for (const auto& [key, values] : records) {
    if (key.ends_with(edition) || !key.starts_with(prefix + " ")) continue;
    if (key.substr(0, key.rfind(' ')).ends_with(shapes)) return values;
  }
  return {};
}

}  // namespace

tuning::Trial::Trial(Records wanted)
    : wanted(std::make_shared<Records>(std::move(wanted))),
      outer_(std::exchange(current_trial, this)) {}

tuning::Trial::~Trial() { current_trial = outer_; }

struct Knobs::State {
  std::string work;
  tuning::Values values;
};

Knobs::Knobs(const std::string& name, const std::vector<Tensor>& tensors, const Target& target) {
  const auto records = current_trial != nullptr ? current_trial->wanted
                                                : tuning::read_records(tuning::records_file());
  if (current_trial == nullptr && records->empty()) return;
  const auto prefix = [&](const std::string& text) {
    return tuning::recorded_name(target.name()) + " | " + word(text);
  };
  std::string shapes;
  for (const Tensor& tensor : tensors) shapes += " " + describe(tensor);
  const std::string key = prefix(name) + shapes + " " + hash_of_formulas(tensors);
  State state{key + std::string(edition)};
  const auto found = records->find(records->contains(state.work) ? state.work : key);
  if (found != records->end()) {
    state.values = found->second;
    if (current_trial == nullptr)
      driver::note_record(tuning::records_file(), state.work, state.values);
  } else if (!tensors.empty()) {
    // An operator that had a schedule of its own was recorded under the name of its result.
    state.values = inherited(*records, prefix(tensors.back().name()), shapes);
    if (state.values.empty()) state.values = inherited(*records, prefix(name), shapes);
  }
  state_ = std::make_shared<const State>(std::move(state));
}

int Knobs::choose(const std::string& knob, int usual, const std::vector<int>& others) const {
  if (!state_) return usual;
  const std::string name = word(knob);
  const auto found = state_->values.find(name);
  const bool offered =
      found != state_->values.end() && std::ranges::count(others, found->second) > 0;
  const int value = offered ? found->second : usual;
  std::vector<int> choices{usual};
  std::ranges::remove_copy(others, std::back_inserter(choices), usual);
  driver::note_knob(state_->work, name, choices);
  if (current_trial != nullptr) {
    current_trial->chosen.push_back({state_->work, name, std::move(choices), value});
  }
  return value;
}

}  // namespace warpfold
