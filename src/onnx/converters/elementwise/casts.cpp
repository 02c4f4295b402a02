// Cast, CastLike and BitCast.
#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

Tensor cast_as(const Call& c, const ElementType& to) {
  Tensor x = c[0];
  if (to == c.type_of(x)) return x;
  return c.mark(c.map(x, [&](const Expr& value) { return c.converted(to, value); }), to);
}

Tensor cast_to(const Call& c) { return cast_as(c, ElementType::of(c.need<std::int64_t>("to"))); }
Tensor cast_like(const Call& c) { return cast_as(c, c.type_of(c[1])); }

Tensor bit_cast(const Call& c) {
  const ElementType from = c.type_of(c[0]);
  const ElementType to = ElementType::of(c.need<std::int64_t>("to"));
  expect(from.bits() == to.bits(), "{} and {} differ in their numbers of bits", from.name(),
         to.name());
  const Tensor y = c.map(c[0], [&](const Expr& x) {
    const Expr bits = from.small != nullptr ? from.small->encode(x)
                      : x.type().is_bool()  ? cast(u8, x)
                                            : x;
    if (to.held_as.is_bool()) return bitcast(u8, bits) != 0;
    return to.small != nullptr ? to.small->decode(bitcast(u8, bits)) : bitcast(to.held_as, bits);
  });
  return c.mark(y, to);
}

const std::string rounding = "saturate@19 round_mode@24=up|down|nearest";

const Family family({
    {"BitCast", {26}, 1, "to", bit_cast},
    {"Cast", {9}, 1, "to " + rounding, cast_to},
    {"CastLike", {15}, 2, rounding, cast_like},
});

}  // namespace
}  // namespace warpfold::graph::onnx
