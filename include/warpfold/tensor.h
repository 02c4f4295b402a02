#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "warpfold/expr.h"

namespace warpfold {

namespace ir {
struct Combiner;
}
namespace tensor {
struct Definition;
}

using Shape = std::vector<Expr>;
using Tuple = std::vector<Expr>;

/// An input, or one value of a computed stage.
class Tensor {
 public:
  Tensor() = default;
  Tensor(std::shared_ptr<const tensor::Definition> definition, int component)
      : definition_(std::move(definition)), component_(component) {}

  /// Reads an element. An index that cannot be proved in range is checked when the kernel runs.
  Expr operator()(const std::vector<Expr>& indices) const;
  template <std::convertible_to<Expr>... Index>
  Expr operator()(const Index&... indices) const {
    return (*this)(std::vector<Expr>{Expr(indices)...});
  }

  std::string name() const;
  DType type() const;
  const Shape& shape() const;
  int rank() const { return static_cast<int>(shape().size()); }

  const std::shared_ptr<const tensor::Definition>& definition() const { return definition_; }
  int component() const { return component_; }
  friend bool operator==(const Tensor&, const Tensor&) = default;

 private:
  std::shared_ptr<const tensor::Definition> definition_;
  int component_ = 0;
};

Tensor placeholder(const std::string& name, const Shape& shape, DType type);

namespace detail {

std::vector<Tensor> define(const std::string& name, const Shape& shape, int arity,
                           const std::function<Tuple(const std::vector<Var>&)>& body);

/// Calls `body` with one Var a dimension, or with all of them as a vector.
template <class Body, class... Vars>
auto define_with(const std::string& name, const Shape& shape, const Body& body) {
  const auto finish = [&](int arity, auto call) {
    if constexpr (std::is_convertible_v<decltype(call({})), Expr>) {
      return define(name, shape, arity, [&](const auto& axes) { return Tuple{call(axes)}; })[0];
    } else {
      return define(name, shape, arity, call);
    }
  };
  if constexpr (std::is_invocable_v<Body, std::vector<Expr>>) {
    return finish(-1, [&](const std::vector<Var>& axes) {
      return body(std::vector<Expr>(axes.begin(), axes.end()));
    });
  } else if constexpr (std::is_invocable_v<Body, Vars...>) {
    return finish(sizeof...(Vars), [&](const std::vector<Var>& axes) {
      return [&]<std::size_t... I>(std::index_sequence<I...>) {
        return body(axes[I]...);
      }(std::index_sequence_for<Vars...>{});
    });
  } else {
    static_assert(sizeof...(Vars) < 12, "the body takes Vars, or one std::vector<Expr>");
    return define_with<Body, Var, Vars...>(name, shape, body);
  }
}

}  // namespace detail

/// Defines a stage element by element. `body` takes one Var a dimension, or a std::vector<Expr> of
/// them. If it returns an Expr the result is a Tensor; if a Tuple, a std::vector<Tensor> of values
/// that are computed together. A body holds at most one reduction, scan, scatter or fold, anywhere
/// in it.
template <class Body>
auto compute(const std::string& name, const Shape& shape, const Body& body) {
  return detail::define_with(name, shape, body);
}

/// An axis to reduce over. Its bounds may use the stage's own axes and read tensors.
Var reduce_axis(const std::string& name, const Expr& extent);
Var reduce_axis(const std::string& name, const Expr& begin, const Expr& end);

/// What an associative combiner allows beyond regrouping.
enum class Symmetry : std::uint8_t {
  ordered,      ///< Operands keep their order.
  commutative,  ///< Operands may be swapped, which may change the last bits.
  bitwise,      ///< Swapping the operands gives the same bits.
};

/// An associative way to combine tuples, with its identity.
class Reducer {
 public:
  using Combine = std::function<Tuple(const Tuple& earlier, const Tuple& later)>;

  /// The identity gives the types: write `cast(f32, 0)` or `lowest(f32)`.
  Reducer(const Tuple& identity, const Combine& combine, Symmetry symmetry = Symmetry::ordered);

  static Reducer sum(DType type);
  static Reducer prod(DType type);
  static Reducer max(DType type);
  static Reducer min(DType type);
  static Reducer max_number(DType type);
  static Reducer min_number(DType type);
  /// Over (value, i64 position). NaN comes first; ties go to the lowest position, or the highest.
  static Reducer argmax(DType type, bool last = false);
  static Reducer argmin(DType type, bool last = false);
  /// Over (value, bool present): the last value that is present. It is ordered.
  static Reducer last(DType type);

