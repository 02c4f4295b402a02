// What the files of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "warpfold/compile.h"

// A class that, as an argument, may also be given as the Python types in OTHERS.
#define WARPFOLD_ALSO_TAKES(Class, OTHERS)                                        \
  template <>                                                                     \
  struct nanobind::detail::type_caster<warpfold::Class>                           \
      : nanobind::detail::type_caster_base<warpfold::Class> {                     \
    static constexpr auto Name =                                                  \
        io_name("warpfold._core." #Class " | " OTHERS, "warpfold._core." #Class); \
  }

WARPFOLD_ALSO_TAKES(DType, "object");
WARPFOLD_ALSO_TAKES(Expr, "float");
WARPFOLD_ALSO_TAKES(Parameter, "warpfold._core.Tensor | warpfold._core.Var");

namespace warpfold::python {

namespace nb = nanobind;
using namespace nb::literals;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// nanobind's own conversions would hide what is wrong with a name.
using TargetOrName = std::variant<Target, std::string>;
inline Target target_of(const TargetOrName& given) {
  return std::visit([](const auto& target) { return Target(target); }, given);
}

/// Lets a class of WARPFOLD_ALSO_TAKES be made from these types, and be given as them. nanobind
/// would not recognise its `__init__`.
template <class... From, class Class>
void convert_from(nb::class_<Class>& type) {
  (type.def(nb::new_([](const From& value) { return Class(value); })), ...);
  (nb::implicitly_convertible<From, Class>(), ...);
}

/// For a class with a constructor. Unless it has a slot for one, nanobind calls that directly, and
/// so goes round the wrapper that warpfold/_arguments.py puts in its place.
inline nb::type_slots constructed_in_python() {
  constexpr initproc until_defined = [](PyObject*, PyObject*, PyObject*) { return 0; };
  static const PyType_Slot slots[] = {{Py_tp_init, reinterpret_cast<void*>(until_defined)}, {}};
  return nb::type_slots(slots);
}

/// "x: f32[rows, 8], scale: f32".
std::string describe(const std::vector<Parameter>& parameters);

void bind_expressions(nb::module_& m);
void bind_definitions(nb::module_& m);
void bind_schedules(nb::module_& m);
void bind_arrays(nb::module_& m);
void bind_kernels(nb::module_& m);
void bind_models(nb::module_& m);
void bind_builder(nb::module_& m);
void bind_converters(nb::module_& m);
void bind_tools(nb::module_& m);
void bind_foreign(nb::module_& m);
void bind_process(nb::module_& m);

}  // namespace warpfold::python
