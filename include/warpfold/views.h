// Map and map-reduce over strided views, with no definition or schedule to write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "warpfold/compile.h"

namespace warpfold {

/// One array or several.
struct Views : std::vector<Array> {
  Views(const Array& view) : std::vector<Array>{view} {}
  Views(std::initializer_list<Array> views) : std::vector<Array>(views) {}
  Views(std::vector<Array> views) : std::vector<Array>(std::move(views)) {}
};

/// A view, or a number that may change from call to call without a new kernel. An integer is an
/// i64. A real is an f64 if any view is f64 or c128, and otherwise an f32.
using Operand = std::variant<Array, std::int64_t, double>;

/// Takes one Expr for each input, or all of them as a Tuple. Returns an Expr, or a Tuple with one
/// for each output.
class ElementFunction {
 public:
  template <class Function>
    requires(!std::is_same_v<Function, ElementFunction>)
  ElementFunction(Function function) {
    adapt(std::move(function));
  }

  /// Throws InputError if the function takes another number of elements.
  Tuple operator()(const Tuple& elements) const;

 private:
  template <class Function, class... Exprs>
  void adapt(Function function) {
    if constexpr (std::is_invocable_v<Function, Exprs...>) {
      arity_ = sizeof...(Exprs);
      call_ = [function](const Tuple& elements) {
        return [&]<std::size_t... I>(std::index_sequence<I...>) {
          return Tuple{function(elements[I]...)};
        }(std::index_sequence_for<Exprs...>{});
      };
    } else if constexpr (sizeof...(Exprs) < 12) {
      adapt<Function, Expr, Exprs...>(std::move(function));
    } else {
      call_ = [function](const Tuple& elements) { return Tuple{function(elements)}; };
    }
  }

  int arity_ = -1;
  std::function<Tuple(const Tuple&)> call_;
};

struct ViewReduction {
  /// A Reducer, or a function whose identity is known: + * & | ^ && ||, `max`, `min`, `max_number`
  /// or `min_number`. Such a function works in the wider of the values' and the output's types,
  /// and in f32 for f16 and bf16.
  std::variant<Reducer, std::function<Expr(const Expr&, const Expr&)>> reducer;
  /// Of the inputs' common shape; none means all. The outputs lack them, or have size 1 along them.
  std::vector<int> axes;
  /// Constants that are combined in ahead of the elements, one for each output.
  Tuple initial;
  /// Start from what the outputs hold instead.
  bool accumulate = false;
};

/// A map or a map-reduce over given views, which it keeps alive. Inputs are broadcast as in NumPy,
/// and each result is cast to its output's type. In a map, an input may be the very view that an
/// output is. Any other overlap with an output throws InputError.
class Traversal {
 public:
  Traversal(const Views& outputs, const std::vector<Operand>& inputs,
            const ElementFunction& function);
  Traversal(const Views& outputs, const std::vector<Operand>& inputs,
            const ElementFunction& function, const ViewReduction& reduction);

  /// Queues the work on the views' device.
  void run(const RunOptions& options = {}) const;

  /// What `run` calls. Traversals that differ only in sizes, strides and numbers share it, unless
  /// they are large and differ in a short run of memory.
  Kernel kernel() const;
  /// What that is compiled from, for any target: to print, change or check.
  Operator schedule(const Target& target) const;
  /// For either. They are valid for as long as this traversal is.
  std::vector<Argument> arguments() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

inline void map_into(const Views& outputs, const std::vector<Operand>& inputs,
                     const ElementFunction& function, const RunOptions& options = {}) {
  Traversal(outputs, inputs, function).run(options);
}

inline void map_reduce_into(const Views& outputs, const std::vector<Operand>& inputs,
                            const ElementFunction& function, const ViewReduction& reduction,
                            const RunOptions& options = {}) {
  Traversal(outputs, inputs, function, reduction).run(options);
}

}  // namespace warpfold
