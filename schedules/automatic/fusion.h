// Which stages the automatic schedule puts in one kernel.
#pragma once

#include <cstddef>
#include <functional>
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

/// `root`, which is one of `nodes`, with the earlier stages that `may_join` and can share its
/// kernel. A stage that other kernels read stays out.
Fusion fuse(const scheduling::Node& root, const std::vector<scheduling::Node>& nodes,
            const std::function<bool(const scheduling::Node&)>& may_join);

}  // namespace warpfold::ops
