// The automatic schedule's tilings of one kernel.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "schedules/automatic/constants.h"
#include "schedules/automatic/fusion.h"

namespace warpfold::ops {

/// The choices that one variant makes where a tile depends on run-time sizes. Kernels whose
/// conditions follow from those of earlier ones add no variants.
class Choices {
 public:
  using Conditions = std::vector<Expr>;

  /// `path` holds the first choices to make; the first option is taken after those.
  Choices(Schedule schedule, std::vector<std::size_t> path, std::size_t most_variants);

  /// The position of the option that this variant takes, and now assumes. A call gets the first
  /// option whose conditions hold, so the last must have none.
  std::size_t choose(const std::vector<Conditions>& options);
  /// Whether this variant is for calls that meet the condition.
  bool holds(const Expr& condition) { return choose({{condition}, {}}) == 0; }
  /// Whether no call of this variant meets them all. Taking a later option does not show that:
  /// once there are too many variants, the last option serves every call.
  bool rules_out(const Conditions& conditions) const;
  /// The path of the next variant; empty after the last.
  std::vector<std::size_t> next_path() const;

 private:
  Schedule schedule_;
  std::vector<std::size_t> path_;
  std::size_t most_variants_;
  std::vector<std::size_t> widths_;  // How many options each choice had.
  Conditions assumed_;
  std::vector<Conditions> passed_over_;
};

/// The variant that is being written.
struct Context {
  /// Whether an output overwrites an input. Fusing a product could then read it too late.
  bool overwrites() const;
  bool is_in_place(const Tensor& output) const;

  Schedule& schedule;
  const Target& target;
  Choices& choices;
  const std::vector<Parameter>& parameters;
  Constants& constants;
  ConvAlgorithm algorithm;
};

}  // namespace warpfold::ops
