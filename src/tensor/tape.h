// Expressions flattened to a list of steps over registers, for the reference evaluator.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ir/expr.h"
#include "runtime/index_error.h"
#include "warpfold/runtime.h"
#include "warpfold/tensor.h"

namespace warpfold::tensor {

/// A float is held in `real`; a complex number in `real` and `imaginary`; any other value in
/// `integer`, extended.
struct Value {
  std::int64_t integer = 0;
  double real = 0;
  double imaginary = 0;
  /// If errors are tracked: how far a correct kernel's rounding may move a float or either part of
  /// a complex number. Any other value has an infinite one if rounding could change it.
  double error = 0;
  /// For a reduction's result: what using it throws, if it read out of range.
  const runtime::IndexError* failure = nullptr;
};

/// `value` as by a cast.
Value convert(Value value, DType from, DType to);
void store(const Array& array, std::int64_t offset, Value value);

class Tape {
 public:
  struct Environment {
    /// Where a variable's value is whenever the tape runs.
    std::function<const Value*(const Expr& variable)> variable;
    std::function<Array(const Expr& read)> tensor;
    bool in_f64 = false;
    /// If set, errors are tracked. Those of a tensor, laid out like it, or null if it is exact.
    std::function<const double*(const Expr& read)> errors;
  };

  Tape(const Tuple& expressions, const Environment& environment);

  /// One value for each expression, valid until the next run. Throws InputError if one of them
  /// depends on a read that is out of range.
  const std::vector<Value>& run();

 private:
  struct Step {
    Expr expr;
    std::vector<const Step*> operands;
    const Value* variable = nullptr;
    Array tensor;
    const double* errors = nullptr;
    Value value;
    /// Every step runs, so a bad read only marks what follows from it, and a select drops the mark
    /// of the branch that it does not take.
    const Step* bad_read = nullptr;
  };

  void execute(Step& step) const;
  static void read(Step& step);
  /// Of a step that has just been executed. See rounding_error.cpp.
  static double error_of(const Step& step);

  bool in_f64_;
  bool tracks_errors_;
  std::vector<std::unique_ptr<Step>> steps_;
  std::vector<const Step*> roots_;
  std::vector<Value> results_;
};

}  // namespace warpfold::tensor
