// Shape arithmetic. Converters define every tensor for the device; when one of them needs a shape
// or an axis, this works its value out from those definitions, as a formula of the symbolic sizes.
// An integer that only the device can compute becomes one more of those.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <tuple>

#include "onnx/file.h"
#include "onnx/sizes.h"
#include "tensor/definition.h"

namespace warpfold::graph::onnx {

class Host {
 public:
  /// What is left for a run to read as a size, rather than followed in the example inputs.
  enum class Deferral : std::uint8_t {
    nothing,
    computed,  ///< What comes of reducing the inputs, of their floats, or of the device's results.
    scalars,   ///< Also an input of one integer.
  };

  Host(Sizes& sizes, ModelBuilder& builder) : sizes_(sizes), builder_(builder) {}

  void defer(Deferral deferral) { deferral_ = deferral; }
  /// Whether that has made any difference.
  bool has_deferred() const { return has_deferred_; }
  /// Calls `work`, and then forgets what it worked out there, as it must for a loop's body.
  void in_body(const std::function<void()>& work);

  /// `values` gives a row-major CPU array, and is called only if an element is needed.
  void add_source(const Tensor& placeholder, std::function<Array()> values, bool is_input);

  /// Whether `e` depends on the values of inputs, or on the device's results.
  bool reads_data(const Expr& e);
  /// A condition for a loop or a branch, which is a formula of sizes unless it reads data.
  Expr condition(const Expr& e);
  /// A constant, or a formula of sizes: integers are then of index_type. `e` may read tensors.
  /// Throws InputError if it is a float that only the device computes.
  Expr evaluate(const Expr& e);
  /// The same, but always a constant, for which the plan may have to be specialised.
  Expr constant(const Expr& e);
  /// One run-time size with the value of an index that is not negative. A run reads it, whatever it
  /// depends on, so later formulas stay short and one plan serves all its values.
  Expr as_size(const Expr& value);

 private:
  using Definition = std::shared_ptr<const tensor::Definition>;
  using Values = ir::ExprMap<Expr>;
  struct Fraction;

  Expr evaluate(const Expr& e, Values& known);
  Expr apply(const Expr& e, std::vector<Expr> args);
  Expr read(const Tensor& tensor, const std::vector<Expr>& index);
  bool is_deferred(const Tensor& tensor, const std::vector<Expr>& index);
  Expr new_size(const Expr& value, std::int64_t most);
  Expr size_for(const Expr& value);
  Expr element(const Tensor& tensor, const Integers& index);
  Tuple combine(const tensor::Definition& definition, const Values& axes);
  Expr fixed(const Expr& value);
  std::optional<Fraction> fraction(const Expr& real);

  struct Source {
    std::function<Array()> values;
    bool is_input = false;
  };
  struct Known {
    std::map<std::tuple<Definition, int, Integers, Deferral>, Expr> elements;
    Values sizes;
  };

  Sizes& sizes_;
  ModelBuilder& builder_;
  Deferral deferral_ = Deferral::nothing;
  bool has_deferred_ = false;
  std::map<Definition, Source> sources_;
  std::map<Definition, bool> is_data_;
  Known known_;
  std::int64_t steps_ = 0;
  int depth_ = 0;
};

/// Element `position` of a row-major CPU array, as a constant.
Expr element_of(const Array& array, std::int64_t position);

}  // namespace warpfold::graph::onnx
