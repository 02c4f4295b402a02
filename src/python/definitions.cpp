// Tensors, reducers and the stages that compute them.
#include <nanobind/stl/pair.h>

#include "python/bindings.h"
#include "warpfold/gradients.h"

namespace warpfold::python {
namespace {

using Axes = std::variant<Var, std::vector<Var>>;
using Destinations = std::vector<std::pair<Expr, Expr>>;

ReduceAxes all_of(const Axes& axes) {
  return std::visit([](const auto& given) { return ReduceAxes(given); }, axes);
}

std::vector<Destination> all_of(const Destinations& pairs) {
  std::vector<Destination> to;
  for (const auto& [axis, index] : pairs) to.push_back({axis, index});
  return to;
}

void bind_tensor(nb::module_& m) {
  nb::class_<Tensor>(m, "Tensor", "An input, or one value of a stage. x[i, j] reads an element.")
      .def("__getitem__", [](const Tensor& x, const Expr& i) { return x(i); })
      .def("__getitem__", [](const Tensor& x, const std::vector<Expr>& index) { return x(index); })
      .def_prop_ro("name", &Tensor::name)
      .def_prop_ro("dtype", &Tensor::type)
      .def_prop_ro("shape", [](const Tensor& x) { return Shape(x.shape()); })
      .def_prop_ro("rank", &Tensor::rank)
      .def(
          "__eq__", [](const Tensor& a, const Tensor& b) { return a == b; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__",
           [](const Tensor& x) { return reinterpret_cast<std::intptr_t>(x.definition().get()); })
      .def("__repr__",
           [](const Tensor& x) {
             std::string sizes;
             for (const Expr& size : x.shape())
               sizes += (sizes.empty() ? "" : ", ") + size.to_string();
             return x.name() + ": " + x.type().name() + "[" + sizes + "]";
           })
      // Otherwise Python would iterate by reading elements for ever.
      .attr("__iter__") = nb::none();
  m.def("placeholder", &placeholder, "name"_a, "shape"_a, "dtype"_a.sig("f32") = f32);
  m.def("_define", &detail::define, "name"_a, "shape"_a, "arity"_a, "body"_a);
  nb::class_<Parameter> parameter(m, "Parameter");
  convert_from<Tensor, Var>(parameter);
  m.def("in_place", &in_place, "output"_a, "input"_a,
        "Lists an output that may overwrite an input.");
  m.def("gradients", &gradients, "outputs"_a, "inputs"_a, "cotangents"_a,
        "saved"_a = std::vector<Tensor>(),
        "The definition of each input's gradient, given a cotangent for each output.");
}

void bind_reducer(nb::module_& m) {
  nb::enum_<Symmetry>(m, "Symmetry")
      .value("ordered", Symmetry::ordered)
      .value("commutative", Symmetry::commutative)
      .value("bitwise", Symmetry::bitwise);
  nb::class_<Reducer>(m, "Reducer", "An associative way to combine tuples, with its identity.")
      .def(nb::init<const Tuple&, const Reducer::Combine&, Symmetry>(), "identity"_a, "combine"_a,
           "symmetry"_a = Symmetry::ordered)
      .def_static("sum", &Reducer::sum, "dtype"_a)
      .def_static("prod", &Reducer::prod, "dtype"_a)
      .def_static("max", &Reducer::max, "dtype"_a)
      .def_static("min", &Reducer::min, "dtype"_a)
      .def_static("max_number", &Reducer::max_number, "dtype"_a)
      .def_static("min_number", &Reducer::min_number, "dtype"_a)
      .def_static("argmax", &Reducer::argmax, "dtype"_a, "last"_a = false)
      .def_static("argmin", &Reducer::argmin, "dtype"_a, "last"_a = false)
      .def_static("last", &Reducer::last, "dtype"_a);
}

void bind_reductions(nb::module_& m) {
  m.def("reduce_axis", nb::overload_cast<const std::string&, const Expr&>(&reduce_axis), "name"_a,
        "extent"_a);
  m.def("reduce_axis",
        nb::overload_cast<const std::string&, const Expr&, const Expr&>(&reduce_axis), "name"_a,
        "begin"_a, "end"_a);
  m.def(
      "reduce",
      [](const Reducer& reducer, const Tuple& values, const Axes& axes, const Tuple& initial) {
        return reduce(reducer, values, all_of(axes), initial);
      },
      "reducer"_a, "values"_a, "axes"_a, "initial"_a = Tuple());
  for (const auto& [name, function] : {std::pair("reduce_sum", &reduce_sum),
                                       {"reduce_prod", &reduce_prod},
                                       {"reduce_max", &reduce_max},
                                       {"reduce_min", &reduce_min}}) {
    m.def(
        name,
        [function](const Expr& value, const Axes& axes) { return function(value, all_of(axes)); },
        "value"_a, "axes"_a);
  }
  m.def(
      "scan",
      [](const Reducer& reducer, const Tuple& values, const Var& axis, bool exclusive,
         bool reverse) { return scan(reducer, values, axis, {exclusive, reverse}); },
      "reducer"_a, "values"_a, "axis"_a, nb::kw_only(), "exclusive"_a = false, "reverse"_a = false);
  m.def(
      "scan_sum",
      [](const Expr& value, const Var& axis, bool exclusive, bool reverse) {
        return scan_sum(value, axis, {exclusive, reverse});
      },
      "value"_a, "axis"_a, nb::kw_only(), "exclusive"_a = false, "reverse"_a = false);
  m.def(
      "scatter",
      [](const Reducer& reducer, const Tuple& values, const Axes& axes, const Destinations& to,
         const Tuple& initial, const Expr& where) {
        return scatter(reducer, values, all_of(axes), all_of(to), {initial, where});
      },
      "reducer"_a, "values"_a, "axes"_a, "to"_a, nb::kw_only(), "initial"_a = Tuple(),
      "where"_a = true);
  m.def(
      "scatter_sum",
      [](const Expr& value, const Axes& axes, const Destinations& to) {
        return scatter_sum(value, all_of(axes), all_of(to));
      },
      "value"_a, "axes"_a, "to"_a);
}

void bind_folds(nb::module_& m) {
  using Tensors = std::vector<Tensor>;
  m.def(
      "fold",
      [](const Tuple& state, const Expr& steps, const std::function<Tuple(Var, Tuple)>& next) {
        return fold(state, steps, next);
      },
      "state"_a, "steps"_a, "next"_a);
  m.def(
      "fold",
      [](const Tensors& state, const Expr& steps, const std::function<Tensors(Var)>& next,
         const Tuple& result) { return fold(state, steps, next, result); },
      "state"_a, "steps"_a, "next"_a, "result"_a);
}

}  // namespace

void bind_definitions(nb::module_& m) {
  bind_tensor(m);
  bind_reducer(m);
  bind_reductions(m);
  bind_folds(m);
}

}  // namespace warpfold::python
