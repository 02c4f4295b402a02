// Reasoning about symbolic sizes. What cannot be proved becomes a guard of the plan: a condition
// that held for the example inputs, and that is tested before the plan is used for others.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "arith/facts.h"
#include "warpfold/tensor.h"

namespace warpfold::graph::onnx {

struct Guard {
  Expr condition;
  std::string message;     ///< What is wrong if it fails.
  bool on_inputs = false;  ///< It uses the inputs' sizes alone, which are known before a run.
};

class Sizes {
 public:
  /// Declares the size of an input, which the example inputs may give.
  void add_input(const Var& size, std::optional<std::int64_t> example);
  /// Declares a size that depends on the data.
  void add_computed(const Var& size, const Expr& most);
  /// Declares those in a shape that a loop or a branch gives.
  void add_computed(const Shape& shape);
  /// Goes back to `outer`, a copy from before the body of a loop or a branch. Guards that the
  /// examples settled stay, as the plan's. Returns the others, which only that body needs.
  std::vector<Guard> leave_body(Sizes outer);
  /// Starts the messages of the guards that follow.
  void set_place(std::string place) { place_ = std::move(place); }

  Expr simplify(const Expr& e) const;
  bool proves(const Expr& condition) const;
  /// Whether the condition holds for the examples, with a guard that keeps it so. Nothing if it is
  /// not proved either way and the examples do not settle it.
  std::optional<bool> decide(const Expr& condition);
  /// Throws InputError if the condition is false for the examples, and otherwise guards it.
  void require(const Expr& condition, const std::string& message);
  template <class... Parts>
    requires(sizeof...(Parts) > 0)
  void require(const Expr& condition, fmt::format_string<Parts...> form, Parts&&... parts) {
    require(condition, fmt::format(form, std::forward<Parts>(parts)...));
  }
  /// The example's value, with a guard. Throws InputError if there is none.
  std::int64_t constant(const Expr& size);
  /// Like `min` and `max`, but one of the two operands wherever that can be decided.
  Expr smaller(const Expr& a, const Expr& b);
  Expr larger(const Expr& a, const Expr& b);

  /// Whether only a run can tell its value.
  bool depends_on_data(const Expr& e) const;
  /// A constant that it never exceeds, if one is known.
  std::optional<std::int64_t> upper_bound(const Expr& e) const { return facts_.upper_bound(e); }
  /// The value for the example inputs, with no guard.
  std::optional<std::int64_t> example(const Expr& e) const;
  /// "[batch, 3]", with the examples' values if there are any, and "?" for what the data sets.
  std::string text(const Shape& shape) const;
  const std::vector<Guard>& guards() const { return guards_; }

 private:
  void guard(const Expr& condition, const std::string& message);

  arith::Facts facts_;
  ir::ExprSet inputs_;
  ir::ExprMap<Expr> examples_;
  ir::ExprSet guarded_;
  std::vector<Guard> guards_;
  std::string place_;
};

/// The value of a formula of sizes, if `values` has them all.
std::optional<std::int64_t> value_of(const Expr& e, const ir::ExprMap<Expr>& values);

}  // namespace warpfold::graph::onnx
