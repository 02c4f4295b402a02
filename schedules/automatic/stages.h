// Inlines a schedule's elementwise stages, and tracks which of the rest have a kernel.
#pragma once

#include <set>
#include <vector>

#include "schedules/automatic/fusion.h"

namespace warpfold::ops {

/// A schedule's stages as its kernels will see them: with the inlined ones substituted.
class Stages {
 public:
  /// Inlines every elementwise stage but the outputs, those too costly to compute again, and
  /// those that would make a kernel too large.
  explicit Stages(Schedule schedule);

  /// The last stage that is in no kernel yet; null if there is none.
  const scheduling::Node* next_root() const;
  /// `root` with the guests that it can take. A stage that other kernels read stays out.
  Fusion fuse_into(const scheduling::Node& root) const;
  /// For rows too long to keep: inlines the guests that would hold them, and leaves the root alone.
  Fusion dissolve(const Fusion& fusion);
  void place(const Fusion& fusion);

 private:
  void inline_stage(scheduling::Node& node, const std::set<scheduling::Node*>& readers);

  Schedule schedule_;
  std::vector<scheduling::Node> nodes_;
  std::vector<bool> placed_;
  std::set<const scheduling::Node*> cuts_;  // Where a long chain is cut into kernels.
};

}  // namespace warpfold::ops
