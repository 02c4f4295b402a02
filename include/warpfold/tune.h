#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "warpfold/compile.h"
#include "warpfold/knobs.h"

namespace warpfold {

struct TuneReport {
  double seconds = 0;  ///< Spent so far.
  int candidates = 0;  ///< That were timed.
  int refused = 0;     ///< That were illegal, or did not fit the device.
  int wrong = 0;       ///< That gave another result.
  double before_ms = 0;
  /// Of the best candidate over the start, from timing the two in turns. At least 1.
  double speedup = 1;
  std::map<std::string, int> knobs;  ///< The best candidate's.
  std::string file;                  ///< That holds the records.
};

struct TuneOptions {
  double seconds = 60;  ///< It ends sooner if it runs out of candidates.
  int threads = 0;      ///< As in RunOptions.
  /// The run-time sizes and scalars by name, for inputs that are generated.
  std::map<std::string, double> sizes;
  /// On the CPU: every argument but the outputs, or none to have them generated.
  std::vector<Argument> inputs;
  /// Called after each candidate. Returning false ends the search.
  std::function<bool(const TuneReport&)> progress;
};

/// Tries other values of the knobs that `make` chooses, on the target's device. Each gain goes to
/// the tuning file at once, and later calls of `make` pick it up.
TuneReport tune(const std::function<Operator(const Target&)>& make, const Target& target,
                const TuneOptions& options = {});

/// A message for each knob of the tuning file that its work did not ask for, as when the name is
/// mistyped. Each is given once, either here or in the notes of the next `check`.
std::vector<std::string> take_tuning_warnings();

}  // namespace warpfold
