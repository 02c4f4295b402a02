// Random schedules.
#pragma once

#include <string>
#include <vector>

#include "tests/scheduling/fuzz/problem.h"
#include "warpfold/compile.h"

namespace warpfold::fuzz {

struct RandomSchedule {
  Schedule schedule;
  std::vector<std::string> steps;  ///< The calls that made it.
  /// Of every illegal schedule that was tried. If `legal` is false, the last is of this one.
  std::vector<std::string> refusals;
  bool legal = true;
};

/// Schedules one stage after another, from the last. A choice that is refused is usually taken back
/// and made again, so most results are legal. Any error but a ScheduleError passes through, with
/// `result.steps` leading up to it.
void schedule_randomly(const Problem& problem, const Target& target, Random& random,
                       RandomSchedule& result);

}  // namespace warpfold::fuzz
