// Inputs that many calls share, which the automatic schedule may have packed once, ahead of them.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "warpfold/compile.h"

namespace warpfold::ops {

struct Packing {
  Tensor constant;
  Tensor stage;   ///< Reads only `constant`.
  Tensor packed;  ///< The input that holds the values of `stage`.
};

struct PackedOperator {
  Operator run;  ///< Takes each packed tensor in the place of its constant.
  std::vector<Packing> packings;
};

/// auto_schedule, for `constants` among the parameters that are known before any call.
PackedOperator auto_schedule_packed(const std::vector<Parameter>& parameters,
                                    const std::vector<Tensor>& constants, const Target& target);

class Constants {
 public:
  explicit Constants(std::vector<Tensor> inputs) : inputs_(std::move(inputs)) {}

  /// The constant that is all that `operand` reads, if there is one.
  std::optional<Tensor> source_of(const Expr& operand) const;
  /// An input with the values of `stage`, which must be the only reader of `constant`. Every
  /// variant of an operator must pack a constant alike, and gets the same input.
  Tensor hold(const Tensor& constant, const Tensor& stage);

  const std::vector<Packing>& packings() const { return packings_; }

 private:
  std::vector<Tensor> inputs_;
  std::vector<Packing> packings_;
};

}  // namespace warpfold::ops
