// Cheaper ways for one thread to accumulate than by applying a combiner as it stands.
#pragma once

#include <optional>
#include <vector>

#include "arith/facts.h"
#include "ir/program.h"

namespace warpfold::scheduling {

/// A loop's variable, which counts from 0.
struct Counter {
  Expr variable;
  Expr trips;
};

/// For argmax and argmin, where a thread meets positions in rising order. It then needs no
/// comparison of them, and keeps only which of its steps won, in 32 bits.
class PositionSearch {
 public:
  /// `position` and `present` are those of the element that `loops` are at, outermost first.
  static std::optional<PositionSearch> find(const ir::Combiner& combiner, const Expr& position,
                                            const Expr& present, const std::vector<Counter>& loops,
                                            const arith::Facts& facts);

  /// A state is the best value and its step.
  Tuple start() const;
  Tuple next(const Tuple& state, const Expr& value) const;
  /// What the combiner would have given.
  Tuple result(const Tuple& state) const;

 private:
  struct Field {
    Expr variable;
    std::int64_t unit;
    std::int64_t count;
  };

  bool greatest_ = true;
  bool last_ = false;
  Tuple identity_;
  Expr position_;
  Expr present_;
  std::vector<Field> fields_;
};

/// Which values of a scan's carry the later values of `body` depend on. `results` names them there.
std::vector<bool> carried_values(const ir::Combiner& combiner, const std::vector<Var>& results,
                                 const Tuple& body);

}  // namespace warpfold::scheduling
