// A local search over knobs, in which a candidate must win a race to become the best.
#include "warpfold/tune.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <random>
#include <set>

#include "driver/check/compare.h"
#include "driver/check/samples.h"
#include "driver/jit.h"
#include "runtime/arguments.h"
#include "runtime/module.h"
#include "runtime/timing.h"
#include "schedules/tuning/trial.h"

namespace warpfold {
namespace tuning {
namespace {

using Clock = std::chrono::steady_clock;
using Make = std::function<Operator(const Target&)>;
using Role = ir::ProgramParameter::Role;

constexpr double turn_ms = 2;
// A short race weeds out most candidates, and a long one must confirm a win.
constexpr int short_race = 5;
constexpr int long_race = 31;
constexpr double least_gain = 1.02;
// Draws that may find nothing new before one more knob is changed at a time.
constexpr int draws_per_distance = 300;

struct Candidate {
  Operator op;
  std::vector<Trial::Knob> knobs;
  Kernel kernel;

  // The knobs that differ from their usual values, under every piece of work that has any knob.
  Records records() const {
    Records all;
    for (const Trial::Knob& knob : knobs) {
      Values& values = all[knob.work];
      if (knob.value != knob.choices[0]) values[knob.name] = knob.value;
    }
    return all;
  }
};

Candidate schedule(const Make& make, const Target& target, Records wanted) {
  Trial trial(std::move(wanted));
  Operator op = make(target);
  return {std::move(op), std::move(trial.chosen)};
}

// One set of arguments on the device, on which all candidates are checked and timed.
class Track {
 public:
  Track(const Candidate& first, const Target& target, const TuneOptions& options)
      : device_{target.device_kind()}, options_{.threads = options.threads} {
    const ir::Program program = driver::lower(first.op, target);
    std::vector<Argument> inputs = options.inputs;
    driver::Samples samples;
    const std::vector<std::string> unknown =
        driver::unknown_sizes(program, {.sizes = options.sizes});
    if (!unknown.empty()) throw InputError(unknown.front());
    if (inputs.empty())
      samples = driver::generate_samples(first.op, program, {.sizes = options.sizes});
    for (std::size_t i = 0; i < samples.arguments.size(); ++i) {
      if (program.parameters[i].role != Role::output) inputs.push_back(samples.arguments[i]);
    }
    inputs_.reserve(inputs.size());
    for (Argument& input : inputs) {
      if (input.kind == Argument::Kind::tensor)
        input = inputs_.emplace_back(runtime::view_of(input).to(device_));
    }
    outputs_ = first.kernel.allocate_outputs(inputs);
    arguments_ = runtime::with_outputs(runtime::plan_of(first.kernel), inputs, outputs_);
    for (std::size_t i = 0; i < program.parameters.size(); ++i) {
      if (program.parameters[i].role != Role::output) continue;
      results_.push_back(first.op.variants()[0].parameters[i].tensor);
    }
    expected_ = run(first.kernel);
    calls_ = static_cast<int>(std::clamp(turn_ms / time(first.kernel), 1.0, 1e4));
  }

  bool agrees(const Kernel& kernel) const {
    const std::vector<Array> got = run(kernel);
    for (std::size_t i = 0; i < got.size(); ++i) {
      double error = 0;
      if (driver::compare_with_reference(results_[i], got[i], {expected_[i]}, {}, error))
        return false;
    }
    return true;
  }

  double time(const Kernel& kernel) const {
    return runtime::time_batch(device_, [&] { kernel.run(arguments_, options_); }, calls_);
  }

  // How many times as fast `challenger` was in each round, in ascending order.
  std::vector<double> race(const Kernel& holder, const Kernel& challenger, int rounds) const {
    std::vector<double> ratios;
    for (int round = 0; round < rounds; ++round) {
      const bool swapped = round % 2 != 0;
      const double first = time(swapped ? challenger : holder);
      const double second = time(swapped ? holder : challenger);
      ratios.push_back(swapped ? second / first : first / second);
    }
    std::ranges::sort(ratios);
    return ratios;
  }

