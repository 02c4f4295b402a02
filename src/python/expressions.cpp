// Expressions, with Python's meanings for the operators.
#include <nanobind/stl/array.h>

#include <cmath>

#include "python/bindings.h"
#include "warpfold/random.h"

namespace warpfold::python {
namespace {

using Unary = Expr (*)(const Expr&);
using Binary = Expr (*)(const Expr&, const Expr&);

template <class Operation>
Expr apply(const Expr& a, const Expr& b) {
  return Operation()(a, b);
}

bool are_bools(const Expr& a, const Expr& b) { return a.type().is_bool() && b.type().is_bool(); }

bool is_whole(const Expr& x) { return x.type().is_integer() || x.type().is_bool(); }

// The literal makes an f32 that is still computed in f64 beside one, which a cast would not.
Expr true_divide(const Expr& a, const Expr& b) {
  return is_whole(a) && is_whole(b) ? a * 1.0F / b : a / b;
}

// The floor of the exact quotient. Rounding may have taken `a / b` up to a whole number, and then
// the remainder, which a fused multiply-add gives exactly, has the wrong sign.
Expr floor_quotient(const Expr& a, const Expr& b) {
  const Expr q = floor(a / b);
  const Expr rest = select(q == 0, a, fma(-q, b, a));
  const Expr floored = q - ((rest < 0 && b > 0) || (rest > 0 && b < 0));
  return select(abs(a) == highest(f32) && b != 0, std::nanf(""), floored);
}

Expr floor_divide(const Expr& a, const Expr& b) {
  Expr quotient = a / b;
  const DType type = quotient.type();
  if (is_whole(quotient)) return quotient;
  if (type.is_complex()) return floor(quotient);  // Which refuses it.
  // Each select gives one operand the type that both have.
  const Expr x = select(true, a, b);
  const Expr y = select(false, a, b);
  if (type.bits >= f32.bits) return floor_quotient(x, y);
  return cast(type, floor_quotient(cast(f32, x), cast(f32, y)));
}

// As in NumPy, a count outside the type's width shifts every bit out, which leaves `rest`.
Expr shifted(const Expr& within, const Expr& count, const Expr& rest) {
  const int width = within.type().bits;
  if (const auto known = count.constant(); known >= 0 && known < width) return within;
  return select(count >= 0 && count < width, within, rest);
}

Expr shift_left(const Expr& a, const Expr& b) { return shifted(a << b, b, 0); }

Expr shift_right(const Expr& a, const Expr& b) {
  return shifted(a >> b, b, a.type().is_signed() ? select(a < 0, -1, 0) : 0);
}

// Beside a float, an integer too large for 64 bits is just a number.
Expr number_beside(const Expr& other, const nb::int_& number) {
  Expr value = nb::cast<Expr>(number);
  if (is_whole(value) || !is_whole(other)) return value;
  throw InputError(std::string(nb::str(number).c_str()) + " does not fit 64 bits. Cast " +
                   other.to_string() + " to a float, or use a smaller number");
}

void bind_binary(nb::class_<Expr>& expr, const std::string& name, Binary function, bool reflected) {
  const auto call = [=](const Expr& self, const Expr& other) {
    return reflected ? function(other, self) : function(self, other);
  };
  const std::string method = (reflected ? "__r" : "__") + name + "__";
  expr.def(
      method.c_str(),
      [=](const Expr& self, const nb::int_& other) {
        return call(self, number_beside(self, other));
      },
      nb::is_operator());
  expr.def(method.c_str(), call, nb::is_operator());
}

template <class Function>
struct Named {
  const char* name;
  Function function;
};

template <class Function>
struct Described {
  const char* name;
  Function function;
  const char* doc;
};

void bind_operators(nb::class_<Expr>& expr) {
  const Named<Binary> arithmetic[] = {
      {"add", apply<std::plus<>>},
      {"sub", apply<std::minus<>>},
      {"mul", apply<std::multiplies<>>},
      {"truediv", true_divide},
      {"floordiv", floor_divide},
      {"mod", apply<std::modulus<>>},
      {"pow", pow},
      {"lshift", shift_left},
      {"rshift", shift_right},
      {"and", [](const Expr& a, const Expr& b) { return are_bools(a, b) ? a && b : a & b; }},
      {"or", [](const Expr& a, const Expr& b) { return are_bools(a, b) ? a || b : a | b; }},
      {"xor", [](const Expr& a, const Expr& b) { return are_bools(a, b) ? a != b : a ^ b; }}};
  for (const auto [name, function] : arithmetic) {
    for (const bool reflected : {false, true}) bind_binary(expr, name, function, reflected);
  }
  const Named<Binary> comparisons[] = {
      {"eq", apply<std::equal_to<>>}, {"ne", apply<std::not_equal_to<>>},
      {"lt", apply<std::less<>>},     {"le", apply<std::less_equal<>>},
      {"gt", apply<std::greater<>>},  {"ge", apply<std::greater_equal<>>}};
  for (const auto [name, function] : comparisons) bind_binary(expr, name, function, false);
  expr.def("__neg__", [](const Expr& x) { return -x; })
      .def("__abs__", [](const Expr& x) { return abs(x); })
      .def("__invert__", [](const Expr& x) { return x.type().is_bool() ? !x : ~x; })
      .def("__hash__", [](const Expr& x) { return reinterpret_cast<std::intptr_t>(x.node()); })
      .def("__bool__", [](const Expr& x) -> bool {
        throw InputError(x.to_string() +
                         " has no value until the kernel runs. Write select(condition, a, b) for "
                         "`if`, and & | ~ for `and`, `or` and `not`; use warpfold's max and min");
      });
}

void bind_functions(nb::module_& m) {
  const Described<Unary> unary[] = {
      {"is_nan", is_nan, "Whether x is NaN."},
      {"abs", abs, "The magnitude of x."},
      {"floor", floor, "The greatest whole number that is not above x."},
      {"ceil", ceil, "The least whole number that is not below x."},
      {"round", round, "The nearest whole number. Ties go to even."},
      {"sqrt", sqrt, "The square root of x."},
      {"rsqrt", rsqrt, "1 / sqrt(x)."},
      {"exp", exp, "e to the power x."},
      {"exp2", exp2, "2 to the power x."},
      {"expm1", expm1, "exp(x) - 1, accurate also near zero."},
      {"log1p", log1p, "log(1 + x), accurate also near zero."},
      {"sigmoid", sigmoid, "1 / (1 + exp(-x))."},
      {"log", log, "The natural logarithm of x."},
      {"tanh", tanh, "The hyperbolic tangent of x."},
      {"erf", erf, "The error function of x."},
      {"sin", sin, "The sine of x, in radians."},
      {"cos", cos, "The cosine of x, in radians."},
      {"real", real, "The real part of x."},
      {"imag", imag, "The imaginary part of x."},
      {"conj", conj, "The complex conjugate of x."},
      {"fast_exp", fast_exp, "exp(x), within 8e-6 relative in f32."},
      {"fast_reciprocal", fast_reciprocal, "1 / x, within 2 ulp in f32."}};
  for (const auto [name, function, doc] : unary) m.def(name, function, "x"_a, doc);
  const Described<Binary> binary[] = {
      {"max", max, "The greater of the two, or NaN if either is."},
      {"min", min, "The lesser of the two, or NaN if either is."},
      {"max_number", max_number, "The greater of the two, skipping a NaN."},
      {"min_number", min_number, "The lesser of the two, skipping a NaN."},
      {"pow", pow, "a to the power b. Of two integers it is an integer."},
      {"trunc_div", trunc_div, "The quotient of integers, rounded towards zero."},
      {"trunc_mod", trunc_mod, "The remainder of trunc_div, which has the sign of a."},
      {"ceil_div", ceil_div, "The quotient of integers, rounded up."},
      {"make_complex", make_complex, "The complex number a + bi."}};
  for (const auto [name, function, doc] : binary) m.def(name, function, "a"_a, "b"_a, doc);
  m.def("fma", &fma, "a"_a, "b"_a, "c"_a, "a * b + c, rounded once.");
  m.def("select", &select, "condition"_a, "if_true"_a, "if_false"_a,
        "One of two values. Tensors are read only in the branch that is taken.");
  m.def("cast", &cast, "dtype"_a, "value"_a,
        "Converts a value. To a float it rounds to nearest; a float to an integer saturates.");
  m.def("bitcast", &bitcast, "dtype"_a, "value"_a, "The same bits, as another type of that size.");
  m.def("lowest", &lowest, "dtype"_a, "The least value of a type, which for most floats is -inf.");
  m.def("highest", &highest, "dtype"_a,
        "The greatest value of a type, which for most floats is inf.");
}

void bind_random(nb::module_& m) {
  m.def("philox", &philox, "counter"_a, "key"_a,
        "The four u32 words of Philox 4x32-10, from four words of counter and two of key.");
  m.def("random_bits", &random_bits, "seed"_a, "counter"_a, "stream"_a = 0,
        "A u32 that depends on its operands alone. Give each element its own counter.");
  m.def("random_uniform", &random_uniform, "seed"_a, "counter"_a, "stream"_a = 0,
        "dtype"_a.sig("f32") = f32, "A float in [0, 1), from the same bits.");
  m.def("random_normal", &random_normal, "seed"_a, "counter"_a, "stream"_a = 0,
        "An f32 with mean 0 and variance 1, from the same bits.");
}

}  // namespace

void bind_expressions(nb::module_& m) {
  nb::class_<Expr> expr(m, "Expr", constructed_in_python(),
                        "A scalar expression. A number takes the type of the operand beside it.");
  convert_from<bool, std::int64_t, std::uint64_t, double>(expr);
  expr.def_prop_ro("dtype", &Expr::type, "The type of its value.")
      .def_prop_ro("constant", &Expr::constant, "The value of an integer constant, or None.")
      .def("__repr__", &Expr::to_string);
  // NumPy's scalars then leave the arithmetic to us.
  expr.attr("__array_ufunc__") = nb::none();
  bind_operators(expr);
  nb::class_<Var, Expr>(m, "Var", constructed_in_python(),
                        "A loop axis, a run-time size or a scalar argument.")
      .def(nb::new_([](const std::string& name, DType type) { return Var(name, type); }), "name"_a,
           "dtype"_a.sig("index_type") = index_type)
      .def_prop_ro("name", &Var::name,
                   "For printing. Two Vars are different even if their names are the same.");
  bind_functions(m);
  bind_random(m);
}

}  // namespace warpfold::python
