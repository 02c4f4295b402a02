// Cast, CastLike and BitCast.
#include "onnx/converters/casts.h"

#include <fmt/format.h>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

Tensor cast_as(const Call& c, const ElementType& to) {
  Tensor x = c[0];
  if (to == c.type_of(x)) return x;
  return c.mark(c.map(x, [&](const Expr& value) { return converted(c, to, value); }), to);
}

Tensor bit_cast(const Call& c) {
  const ElementType from = c.type_of(c[0]);
  const ElementType to = ElementType::of(c.need<std::int64_t>("to"));
  expect(from.bits() == to.bits(),
         fmt::format("{} and {} differ in their numbers of bits", from.name(), to.name()));
  const Tensor y = c.map(c[0], [&](const Expr& x) {
    const Expr bits = from.small != nullptr ? from.small->encode(x)
                      : x.type().is_bool()  ? cast(u8, x)
                                            : x;
    if (to.held_as.is_bool()) return bitcast(u8, bits) != 0;
    return to.small != nullptr ? to.small->decode(bitcast(u8, bits)) : bitcast(to.held_as, bits);
  });
  return c.mark(y, to);
}

Converters converters() {
  const std::string rounding = "saturate@19 round_mode@24=up|down|nearest";
  return {
      {"BitCast", {26}, 1, "to", bit_cast},
      {"Cast",
       {9},
       1,
       "to " + rounding,
       +[](const Call& c) { return cast_as(c, ElementType::of(c.need<std::int64_t>("to"))); }},
      {"CastLike", {15}, 2, rounding, +[](const Call& c) { return cast_as(c, c.type_of(c[1])); }},
  };
}

const Family family(converters);

}  // namespace

Expr converted(const Call& c, const ElementType& to, const Expr& x) {
  const bool saturate = c.flag("saturate", true);
  if (to.small != nullptr) {
    return to.small->is_exponent() ? power_of_two(x, c.text("round_mode", "up"), saturate)
                                   : to.small->nearest(x);
  }
  const DType type = to.held_as;
  if (!type.is_fp8() || !saturate) return cast(type, x);
  const double most = type == f8e4m3 ? 448 : type == f8e4m3fnuz ? 240 : 57344;
  return cast(type, min(max(cast(x.type() == f64 ? f64 : f32, x), -most), most));
}

}  // namespace warpfold::graph::onnx