  /// Of the values that it combines.
  std::vector<DType> types() const;
  Symmetry symmetry() const;

  const std::shared_ptr<const ir::Combiner>& combiner() const { return combiner_; }

 private:
  std::shared_ptr<const ir::Combiner> combiner_;
};

/// One reduction axis or several, outermost first.
struct ReduceAxes : std::vector<Var> {
  ReduceAxes(const Var& axis) : std::vector<Var>{axis} {}
  ReduceAxes(std::initializer_list<Var> axes) : std::vector<Var>(axes) {}
  ReduceAxes(std::vector<Var> axes) : std::vector<Var>(std::move(axes)) {}
};

/// Combines `values` over `axes`. `initial`, if given, is combined in once, ahead of them.
Tuple reduce(const Reducer& reducer, const Tuple& values, const ReduceAxes& axes,
             const Tuple& initial = {});

/// f16 and bf16, and products of them, accumulate in f32. The result keeps their type, but its
/// value stays in f32 through the rest of the body, until the stage stores it or a cast rounds it.
Expr reduce_sum(const Expr& value, const ReduceAxes& axes);
Expr reduce_prod(const Expr& value, const ReduceAxes& axes);
Expr reduce_max(const Expr& value, const ReduceAxes& axes);
Expr reduce_min(const Expr& value, const ReduceAxes& axes);

struct ScanOptions {
  bool exclusive = false;  ///< Leave out the element itself.
  bool reverse = false;    ///< Run from the last element to the first.
};

/// The running combination of `values` along `axis`, which is one of the stage's own axes.
Tuple scan(const Reducer& reducer, const Tuple& values, const Var& axis, ScanOptions options = {});
Expr scan_sum(const Expr& value, const Var& axis, ScanOptions options = {});

/// Sends each of a scatter's updates to `index` along `axis`, which is one of the stage's own axes.
struct Destination {
  Expr axis;
  Expr index;
};

struct ScatterOptions {
  Tuple initial;      ///< What an element holds ahead of its updates, if not the identity.
  Expr where = true;  ///< An update is dropped, and its index not read, unless this holds.
};

/// Each point of `axes` is an update. An element combines, in order, the `values` of the updates
/// that are sent to it. It is a reduction over those where every `axis == index`, at a cost that is
/// linear in the updates:
///
///     compute("y", {nodes, width}, [&](Var n, Var f) {
///       return scatter_sum(x(from(e), f) * weight(e), e, {{n, to(e)}});
///     });
///
/// The indices, `values` and `where` may use the stage's other axes; the bounds of `axes` are
/// sizes. An index out of range is an error when the kernel runs.
Tuple scatter(const Reducer& reducer, const Tuple& values, const ReduceAxes& axes,
              const std::vector<Destination>& to, const ScatterOptions& options = {});
Expr scatter_sum(const Expr& value, const ReduceAxes& axes, const std::vector<Destination>& to);

/// Replaces `state` by `next` of it, for each step from 0 to `steps - 1` in turn, and returns the
/// last. `next` need not be associative, and may read tensors where the state says.
Tuple fold(const Tuple& state, const Expr& steps,
           const std::function<Tuple(const Var& step, const Tuple& state)>& next);

/// A fold whose state is whole tensors, such as a tile's running sums. `next` defines stages, which
/// may use the step and read `state`, and returns those that replace `state` after each step.
/// `result` reads `state` as the last step leaves it.
///
/// The state and those inner stages may use the enclosing stage's axes, and exist only inside it.
Tuple fold(const std::vector<Tensor>& state, const Expr& steps,
           const std::function<std::vector<Tensor>(const Var& step)>& next, const Tuple& result);

/// A kernel's parameter: a tensor, or a scalar. Sizes that appear alone in some tensor's shape are
/// read from that tensor and are not listed.
struct Parameter {
  Parameter(Tensor value) : tensor(std::move(value)) {}
  Parameter(Var value) : scalar(std::move(value)) {}

  Tensor tensor;
  Var scalar;
  Tensor overwritten;  ///< See in_place.
};

/// Lists `output` as a parameter that may overwrite `input`, which has its type and shape and is a
/// parameter too. A call passes the same view for both, or views that do not overlap. Compiling
/// throws ScheduleError unless the schedule provably reads no element after it is overwritten.
inline Parameter in_place(Tensor output, Tensor input) {
  Parameter parameter(std::move(output));
  parameter.overwritten = std::move(input);
  return parameter;
}

}  // namespace warpfold
