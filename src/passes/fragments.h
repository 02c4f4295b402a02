// Getting a matrix product's factors to the lanes that need them.
#pragma once

#include <optional>
#include <string>

#include "arith/facts.h"
#include "passes/pipeline.h"

namespace warpfold::passes {

/// One factor of a product, in the type that it is multiplied in.
struct Factor {
  Expr value;
  Var outer;  ///< The product's row or column.
  int extent = 0;
  int block = 0;          ///< The rows or columns of one block of the sums.
  bool in_lanes = false;  ///< See MatrixProduct::left_in_lanes.
};

/// `count` neighbouring elements of a local buffer, as the index of one vector.
Expr run_of(std::int64_t first, int count);

/// As a u32, a value that all the lanes have, in a form that shows this to the code generator.
Expr same_in_warp(const Expr& value);

/// Whether each lane of a tile of sums holds just the elements of a left factor that it needs.
bool lanes_hold(const ir::LaneLayout& lanes, const ir::FragmentLayout& left);
/// Whether it does, or can get them from the lanes that have the same rows.
bool lanes_can_give(const ir::LaneLayout& lanes, const ir::FragmentLayout& left);

/// Writes the statements of one product.
class FragmentWriter {
 public:
  FragmentWriter(const ir::MatrixProduct& statement, const arith::Facts& known,
                 const ir::TargetInfo& chip, ir::Function& function, ir::Block& block)
      : product(statement), facts(known), target(chip), out(block), function_(function) {}

  ir::Buffer local(const std::string& suffix, DType type, std::int64_t size);

  /// The factor at one place. If it is in the lanes, `outer` is one of the lane's own rows, and
  /// `step` is one of its own columns or else a constant.
  Expr element(const Factor& factor, const Expr& outer, const Expr& step);
  /// A new buffer with the lane's fragment of each block in turn, from `step` on.
  ir::Buffer load(const Factor& factor, const ir::FragmentLayout& layout, int step);

  const ir::MatrixProduct& product;
  const arith::Facts& facts;
  const ir::TargetInfo& target;
  ir::Block& out;

 private:
  using Offset = ir::FragmentLayout::Offset;
  struct Position {
    Expr outer;
    Expr step;
  };

  /// Where the calling lane is, if its bits have these offsets.
  Position lane_position(const std::vector<Offset>& lane_bits, Offset start) const;
  /// These load some elements, from the one at `first` on, and return how many. `bits` are the
  /// lane's and then the element's.
  int load_together(const Factor& factor, const ir::MatrixLoad& way,
                    const std::vector<Offset>& bits, Offset start, const ir::Buffer& fragment,
                    int first);
  int load_alone(const Factor& factor, const std::vector<Offset>& lane_bits,
                 const std::vector<Offset>& element_bits, Offset start, const ir::Buffer& fragment,
                 int first);

  ir::Function& function_;
};

}  // namespace warpfold::passes
