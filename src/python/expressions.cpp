// Expressions, with Python's meanings for the operators.
#include "python/bindings.h"

namespace warpfold::python {
namespace {

using Unary = Expr (*)(const Expr&);
using Binary = Expr (*)(const Expr&, const Expr&);

template <class Operation>
Expr apply(const Expr& a, const Expr& b) {
  return Operation()(a, b);
}

bool are_bools(const Expr& a, const Expr& b) { return a.type().is_bool() && b.type().is_bool(); }

Expr true_divide(const Expr& a, const Expr& b) {
  return (a + b).type().is_integer() ? cast(f32, a) / b : a / b;
}

Expr floor_divide(const Expr& a, const Expr& b) {
  const Expr quotient = a / b;
  return quotient.type().is_float() ? floor(quotient) : quotient;
}

template <class Function>
struct Named {
  const char* name;
  Function function;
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
      {"lshift", [](const Expr& a, const Expr& b) { return a << b; }},
      {"rshift", [](const Expr& a, const Expr& b) { return a >> b; }},
      {"and", [](const Expr& a, const Expr& b) { return are_bools(a, b) ? a && b : a & b; }},
      {"or", [](const Expr& a, const Expr& b) { return are_bools(a, b) ? a || b : a | b; }},
      {"xor", [](const Expr& a, const Expr& b) { return are_bools(a, b) ? a != b : a ^ b; }}};
  for (const auto [name, function] : arithmetic) {
    const auto reflected = [function](const Expr& b, const Expr& a) { return function(a, b); };
    expr.def(("__" + std::string(name) + "__").c_str(), function, nb::is_operator());
    expr.def(("__r" + std::string(name) + "__").c_str(), reflected, nb::is_operator());
  }
  const Named<Binary> comparisons[] = {
      {"__eq__", apply<std::equal_to<>>}, {"__ne__", apply<std::not_equal_to<>>},
      {"__lt__", apply<std::less<>>},     {"__le__", apply<std::less_equal<>>},
      {"__gt__", apply<std::greater<>>},  {"__ge__", apply<std::greater_equal<>>}};
  for (const auto [name, function] : comparisons) expr.def(name, function, nb::is_operator());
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
  const Named<Unary> unary[] = {{"is_nan", is_nan},
                                {"abs", abs},
                                {"floor", floor},
                                {"ceil", ceil},
                                {"round", round},
                                {"sqrt", sqrt},
                                {"exp", exp},
                                {"log", log},
                                {"tanh", tanh},
                                {"erf", erf},
                                {"sin", sin},
                                {"cos", cos},
                                {"real", real},
                                {"imag", imag},
                                {"conj", conj},
                                {"fast_exp", fast_exp},
                                {"fast_reciprocal", fast_reciprocal}};
  for (const auto [name, function] : unary) m.def(name, function, "x"_a);
  const Named<Binary> binary[] = {{"max", max},
                                  {"min", min},
                                  {"max_number", max_number},
                                  {"min_number", min_number},
                                  {"pow", pow},
                                  {"trunc_div", trunc_div},
                                  {"trunc_mod", trunc_mod},
                                  {"ceil_div", ceil_div},
                                  {"make_complex", make_complex}};
  for (const auto [name, function] : binary) m.def(name, function, "a"_a, "b"_a);
  m.def("fma", &fma, "a"_a, "b"_a, "c"_a);
  m.def("select", &select, "condition"_a, "if_true"_a, "if_false"_a,
        "Tensors are read only in the branch that is taken.");
  m.def("cast", &cast, "dtype"_a, "value"_a);
  m.def("bitcast", &bitcast, "dtype"_a, "value"_a);
  m.def("lowest", &lowest, "dtype"_a);
  m.def("highest", &highest, "dtype"_a);
}

}  // namespace

void bind_expressions(nb::module_& m) {
  nb::class_<Expr> expr(m, "Expr",
                        "A scalar expression. A number takes the type of the operand beside it.");
  convert_from<bool, std::int64_t, double>(expr);
  expr.def_prop_ro("dtype", &Expr::type)
      .def_prop_ro("constant", &Expr::constant, "The value of an integer constant, or None.")
      .def("__repr__", &Expr::to_string);
  // NumPy's scalars then leave the arithmetic to us.
  expr.attr("__array_ufunc__") = nb::none();
  bind_operators(expr);
  nb::class_<Var, Expr>(m, "Var", "A loop axis, a run-time size or a scalar argument.")
      .def(nb::new_([](const std::string& name, DType type) { return Var(name, type); }), "name"_a,
           "dtype"_a.sig("index_type") = index_type)
      .def_prop_ro("name", &Var::name);
  bind_functions(m);
}

}  // namespace warpfold::python
