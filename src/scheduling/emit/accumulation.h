// Cheaper ways for one thread to accumulate than by applying a combiner as it stands.
#pragma once

#include <cstdint>
#include <vector>

#include "arith/facts.h"
#include "ir/program.h"

namespace warpfold::scheduling {

/// A loop's variable, which counts from 0.
struct Counter {
  Expr variable;
  Expr trips;
};

/// What a thread keeps while it goes through some loops, and how each element changes that.
class Accumulator {
 public:
  /// `values` and `present` are those of the element that `loops`, outermost first, are at. If
  /// `in_lanes`, the last of them is a vector that keeps a state in each lane.
  Accumulator(const ir::Combiner& combiner, const Tuple& values, Expr present,
              const std::vector<Counter>& loops, bool in_lanes, const arith::Facts& facts, bool gpu,
              bool has_fma);

  /// Whether the state is the combiner's own result.
  bool is_plain() const { return form_ == Form::plain; }
  Tuple start() const;
  /// Where a sum takes in a product, the two are one fma.
  Tuple next(const Tuple& state, const Tuple& values) const;
  /// Makes a lane's last state fit to merge with those of other lanes.
  Tuple settled(const Tuple& state) const;
  Tuple merged(const Tuple& a, const Tuple& b) const;
  /// From a settled state.
  Tuple result(const Tuple& state) const;

 private:
  enum class Form : std::uint8_t {
    plain,
    /// A maximum of floats, as the minimum of their negations, which takes x86 fewer instructions.
    mirrored,
    /// Argmax or argmin over rising positions, which then need no comparison. The state is the best
    /// value and, in 32 bits, the step that met it.
    search,
  };
  /// A loop's part of that step.
  struct Field {
    Expr variable;
    std::int64_t unit = 1;
    std::int64_t count = 1;
  };

  bool find_search(const std::vector<Counter>& loops, const arith::Facts& facts);
  Expr beats(const Expr& value, const Expr& best) const;
  Expr no_step() const;

  const ir::Combiner& combiner_;
  Expr position_;
  Expr present_;
  bool in_lanes_;
  bool gpu_;
  bool has_fma_;
  Form form_ = Form::plain;
  bool greatest_ = true;
  bool last_ = false;
  std::vector<Field> fields_;
};

/// Which of the combined values `body` depends on, now or after later steps. `results` names them.
std::vector<bool> carried_values(const ir::Combiner& combiner, const std::vector<Var>& results,
                                 const Tuple& body);

}  // namespace warpfold::scheduling
