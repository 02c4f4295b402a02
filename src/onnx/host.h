// Shape arithmetic. Converters define every tensor for the device; when one of them needs a shape
// or an axis, this works its value out from those definitions, as a formula of the symbolic sizes.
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
  explicit Host(Sizes& sizes) : sizes_(sizes) {}

  /// `values` gives a row-major CPU array, and is called only if an element is needed.
  void add_source(const Tensor& placeholder, std::function<Array()> values);

  /// A constant, or a formula of sizes: integers are then of index_type. `e` may read tensors.
  /// Throws InputError if it depends on what only the device computes.
  Expr evaluate(const Expr& e);
  /// The same, but always a constant, for which the plan may have to be specialised.
  Expr constant(const Expr& e);

 private:
  using Definition = std::shared_ptr<const tensor::Definition>;
  using Values = ir::ExprMap<Expr>;
  struct Fraction;

  Expr evaluate(const Expr& e, Values& known);
  Expr apply(const Expr& e, std::vector<Expr> args);
  Expr element(const Tensor& tensor, const Integers& index);
  Tuple combine(const tensor::Definition& definition, const Values& axes);
  Expr fixed(const Expr& value);
  std::optional<Fraction> fraction(const Expr& real);

  Sizes& sizes_;
  std::map<Definition, std::function<Array()>> sources_;
  std::map<std::tuple<Definition, int, Integers>, Expr> elements_;
  std::int64_t steps_ = 0;
  int depth_ = 0;
};

/// Element `position` of a row-major CPU array, as a constant.
Expr element_of(const Array& array, std::int64_t position);

}  // namespace warpfold::graph::onnx
