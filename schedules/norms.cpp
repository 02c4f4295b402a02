#include "warpfold/ops/norms.h"

#include "schedules/rows.h"

namespace warpfold::ops {
namespace {

using Index = std::vector<Expr>;

Operator normalise(const std::string& name, const Shape& shape, DType type, const Axes& axes,
                   double epsilon, bool centred, const Target& target) {
  if (!type.is_float()) throw InputError(name + " takes f16, bf16, f32 or f64, not " + type.name());
  if (axes.size() != 1) throw InputError(name + " takes one axis");
  const Rows rows(name, shape, axes[0]);
  const DType wide = type == f64 ? f64 : f32;
  const Tensor x = placeholder("x", shape, type);
  const Tensor scale = placeholder("scale", {rows.length()}, type);
  const Tensor bias = placeholder("bias", {rows.length()}, type);
  const Var k = reduce_axis("k", rows.length());
  const Tensor mean = compute("mean", rows.row_shape(), [&](const Index& row) {
    return reduce_sum(cast(wide, x(rows.element(row, k))), k) / cast(wide, rows.length());
  });
  const auto value = [&](const Index& i) {
    return centred ? cast(wide, x(i)) - mean(rows.row_of(i)) : cast(wide, x(i));
  };
  const Tensor gain = compute("gain", rows.row_shape(), [&](const Index& row) {
    const Expr v = value(rows.element(row, k));
    return 1 / sqrt(reduce_sum(v * v, k) / cast(wide, rows.length()) + epsilon);
  });
  const Tensor y = compute(name, shape, [&](const Index& i) {
    const Expr scaled = value(i) * gain(rows.row_of(i)) * cast(wide, scale(i[rows.axis]));
    return cast(type, centred ? scaled + cast(wide, bias(i[rows.axis])) : scaled);
  });
  std::vector<Parameter> parameters{x, scale, bias, y};
  if (!centred) parameters.erase(parameters.begin() + 2);
  return auto_schedule(parameters, target);
}

}  // namespace

Operator layer_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                    const Target& target) {
  return normalise("layer_norm", shape, type, axes, epsilon, /*centred=*/true, target);
}

Operator rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                  const Target& target) {
  return normalise("rms_norm", shape, type, axes, epsilon, /*centred=*/false, target);
}

}  // namespace warpfold::ops
