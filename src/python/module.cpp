#include "python/bindings.h"

namespace warpfold::python {
namespace {

void bind_errors(nb::module_& m) {
  const nb::exception<Error> error(m, "Error", PyExc_RuntimeError);
  const nb::exception<InputError> input(m, "InputError",
                                        nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  const nb::exception<ScheduleError> schedule(m, "ScheduleError", input);
  error.doc() = "Any failure in Warpfold.";
  input.doc() = "The caller's definition, argument, target or file is at fault.";
  schedule.doc() = "An illegal schedule. The second line of the message is the remedy.";
}

// What NumPy, ml_dtypes and PyTorch call each type.
constexpr std::pair<DType, std::string_view> common_names[] = {{boolean, "bool"},
                                                               {i8, "int8"},
                                                               {i16, "int16"},
                                                               {i32, "int32"},
                                                               {i64, "int64"},
                                                               {u8, "uint8"},
                                                               {u16, "uint16"},
                                                               {u32, "uint32"},
                                                               {u64, "uint64"},
                                                               {f8e4m3, "float8_e4m3fn"},
                                                               {f8e5m2, "float8_e5m2"},
                                                               {f8e4m3fnuz, "float8_e4m3fnuz"},
                                                               {f8e5m2fnuz, "float8_e5m2fnuz"},
                                                               {f16, "float16"},
                                                               {bf16, "bfloat16"},
                                                               {f32, "float32"},
                                                               {f64, "float64"},
                                                               {c64, "complex64"},
                                                               {c128, "complex128"}};

std::string name_of_type(nb::handle given) {
  if (nb::isinstance<nb::str>(given) || nb::isinstance<DType>(given)) return nb::str(given).c_str();
  // Python's own mean what they do to NumPy.
  for (const auto& [type, name] : {std::pair(&PyBool_Type, "bool"),
                                   {&PyLong_Type, "int64"},
                                   {&PyFloat_Type, "float64"},
                                   {&PyComplex_Type, "complex128"}}) {
    if (given.is(nb::handle(type))) return name;
  }
  const auto kind = nb::cast<std::string>(nb::str(given.type()));
  if (kind == "<class 'torch.dtype'>") return nb::str(nb::str(given).attr("split")(".")[1]).c_str();
  // A scalar type, such as numpy.float32, or a dtype.
  const bool scalar_type = given.is_type() && nb::hasattr(given, "__array_interface__");
  if (!scalar_type && !nb::hasattr(given, "isnative")) {
    const std::string text = nb::repr(given).c_str();
    throw nb::type_error(
        (text + " is not a type. Pass one such as warpfold.f32, numpy.float32 or torch.float32")
            .c_str());
  }
  return nb::str(nb::module_::import_("numpy").attr("dtype")(given)).c_str();
}

DType type_from(nb::handle given) {
  const std::string text = name_of_type(given);
  for (const auto& [type, name] : common_names) {
    if (text == name) return type;
  }
  return DType::parse(text);
}

void bind_types(nb::module_& m) {
  nb::class_<DType>(
      m, "DType", constructed_in_python(),
      "The type of an element. Its name, or NumPy's or PyTorch's type, serves as one.")
      .def(nb::new_([](nb::handle name) { return type_from(name); }), "name"_a)
      .def_prop_ro("name", &DType::name, "Such as 'f32'.")
      .def_prop_ro("bytes", &DType::bytes, "The size of one element.")
      .def_prop_ro("is_float", &DType::is_float, "Whether it is a real float, of any size.")
      .def_prop_ro("is_integer", &DType::is_integer, "Whether it is an integer or an index.")
      .def(
          "__eq__", [](DType a, DType b) { return a == b; }, "other"_a.noconvert(),
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](DType type) { return static_cast<int>(type.kind) << 8 | type.bits; })
      .def(
          "__reduce__",
          [](DType type) { return nb::make_tuple(nb::type<DType>(), nb::make_tuple(type.name())); },
          nb::sig("def __reduce__(self) -> tuple[typing.Any, ...]"))
      .def("__repr__", &DType::name);
  nb::implicitly_convertible<nb::handle, DType>();
  for (const DType type : {i8, i16, i32, i64, u8, u16, u32, u64, f8e4m3, f8e5m2, f8e4m3fnuz,
                           f8e5m2fnuz, f16, bf16, f32, f64, c64, c128}) {
    m.attr(type.name().c_str()) = type;
  }
  m.attr("boolean") = boolean;
  m.attr("index_type") = index_type;
}

void bind_targets(nb::module_& m) {
  nb::class_<Target>(m, "Target", constructed_in_python(),
                     "What to compile for, such as 'cpu', 'cuda' or 'rocm:gfx1100,warp=64'.")
      .def(nb::init<std::string>(), "name"_a)
      .def_prop_ro("name", &Target::name, "The full form, which is the same on every machine.")
      .def_prop_ro("is_gpu", &Target::is_gpu, "Whether it is a GPU.")
      .def_prop_ro("warp_size", &Target::warp_size, "The lanes of a warp, or 1 on a CPU.")
      .def_prop_ro("max_threads", &Target::max_threads, "The most in a block, or 1 on a CPU.")
      .def_prop_ro("vector_bytes", &Target::vector_bytes,
                   "A CPU's vector register, or a GPU thread's widest access.")
      .def_prop_ro("vector_registers", &Target::vector_registers,
                   "Those of a CPU core, or the most that a GPU thread should count on.")
      .def_prop_ro("multiprocessors", &Target::multiprocessors,
                   "The multiprocessors, compute units or cores of a typical device.")
      .def_prop_ro("cache_bytes", &Target::cache_bytes,
                   "A CPU core's own cache, or the shared memory that a GPU block can take.")
      .def_prop_ro("has_device", &Target::has_device, "Whether a device here runs its code.")
      .def(
          "__reduce__",
          [](const Target& target) {
            return nb::make_tuple(nb::type<Target>(), nb::make_tuple(target.name()));
          },
          nb::sig("def __reduce__(self) -> tuple[typing.Any, ...]"))
      .def("__repr__", [](const Target& target) { return "Target('" + target.name() + "')"; });
  m.def("representative_targets", &representative_targets,
        "The CPU, and a chip for each warp size and instruction family in this build.");
}

}  // namespace
}  // namespace warpfold::python

NB_MODULE(_core, m) {
  using namespace warpfold::python;
  // A program may still hold tensors and kernels when it exits.
  nb::set_leak_warnings(false);
  nb::set_implicit_cast_warnings(false);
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
  bind_builder(m);
  bind_converters(m);
  bind_tools(m);
  bind_foreign(m);
  bind_process(m);
}
