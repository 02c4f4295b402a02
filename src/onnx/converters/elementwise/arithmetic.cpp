// Elementwise arithmetic, comparisons and logic.
#include "onnx/converters.h"
#include "onnx/converters/elementwise/math.h"

namespace warpfold::graph::onnx {
namespace {

using X = const Expr&;

enum class Takes : std::uint8_t { anything, numbers, integers, bools };

Tensors operands(const Call& c, Takes takes) {
  const DType type = c[0].type();
  const bool fits = takes == Takes::anything || (takes == Takes::numbers && !type.is_bool()) ||
                    (takes == Takes::integers && type.is_integer()) ||
                    (takes == Takes::bools && type.is_bool());
  expect(fits, "it does not take {}", type.name());
  return c.all();
}

template <Takes takes, Expr (*f)(X)>
Tensor unary(const Call& c) {
  return c.map(operands(c, takes)[0], f);
}

template <Takes takes, Expr (*f)(X, X)>
Tensor binary(const Call& c) {
  return c.zip({operands(c, takes)[0], c[1]}, [](const Tuple& v) { return f(v[0], v[1]); });
}

/// Combines in pairs, so that no expression grows deep.
Expr combined(const Tuple& values, Expr (*f)(X, X)) {
  if (values.size() == 1) return widen(values[0]);
  const std::size_t half = (values.size() + 1) / 2;
  return f(combined(part(values, 0, half), f), combined(part(values, half), f));
}

template <Expr (*f)(X, X)>
Tensor variadic(const Call& c) {
  return c.zip(operands(c, Takes::numbers),
               [](const Tuple& v) { return cast(v[0].type(), combined(v, f)); });
}

Tensor mean(const Call& c) {
  c.floats(0);
  return c.zip(c.all(),
               [](const Tuple& v) { return cast(v[0].type(), combined(v, operator+) / v.size()); });
}

Expr divide(X a, X b) { return a.type().is_float() ? a / b : trunc_div(a, b); }
Expr sign(X x) { return select(x > 0, 1, select(x < 0, number(x.type(), -1), x)); }

Tensor mod(const Call& c) {
  const bool truncates = c.flag("fmod");
  const DType type = c[0].type();
  expect(truncates || !type.is_float() || c.opset >= 28, "floats need fmod=1 before opset 28");
  return c.zip({operands(c, Takes::numbers)[0], c[1]}, [&](const Tuple& v) {
    if (!type.is_float()) return truncates ? trunc_mod(v[0], v[1]) : v[0] % v[1];
    const Expr by = widen(v[1]);
    const Expr rest = fmod(widen(v[0]), by);
    return cast(type,
                truncates ? rest : select(rest != 0 && (rest < 0) != (by < 0), rest + by, rest));
  });
}

Tensor power(const Call& c) {
  const DType type = c[0].type();
  expect(!type.is_bool() && !c[1].type().is_bool(), "it does not take bool");
  const std::optional<Expr> exponent = literal_of(c[1]);
  const auto exponent_is = [&](double value) {
    return exponent && ir::equal(*exponent, number(c[1].type(), value));
  };
  return c.zip({c[0], c[1]}, [&](const Tuple& v) {
    const Expr x = widen(v[0]);
    if (exponent_is(2)) return cast(type, x * x);
    if (exponent_is(3)) return cast(type, x * x * x);
    if (v[1].type().is_integer()) {
      return type.is_float() ? cast(type, power_by_integer(x, v[1])) : whole_power(x, v[1]);
    }
    const DType real = v[1].type() == f64 ? f64 : real_type(type);
    const Expr y = cast(real, v[1]);
    const Expr value = cast(type, pow(cast(real, x), y));
    // A whole exponent must not lose the last unit to rounding.
    return type.is_float() ? value : select(y == floor(y), whole_power(x, cast(i64, y)), value);
  });
}

Tensor bit_shift(const Call& c) {
  const bool left = c.need<std::string>("direction") == "LEFT";
  return c.zip({operands(c, Takes::integers)[0], c[1]}, [&](const Tuple& v) {
    const DType type = v[0].type();
    const Expr fill = !left && type.is_signed() ? v[0] >> (type.bits - 1) : 0;
    return select(v[1] >= 0 && v[1] < int{type.bits}, left ? v[0] << v[1] : v[0] >> v[1], fill);
  });
}

Tensor where(const Call& c) {
  return c.zip({c[0], c[1], c.like(2, c[1])},
               [](const Tuple& v) { return select(v[0], v[1], v[2]); });
}

using enum Takes;

const Family family({
    {"Abs", {6}, 1, "", unary<numbers, abs>},
    {"Add", {7}, 2, "", binary<numbers, operator+ >},
    {"And", {7}, 2, "", binary<bools, operator&& >},
    {"BitShift", {11}, 2, "direction=LEFT|RIGHT", bit_shift},
    {"BitwiseAnd", {18}, 2, "", binary<integers, operator&>},
    {"BitwiseNot", {18}, 1, "", unary<integers, operator~ >},
    {"BitwiseOr", {18}, 2, "", binary<integers, operator| >},
    {"BitwiseXor", {18}, 2, "", binary<integers, operator^ >},
    {"Div", {7}, 2, "", binary<numbers, divide>},
    {"Equal", {7}, 2, "", binary<anything, operator== >},
    {"Greater", {9}, 2, "", binary<numbers, (operator>)>},
    {"GreaterOrEqual", {12}, 2, "", binary<numbers, (operator>=)>},
    {"Less", {9}, 2, "", binary<numbers, (operator<)>},
    {"LessOrEqual", {12}, 2, "", binary<numbers, (operator<=)>},
    {"Max", {8}, many, "", variadic<max>},
    {"Mean", {8}, many, "", mean},
    {"Min", {8}, many, "", variadic<min>},
    {"Mod", {10}, 2, "fmod=0|1", mod},
    {"Mul", {7}, 2, "", binary<numbers, operator*>},
    {"Neg", {6}, 1, "", unary<numbers, operator- >},
    {"Not", {1}, 1, "", unary<bools, operator! >},
    {"Or", {7}, 2, "", binary<bools, operator|| >},
    {"Pow", {7}, 2, "", power},
    {"Sign", {9}, 1, "", unary<numbers, sign>},
    {"Sub", {7}, 2, "", binary<numbers, operator- >},
    {"Sum", {8}, many, "", variadic<operator+ >},
    {"Where", {9}, 3, "", where},
    {"Xor", {7}, 2, "", binary<bools, operator^ >},
});

}  // namespace
}  // namespace warpfold::graph::onnx
