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

// The name and the tensors are for people; the hash tells formulas apart.
std::string describe(const std::string& name, const std::vector<Tensor>& tensors) {
  std::string formulas;
  for (const auto& definition : tensor::dependencies(tensors)) {
    formulas += describe(Tensor(definition, 0));
    tensor::for_each_expr(*definition, [&](const Expr& e) { formulas += e.to_string() + ";"; });
    if (!definition->reduction) continue;
    for (const Expr& e : definition->reduction->combiner->result) formulas += e.to_string() + ";";
  }
  std::string text = word(name);
  for (const Tensor& tensor : tensors) text += " " + describe(tensor);
  return text + " " + codegen::strong_hash({formulas}).substr(0, hash_digits);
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
  State state{target.name() + " | " + describe(name, tensors)};
  if (const auto found = records->find(state.work); found != records->end()) {
    state.values = found->second;
    if (current_trial == nullptr)
      driver::note_record(tuning::records_file(), state.work, state.values);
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
