// Inputs that many calls share, which the automatic schedule may have packed once, ahead of them.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "warpfold/ops/convolution.h"

namespace warpfold::ops {

struct Packing {
  Tensor constant;
  Tensor stage;   ///< Reads only `constant`.
  Tensor packed;  ///< The input that holds the values of `stage`.
  /// Schedules `stage` for a CPU. If it is empty, the automatic schedule does.
  std::function<void(Schedule&)> tile;
};

/// Takes the constant, and gives its packed form.
Operator packing_operator(const Packing& packing, const Target& target);

struct PackedOperator {
  Operator run;  ///< Takes each packed tensor in the place of its constant.
  std::vector<Packing> packings;
};

struct ScheduleOptions {
  ConvAlgorithm algorithm = ConvAlgorithm::fastest;
  /// Past about this many, later choices take the tile that serves all sizes.
  std::size_t most_variants = 46;
};

/// auto_schedule, for `constants` among the parameters that are known before any call.
PackedOperator auto_schedule_packed(const std::vector<Parameter>& parameters,
                                    const std::vector<Tensor>& constants, const Target& target,
                                    const ScheduleOptions& options = {});
/// The same for one constant. Where no other layout is better, `pack` only copies it.
Prepacked auto_schedule_prepacked(const std::vector<Parameter>& parameters, const Tensor& constant,
                                  const Target& target,
                                  ConvAlgorithm algorithm = ConvAlgorithm::fastest);

class Constants {
 public:
  Constants(std::vector<Tensor> inputs, const std::vector<Parameter>& parameters);

  /// Forgets the others. One that is read in several ways cannot give way to one packed form.
  void keep_if(const std::function<bool(const Tensor&)>& test);
  bool has(const Tensor& input) const;
  /// The constant that is all that `operand` reads, if there is one and it uses no run-time scalar.
  std::optional<Tensor> source_of(const Expr& operand) const;
  /// An input with the values of `stage`, which must be the only reader of `constant`. Every
  /// variant of an operator must pack a constant alike, and gets the same input.
  Tensor hold(const Tensor& constant, const Tensor& stage,
              std::function<void(Schedule&)> tile = {});

  const std::vector<Packing>& packings() const { return packings_; }

 private:
  std::vector<Tensor> inputs_;
  std::vector<Expr> scalars_;  // With the sizes of the parameters.
  std::vector<Packing> packings_;
};

}  // namespace warpfold::ops
