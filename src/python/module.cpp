#include "python/bindings.h"

namespace warpfold::python {
namespace {

void bind_errors(nb::module_& m) {
  const nb::exception<Error> error(m, "Error", PyExc_RuntimeError);
  const nb::exception<InputError> input(m, "InputError",
                                        nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  const nb::exception<ScheduleError> schedule(m, "ScheduleError", input);
}

void bind_types(nb::module_& m) {
  nb::class_<DType>(m, "DType")
      .def(
          "__init__",
          [](DType* self, const std::string& name) { new (self) DType(DType::parse(name)); },
          "name"_a)
      .def_prop_ro("name", &DType::name)
      .def_prop_ro("bytes", &DType::bytes)
      .def_prop_ro("is_float", &DType::is_float)
      .def_prop_ro("is_integer", &DType::is_integer)
      .def(
          "__eq__", [](DType a, DType b) { return a == b; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](DType type) { return static_cast<int>(type.kind) << 8 | type.bits; })
      .def(
          "__reduce__",
          [](DType type) { return nb::make_tuple(nb::type<DType>(), nb::make_tuple(type.name())); },
          nb::sig("def __reduce__(self) -> tuple[typing.Any, ...]"))
      .def("__repr__", &DType::name);
  for (const DType type : {i8, i16, i32, i64, u8, u16, u32, u64, f8e4m3, f8e5m2, f8e4m3fnuz,
                           f8e5m2fnuz, f16, bf16, f32, f64, c64, c128}) {
    m.attr(type.name().c_str()) = type;
  }
  m.attr("boolean") = boolean;
  m.attr("index_type") = index_type;
}

void bind_targets(nb::module_& m) {
  nb::class_<Target>(m, "Target", "What to compile for, such as 'rocm:gfx1100,warp=64'.")
      .def(nb::init<std::string>(), "name"_a)
      .def_prop_ro("name", &Target::name)
      .def_prop_ro("is_gpu", &Target::is_gpu)
      .def_prop_ro("warp_size", &Target::warp_size)
      .def_prop_ro("max_threads", &Target::max_threads)
      .def_prop_ro("vector_bytes", &Target::vector_bytes)
      .def_prop_ro("multiprocessors", &Target::multiprocessors)
      .def_prop_ro("vector_registers", &Target::vector_registers)
      .def_prop_ro("multiprocessors", &Target::multiprocessors)
      .def_prop_ro("cache_bytes", &Target::cache_bytes)
      .def_prop_ro("has_device", &Target::has_device)
      .def(
          "__reduce__",
          [](const Target& target) {
            return nb::make_tuple(nb::type<Target>(), nb::make_tuple(target.name()));
          },
          nb::sig("def __reduce__(self) -> tuple[typing.Any, ...]"))
      .def("__repr__", [](const Target& target) { return "Target('" + target.name() + "')"; });
  m.def("representative_targets", &representative_targets);
}

}  // namespace
}  // namespace warpfold::python

NB_MODULE(_core, m) {
  using namespace warpfold::python;
  // A program may still hold tensors and kernels when it exits.
  nb::set_leak_warnings(false);
  m.attr("_version") = WARPFOLD_VERSION;
  bind_errors(m);
  bind_types(m);
  bind_targets(m);
  bind_expressions(m);
  bind_definitions(m);
  bind_schedules(m);
  bind_arrays(m);
  bind_kernels(m);
  bind_models(m);
  bind_tools(m);
  bind_foreign(m);
  bind_process(m);
}
