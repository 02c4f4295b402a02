// Reductions that can take a large product a tile at a time, so that it is never stored.
//
// A product has an element for each row and key. Its readers must all reduce over one of those
// axes, which is then the key. A sum of `exp(score - shift)` times other factors joins the maximum
// of the same scores: it uses the running maximum as its shift, and is rescaled as that rises.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tensor/index.h"
#include "tensor/sweeps/masks.h"
#include "tensor/sweeps/slices.h"

namespace warpfold::tensor {

/// The formulas are over the axes of the batch, and those that each comment names.
struct Sweep {
  struct Product {
    Var symbol;  ///< Stands for its value in the formulas below.
    ReduceAxis depth;
    Expr left;   ///< Row, depth.
    Expr right;  ///< Key, depth.
    Expr read;   ///< Row, key: the element of its stage.
  };

  struct Peak {
    Var symbol;
    Expr score;  ///< Row, key and products, where the mask holds.
    std::shared_ptr<const ir::Combiner> combiner;
    ir::Op exponential = ir::Op::exp;
  };

  /// Over the keys that the mask shows.
  struct Sum {
    Var symbol;
    Expr weight;            ///< Row, key and products. Undefined for 1.
    bool rescales = false;  ///< Whether each term also has the factor `exp(score - peak)`.
    Expr value;             ///< Key, column. Only one sum has this factor.
  };

  /// A stage whose reduction the sweep does.
  struct Member {
    std::shared_ptr<const Definition> stage;
    Index place;  ///< Its own axes for the batch, the row and the column.
    Expr result;  ///< Of its reduction, over its own axes and the symbols of the peak and the sums.
  };

  /// A sum over the rows that the mask shows to each key. crossing.h finds them.
  struct CrossSum {
    Sum sum;  ///< Its value is over the row and its own column.
    ReduceAxis column;
    std::vector<ReduceAxis> parts;  ///< Its stage's other reduction axes, which `place` uses.
    Member member;                  ///< Its place is for the batch, the key and the column.
  };

  /// The sum that has a value, or null.
  const Sum* wide_sum() const;

  DType type;  ///< That everything accumulates in.
  std::vector<ReduceAxis> batch;
  std::vector<ReduceAxis> parts;  ///< Axes like the batch's, over which the results are summed.
  ReduceAxis row{Var("row"), 0, 1};
  ReduceAxis key;
  ReduceAxis column{Var("column"), 0, 1};
  std::vector<Product> products;
  Mask mask;
  std::optional<Peak> peak;
  std::vector<Sum> sums;
  std::vector<Member> members;
  std::vector<CrossSum> crossing;
  /// Whether the definition itself rounds the wide sum's weights to a half.
  bool rounds_weights = false;
  /// Whether it does not even read a value for a row that the mask hides it from.
  bool skips_values = false;
};

/// New formulas, after which nothing reads the products that the sweeps compute.
struct SweepPlan {
  std::vector<Sweep> sweeps;
  /// Stages that gather a few of a product's elements, each with a formula that recomputes those.
  std::vector<std::pair<Tensor, Tensor>> gatherers;
  std::vector<Slices> slices;
};

/// How a target would run a sweep. Unless that is well, slices of its product serve in its place
/// where they can.
enum class Fit : std::uint8_t { not_at_all, badly, well };

/// `stages` are those of `outputs`, each after those that it reads. A product is left alone unless
/// each of its readers has a sweep that fits, or slices.
SweepPlan find_sweeps(const std::vector<std::shared_ptr<const Definition>>& stages,
                      const std::vector<std::shared_ptr<const Definition>>& outputs,
                      const std::function<Fit(const Sweep&)>& fit);

}  // namespace warpfold::tensor
