// Which stages the automatic schedule puts in one kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "scheduling/graph.h"
#include "tensor/index.h"

namespace warpfold::ops {

/// What a stage does along each row.
enum class Along : std::uint8_t { maps, reduces, scans };

/// A stage of a kernel, or a tensor that the kernel streams through.
struct Member {
  /// Whether it has every axis of the kernel, rather than one value for each row.
  bool is_whole() const;

  Tensor tensor;
  const scheduling::Node* node = nullptr;  ///< Null for a stream.
  /// Its own axis for each of the kernel's; undefined where it has none.
  std::vector<Var> axes;
};

/// A tensor in global memory, which the kernel reads by its own axes.
struct Stream {
  Tensor tensor;
  std::vector<std::size_t> axes;     ///< The kernel's axis for each dimension.
  std::vector<std::size_t> readers;  ///< The positions of the members that read it so.
  std::vector<Tensor> stages;        ///< Those members, and the column sums if they read it so.
};

/// An axis of the root that is two of the kernel's, `outer` and the next, because each run of
/// `size` elements along it belongs to a row of its own. Group norm's channels are such an axis.
struct Groups {
  Var axis;
  Expr whole;  ///< Its size.
  std::size_t outer = 0;
  std::int64_t count = 0;
  Expr size;
};

/// Stages that can share a kernel, because they all work along the same rows.
struct Fusion {
  const Member& root() const { return members.front(); }
  /// Whether the stages reduce or scan. If not, they are elementwise and there are no rows.
  bool combines() const;
  bool has_rows() const;
  bool has_stage(const scheduling::Key& key) const;
  /// The index, at a point of the kernel's axes, of a dimension that runs along `axis`.
  Expr index_along(std::size_t axis, const Index& point) const;
  /// With the root's axis of groups, if there is one, written as two of the kernel's.
  Expr in_kernel_axes(const Expr& e) const;
  /// What a member reads, in the kernel's axes; only its reads of `tensor`, if that is given.
  std::vector<Expr> reads(const Member& member, const scheduling::Key& tensor = nullptr) const;

  /// The root, and then its guests, readers first.
  std::vector<Member> members;
  /// Of the kernel's axes: the root's, and then any that only its guests reduce over.
  Shape sizes;
  std::vector<bool> along;  ///< Whether each runs along a row.
  bool ragged = false;      ///< Rows differ in length.
  std::optional<Groups> groups;
  /// A later stage that sums over all the rows, as the gradient of a norm's scale does.
  std::optional<Member> column_sums;

  std::vector<Stream> streams;  ///< With an element for each of the kernel's.
  std::vector<Stream> factors;  ///< The same for all rows, such as a scale or a bias.
  std::vector<Stream> scalars;  ///< Inputs with at most one element for each row.
};

Along role_of(const scheduling::Node& node);
/// A rough count of the instructions for each element.
int cost_of(const scheduling::Node& node);

/// `root`, which is one of `nodes`, with the earlier stages that `may_join` and can share its
/// kernel. A stage that other kernels read stays out.
Fusion fuse(const scheduling::Node& root, const std::vector<scheduling::Node>& nodes,
            const std::function<bool(const scheduling::Node&)>& may_join);
/// The same for the stage before `sums`, if `sums` can be that kernel's column sums.
std::optional<Fusion> fuse_with_column_sums(
    const scheduling::Node& sums, const std::vector<scheduling::Node>& nodes,
    const std::function<bool(const scheduling::Node&)>& may_join);

}  // namespace warpfold::ops
