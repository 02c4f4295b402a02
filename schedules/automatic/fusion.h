// Which stages the automatic schedule puts in one kernel.
#pragma once

#include <cstddef>
#include <set>
#include <vector>

#include "schedules/tiling/rows.h"
#include "scheduling/graph.h"

namespace warpfold::ops {

/// A stage of a kernel, or a tensor that the kernel streams through.
struct Member {
  /// Whether it has every axis of the kernel, rather than one value for each row.
  bool is_whole() const;

  Tensor tensor;
  const scheduling::Node* node = nullptr;  ///< Null for a stream.
  /// Its own axis for each of the kernel's; undefined where it has none.
  std::vector<Var> axes;
};

/// A tensor in global memory, of which the kernel reads one element at each point.
struct Stream {
  Tensor tensor;
  std::vector<std::size_t> axes;     ///< The kernel's axis for each dimension.
  std::vector<std::size_t> readers;  ///< Positions among the members.
  bool is_private = false;           ///< No other kernel reads it.
};

/// Stages that can share a kernel, because they all work along the same rows.
struct Fusion {
  const Member& root() const { return members.front(); }
  /// Whether the stages reduce or scan. If not, they are elementwise and there are no rows.
  bool combines() const;

  /// The root, and then its guests, readers first.
  std::vector<Member> members;
  /// Of the kernel's axes: the root's, and then any that only its guests reduce over.
  Shape sizes;
  std::vector<bool> along;  ///< Whether each runs along a row.
  bool ragged = false;      ///< Rows differ in length.
  std::vector<Stream> streams;
};

Along role_of(const scheduling::Node& node);
/// A rough count of the instructions for each element.
int cost_of(const scheduling::Node& node);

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
