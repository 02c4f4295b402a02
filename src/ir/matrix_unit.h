// A chip's instructions for a warp's matrix product, as data.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "warpfold/expr.h"
#include "warpfold/target.h"

namespace warpfold::ir {

/// Which elements of a factor each lane holds. Every bit that is set in the lane's number, or in
/// the element's position among the lane's, moves the element by one offset.
struct FragmentLayout {
  struct Offset {
    int outer = 0;  ///< Along the left factor's rows, or the right one's columns.
    int depth = 0;

    friend bool operator==(Offset, Offset) = default;
  };

  std::vector<Offset> lane_bits;  ///< The lowest first.
  std::vector<Offset> element_bits;
};

/// Multiplies `depth` steps into one block of the target's LaneLayout.
struct MatrixUnit {
  /// A call, on whole vectors, of the sums, the left fragment and the right one. It gives new sums.
  /// Empty if only a group of warps has it.
  std::string instruction;
  DType left;
  DType right;
  DType sum;
  int depth = 0;
  FragmentLayout left_layout;
  FragmentLayout right_layout;
  /// A block may take several instructions. The sums are then cut into `column_parts`, the left
  /// fragment into `depth_parts`, and the right one into both, in that order.
  int column_parts = 1;
  int depth_parts = 1;
  Math math = Math::strict;  ///< The least that allows its rounding.
  /// Whether it drops so many bits of a running sum that each product must start from zero.
  bool has_short_sums = false;
  /// If not empty: the form of it that TargetInfo::group_warps warps run together.
  std::string group_instruction;
};

/// A CPU's instruction for Op::dot, in each lane of a vector.
struct DotUnit {
  /// The elements in a word.
  int depth() const { return u32.bits / left.bits; }

  DType left;
  DType right;
  DType sum;
  /// Whether it takes several instructions, for which each word is first spread over two registers.
  bool widens = false;
};

/// A load from shared memory in which each lane gives the address of a run of elements, and gets as
/// many back from the runs of other lanes.
struct MatrixLoad {
  std::string instruction;  ///< A call of that address.
  int element_bytes = 0;
  /// For each bit of the receiving lane's number and then of the element's position there: the bit
  /// that it is at the source, counted the same way.
  std::vector<int> source_bits;
};

/// A factor without the casts that only widen it.
Expr unwidened(const Expr& factor);

/// Two factors, which have the type of their sum, in the types that `unit` takes. Nothing if that
/// would change them more than `math` allows.
std::optional<std::pair<Expr, Expr>> factors_for(const MatrixUnit& unit, const Expr& left,
                                                 const Expr& right, Math math);

}  // namespace warpfold::ir
