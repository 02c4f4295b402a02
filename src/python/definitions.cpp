// Tensors, reducers and the stages that compute them.
#include <nanobind/stl/pair.h>

#include "python/bindings.h"
#include "warpfold/gradients.h"
#include "warpfold/recurrence.h"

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
      .def(
          "__getitem__", [](const Tensor& x, const Expr& i) { return x(i); }, "index"_a)
      .def(
          "__getitem__", [](const Tensor& x, const std::vector<Expr>& index) { return x(index); },
          "index"_a)
      .def_prop_ro("name", &Tensor::name, "For printing, profiles and errors.")
      .def_prop_ro("dtype", &Tensor::type, "The type of its elements.")
      .def_prop_ro(
          "shape", [](const Tensor& x) { return Shape(x.shape()); }, "A list of its sizes.")
      .def_prop_ro("rank", &Tensor::rank, "The number of its axes.")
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
  m.def("placeholder", &placeholder, "name"_a, "shape"_a, "dtype"_a.sig("f32") = f32,
        "An input. A size is an integer, or a Var for one that is known at run time.");
  m.def("_define", &detail::define, "name"_a, "shape"_a, "arity"_a, "body"_a);
  nb::class_<Parameter> parameter(m, "Parameter", constructed_in_python(),
                                  "A kernel's parameter: a tensor, a scalar Var, or in_place().");
  convert_from<Tensor, Var>(parameter);
  parameter.def("__repr__", [](const Parameter& self) {
    const std::string over =
        self.overwritten.definition() ? " over " + self.overwritten.name() : "";
    return "<Parameter " + (self.tensor.definition() ? self.tensor.name() : self.scalar.name()) +
           over + ">";
  });
  m.def("in_place", &in_place, "output"_a, "input"_a,
        "Lists an output that may overwrite an input.");
  m.def("gradients", &gradients, "outputs"_a, "inputs"_a, "cotangents"_a,
        "saved"_a = std::vector<std::pair<Tensor, Tensor>>(),
        "The definition of each input's gradient, given a cotangent for each output.");
}

void bind_reducer(nb::module_& m) {
  nb::enum_<Symmetry>(m, "Symmetry", "What a reducer allows beyond regrouping.")
      .value("ordered", Symmetry::ordered, "Operands keep their order.")
      .value("commutative", Symmetry::commutative, "Operands may be swapped.")
      .value("bitwise", Symmetry::bitwise, "Swapping the operands gives the same bits.");
  nb::class_<Reducer>(m, "Reducer", constructed_in_python(),
                      "An associative way to combine tuples, with its identity.")
      .def(nb::init<const Tuple&, const Reducer::Combine&, Symmetry>(), "identity"_a, "combine"_a,
           "symmetry"_a = Symmetry::ordered)
      .def_static("sum", &Reducer::sum, "dtype"_a, "Adds.")
      .def_static("prod", &Reducer::prod, "dtype"_a, "Multiplies.")
      .def_static("max", &Reducer::max, "dtype"_a, "Keeps the greatest, or a NaN.")
      .def_static("min", &Reducer::min, "dtype"_a, "Keeps the least, or a NaN.")
      .def_static("max_number", &Reducer::max_number, "dtype"_a,
                  "Keeps the greatest, skipping NaNs.")
      .def_static("min_number", &Reducer::min_number, "dtype"_a, "Keeps the least, skipping NaNs.")
      .def_static("argmax", &Reducer::argmax, "dtype"_a, "last"_a = false,
                  "Over (value, i64 position). Ties go to the first position, or the last.")
      .def_static("argmin", &Reducer::argmin, "dtype"_a, "last"_a = false,
                  "Over (value, i64 position). Ties go to the first position, or the last.")
      .def_static("last", &Reducer::last, "dtype"_a,
                  "Over (value, bool present): the last value that is present.")
      .def("__repr__", [](const Reducer& self) {
        std::string types;
        for (const DType type : self.types()) types += (types.empty() ? "" : ", ") + type.name();
        return "<Reducer of " + types + ">";
      });
}