 private:
  // From spoilt outputs, so that an element that is never written shows.
  std::vector<Array> run(const Kernel& kernel) const {
    for (const Array& output : outputs_) {
      const Array spoilt(output.shape(), output.type());
      driver::spoil(spoilt, 0);
      output.copy_from(spoilt);
    }
    kernel.run(arguments_, options_);
    synchronize(device_);
    std::vector<Array> copies;
    for (const Array& output : outputs_) copies.push_back(output.to({}));
    return copies;
  }

  Device device_;
  RunOptions options_;
  std::vector<Array> inputs_;
  std::vector<Array> outputs_;
  std::vector<Argument> arguments_;
  std::vector<Tensor> results_;
  std::vector<Array> expected_;
  int calls_ = 1;
};

// Settings that have not been tried, those nearest to the best first.
class Neighbours {
 public:
  std::optional<Records> next(const Candidate& best) {
    const Records centre = best.records();
    tried_.insert(centre);
    for (std::size_t distance = 1; distance <= best.knobs.size(); ++distance) {
      for (int draw = 0; draw < draws_per_distance; ++draw) {
        Records records = centre;
        for (std::size_t changed = 0; changed < distance; ++changed) {
          const Trial::Knob& knob = best.knobs[random_() % best.knobs.size()];
          const std::size_t choice = random_() % knob.choices.size();
          records[knob.work][knob.name] = knob.choices[choice];
          if (choice == 0) records[knob.work].erase(knob.name);
        }
        if (tried_.insert(records).second) return records;
      }
    }
    return std::nullopt;
  }

 private:
  std::set<Records> tried_;
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): runs must be repeatable.
};

// Whether it is faster by the least gain as a rule, and faster at all in three rounds of four.
bool wins(const std::vector<double>& ratios) {
  return ratios[ratios.size() / 2] > least_gain && ratios[ratios.size() / 4] > 1;
}

}  // namespace
}  // namespace tuning

TuneReport tune(const std::function<Operator(const Target&)>& make, const Target& target,
                const TuneOptions& options) {
  using namespace tuning;
  const Clock::time_point began = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - began).count(); };
  if (!(options.seconds > 0)) throw InputError("tuning needs a time of more than 0 seconds");
  if (!target.has_device()) {
    throw Error(fmt::format(
        "no device here runs {}, and only a device gives times. Tune on a host that has one",
        target.name()));
  }
  TuneReport report{.file = records_file()};
  if (report.file.empty())
    throw InputError("there is no tuning file. Set WARPFOLD_TUNING to a path");
  Candidate best = schedule(make, target, *read_records(report.file));
  if (best.knobs.empty()) throw InputError("this operator's schedule has no knobs to tune");
  update_records(report.file, {});  // Finds out now if it cannot be written.
  const Kernel start = best.kernel = compile(best.op, target);
  const Track track(best, target, options);
  report.before_ms = std::min(track.time(start), track.time(start));

  const auto update = [&] {
    report.seconds = seconds();
    report.knobs.clear();
    for (const Trial::Knob& knob : best.knobs) report.knobs[knob.name] = knob.value;
    return (!options.progress || options.progress(report)) && report.seconds < options.seconds;
  };
  Neighbours neighbours;
  while (update()) {
    const std::optional<Records> wanted = neighbours.next(best);
    if (!wanted) break;
    std::optional<Candidate> next;
    try {
      next = schedule(make, target, *wanted);
      next->kernel = compile(next->op, target);
      if (!track.agrees(next->kernel)) {
        ++report.wrong;
        continue;
      }
    } catch (const InputError&) {
      ++report.refused;
      continue;
    }
    ++report.candidates;
    if (!wins(track.race(best.kernel, next->kernel, short_race)) ||
        !wins(track.race(best.kernel, next->kernel, long_race))) {
      continue;
    }
    const std::vector<double> overall = track.race(start, next->kernel, long_race);
    if (!wins(overall)) continue;
    best = *std::move(next);
    report.speedup = overall[overall.size() / 2];
    update_records(report.file, best.records());
  }
  return report;
}

}  // namespace warpfold
