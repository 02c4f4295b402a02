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

  const std::vector<scheduling::Node>& nodes() const { return nodes_; }
  /// Whether one of those is neither inlined nor in a kernel yet.
  bool needs_kernel(const scheduling::Node& node) const;
  /// How many distinct reads of a tensor the stages that are not inlined make.
  std::size_t count_reads(const scheduling::Key& read) const;

  /// The last stage that is in no kernel yet; null if there is none.
  const scheduling::Node* next_root() const;
  /// `root` with the guests that it can take. A stage that other kernels read stays out.
  Fusion fuse_into(const scheduling::Node& root) const;
  std::optional<Fusion> fuse_with_column_sums(const scheduling::Node& sums) const;
  /// For rows too long to keep: inlines the guests that would hold them, and leaves the root alone.
  Fusion dissolve(const Fusion& fusion);
  void place(const Fusion& fusion);
  void place(const scheduling::Node& node) { placed_[&node - nodes_.data()] = true; }

 private:
  bool may_join(const scheduling::Node& node) const;

  Schedule schedule_;
  std::vector<scheduling::Node> nodes_;
  std::vector<bool> placed_;
  std::set<const scheduling::Node*> cuts_;  // Where a long chain is cut into kernels.
};

}  // namespace warpfold::ops