void bind_reductions(nb::module_& m) {
  m.def("reduce_axis", nb::overload_cast<const std::string&, const Expr&>(&reduce_axis), "name"_a,
        "extent"_a, "An axis to reduce over, from 0 to extent - 1.");
  m.def("reduce_axis",
        nb::overload_cast<const std::string&, const Expr&, const Expr&>(&reduce_axis), "name"_a,
        "begin"_a, "end"_a, "An axis to reduce over, from begin to end - 1.");
  m.def(
      "reduce",
      [](const Reducer& reducer, const Tuple& values, const Axes& axes, const Tuple& initial) {
        return reduce(reducer, values, all_of(axes), initial);
      },
      "reducer"_a, "values"_a, "axes"_a, "initial"_a = Tuple(),
      "Combines a tuple of values over the axes, after `initial` if there is one.");
  for (const auto& [name, function, doc] :
       {std::tuple("reduce_sum", &reduce_sum,
                   "The sum over an axis or several. Halves add in f32."),
        {"reduce_prod", &reduce_prod, "The product over an axis or several."},
        {"reduce_max", &reduce_max, "The maximum over an axis or several, or NaN if there is one."},
        {"reduce_min", &reduce_min,
         "The minimum over an axis or several, or NaN if there is one."}}) {
    m.def(
        name,
        [function](const Expr& value, const Axes& axes) { return function(value, all_of(axes)); },
        "value"_a, "axes"_a, doc);
  }
  m.def(
      "scan",
      [](const Reducer& reducer, const Tuple& values, const Var& axis, bool exclusive,
         bool reverse) { return scan(reducer, values, axis, {exclusive, reverse}); },
      "reducer"_a, "values"_a, "axis"_a, nb::kw_only(), "exclusive"_a = false, "reverse"_a = false,
      "The running combination of values along one of the stage's own axes.");
  m.def(
      "scan_sum",
      [](const Expr& value, const Var& axis, bool exclusive, bool reverse) {
        return scan_sum(value, axis, {exclusive, reverse});
      },
      "value"_a, "axis"_a, nb::kw_only(), "exclusive"_a = false, "reverse"_a = false,
      "The running sum along one of the stage's own axes.");
  m.def(
      "scatter",
      [](const Reducer& reducer, const Tuple& values, const Axes& axes, const Destinations& to,
         const Tuple& initial, const Expr& where) {
        return scatter(reducer, values, all_of(axes), all_of(to), {initial, where});
      },
      "reducer"_a, "values"_a, "axes"_a, "to"_a, nb::kw_only(), "initial"_a = Tuple(),
      "where"_a = true,
      "Combines, in each element, the updates that the pairs (axis, index) of `to` send there.");
  m.def(
      "scatter_sum",
      [](const Expr& value, const Axes& axes, const Destinations& to) {
        return scatter_sum(value, all_of(axes), all_of(to));
      },
      "value"_a, "axes"_a, "to"_a,
      "Adds up, in each element, the updates that the pairs (axis, index) of `to` send there.");
}

void bind_folds(nb::module_& m) {
  using Tensors = std::vector<Tensor>;
  m.def(
      "fold",
      [](const Tuple& state, const Expr& steps, const std::function<Tuple(Var, Tuple)>& next) {
        return fold(state, steps, next);
      },
      "state"_a, "steps"_a, "next"_a,
      "Replaces the state by next(step, state) for each step in turn, and gives the last.");
  m.def(
      "fold",
      [](const Tensors& state, const Expr& steps, const std::function<Tensors(Var)>& next,
         const Tuple& result) { return fold(state, steps, next, result); },
      "state"_a, "steps"_a, "next"_a, "result"_a,
      "The same for a state of whole tensors, which `result` reads after the last step.");
  using Pair = std::pair<Tensors, Tensors>;
  m.def(
      "recurrence",
      [](const std::string& name, const Tensors& initial, const Expr& count,
         const std::function<Pair(Var, Tensors)>& next, const std::vector<int>& axes) {
        const auto step = [&](const Var& t, const Tensors& state) {
          const Pair one = next(t, state);
          return Steps{one.first, one.second};
        };
        const Steps all = recurrence(name, initial, count, step, axes);
        return Pair(all.state, all.outputs);
      },
      "name"_a, "initial"_a, "count"_a, "next"_a, "axes"_a = std::vector<int>(),
      "Takes steps in turn. Both `next` and this return the state and a list of outputs.");
}

}  // namespace

void bind_definitions(nb::module_& m) {
  bind_tensor(m);
  bind_reducer(m);
  bind_reductions(m);
  bind_folds(m);
}

}  // namespace warpfold::python
