// What the files of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "warpfold/compile.h"

// A class that, as an argument, may also be given as the Python types in OTHERS.
#define WARPFOLD_ALSO_TAKES(Class, OTHERS)                                                  \
  template <>                                                                               \
  struct nanobind::detail::type_caster<Class> : nanobind::detail::type_caster_base<Class> { \
    static constexpr auto Name = const_name("@") + const_name<Class>() +                    \
                                 const_name(" | " OTHERS "@") + const_name<Class>() +       \
                                 const_name("@");                                           \
  }

WARPFOLD_ALSO_TAKES(warpfold::Expr, "float");
WARPFOLD_ALSO_TAKES(warpfold::Target, "str");
WARPFOLD_ALSO_TAKES(warpfold::Parameter, "warpfold._core.Tensor | warpfold._core.Var");

namespace warpfold::python {

namespace nb = nanobind;
using namespace nb::literals;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_expressions(nb::module_& m);
void bind_definitions(nb::module_& m);
void bind_schedules(nb::module_& m);
void bind_arrays(nb::module_& m);
void bind_kernels(nb::module_& m);
void bind_models(nb::module_& m);
void bind_tools(nb::module_& m);

}  // namespace warpfold::python
