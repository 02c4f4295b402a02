// The scheduling language, and operators.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include "python/bindings.h"
#include "python/interrupts.h"
#include "warpfold/knobs.h"
#include "warpfold/ops/named.h"

namespace warpfold::python {
namespace {

std::vector<Var> split(Stage stage, const Var& axis, const std::vector<std::int64_t>& f) {
  const auto listed = [](const auto& loops) {
    return std::vector<Var>(loops.begin(), loops.end());
  };
  switch (f.size()) {
    case 1: return listed(stage.split(axis, f[0]));
    case 2: return listed(stage.split(axis, f[0], f[1]));
    case 3: return listed(stage.split(axis, f[0], f[1], f[2]));
    case 4: return listed(stage.split(axis, f[0], f[1], f[2], f[3]));
    default:
      throw InputError("a split takes one to four factors. For more, split one of its loops again");
  }
}

void bind_stage(nb::module_& m) {
  nb::enum_<GpuIndex>(m, "GpuIndex")
      .value("thread_x", thread_x)
      .value("thread_y", thread_y)
      .value("thread_z", thread_z)
      .value("block_x", block_x)
      .value("block_y", block_y)
      .value("block_z", block_z)
      .value("matrix_rows", matrix_rows)
      .value("matrix_columns", matrix_columns)
      .value("all_threads", all_threads)
      .export_values();
  nb::enum_<Memory>(m, "Memory").value("local", local).value("shared", shared).export_values();
  nb::class_<Stage>(m, "Stage", "The loops and storage of one tensor in a Schedule.")
      .def("axis", &Stage::axis, "position"_a)
      .def("reduce_axis", &Stage::reduce_axis, "position"_a = 0)
      .def("loops", &Stage::loops)
      .def(
          "split",
          [](Stage& stage, const Var& axis, const nb::args& factors) {
            std::vector<std::int64_t> numbers;
            if (!nb::try_cast(factors, numbers))
              throw nb::type_error("a split's factors are integers");
            return split(stage, axis, numbers);
          },
          "axis"_a, "factors"_a, nb::sig("def split(self, axis: Var, *factors: int) -> list[Var]"))
      .def("divide", &Stage::divide, "axis"_a, "parts"_a)
      .def("fuse", &Stage::fuse, "axes"_a)
      .def("reorder", &Stage::reorder, "axes"_a)
      .def("bind", &Stage::bind, "axis"_a, "index"_a)
      .def("vectorize", &Stage::vectorize, "axis"_a)
      .def("unroll", &Stage::unroll, "axis"_a)
      .def("tensorize", &Stage::tensorize, "rows"_a, "columns"_a, "depth"_a)
      .def("parallel", &Stage::parallel, "axis"_a)
      .def("compute_at", &Stage::compute_at, "host"_a, "axis"_a)
      .def("compute_inline", &Stage::compute_inline)
      .def("compute_with", &Stage::compute_with, "earlier"_a)
      .def("tile_like", &Stage::tile_like, "model"_a)
      .def("clamp", &Stage::clamp, "axis"_a)
      .def("pipeline", &Stage::pipeline, "depth"_a)
      .def("double_buffer", &Stage::double_buffer)
      .def(
          "prefetch",
          [](Stage& stage, const Expr& element, const std::optional<Var>& loop) {
            return stage.prefetch(element, loop.value_or(Var()));
          },
          "element"_a, "loop"_a = nb::none())
      .def("stream_stores", &Stage::stream_stores)
      .def("store_in", &Stage::store_in, "memory"_a)
      .def("split_storage", &Stage::split_storage, "dimension"_a, "factor"_a)
      .def("reorder_storage", &Stage::reorder_storage, "dimensions"_a)
      .def("pad_storage", &Stage::pad_storage, "dimension"_a, "elements"_a)
      .def("swizzle", &Stage::swizzle);
}

void bind_schedule(nb::module_& m) {
  nb::class_<Schedule>(m, "Schedule", "How some outputs are computed. print() shows its loops.")
      .def(nb::init<const std::vector<Tensor>&>(), "outputs"_a)
      .def("__getitem__", &Schedule::operator[], "tensor"_a)
      .def("cache_read", &Schedule::cache_read, "tensor"_a, "memory"_a,
           "readers"_a = std::vector<Tensor>())
      .def("cache_element", &Schedule::cache_element, "reader"_a, "read"_a, "memory"_a)
      .def("cache_write", &Schedule::cache_write, "tensor"_a, "memory"_a)
      .def("rfactor", &Schedule::rfactor, "tensor"_a, "axis"_a)
      .def("clone", &Schedule::clone)
      .def("redefine", &Schedule::redefine, "tensor"_a, "other"_a)
      .def("assume", &Schedule::assume, "condition"_a)
      .def("assume_unit_stride", &Schedule::assume_unit_stride, "tensor"_a)
      .def("assume_strides", &Schedule::assume_strides, "parameter"_a, "strides"_a)
      .def("__str__", &Schedule::to_string);
  nb::class_<Knobs>(m, "Knobs", "The numbers in a schedule that tune() may change.")
      .def(
          "__init__",
          [](Knobs* self, const std::string& name, const std::vector<Tensor>& tensors,
             const TargetOrName& target) { new (self) Knobs(name, tensors, target_of(target)); },
          "name"_a, "tensors"_a, "target"_a)
      .def("choose", &Knobs::choose, "knob"_a, "usual"_a, "others"_a);
}

void bind_operator(nb::module_& m) {
  nb::class_<Variant>(m, "Variant")
      .def(nb::init<Schedule, std::vector<Parameter>>(), "schedule"_a, "parameters"_a)
      .def_ro("schedule", &Variant::schedule);
  nb::class_<Operator>(m, "Operator",
                       "What to compile: schedules with like parameters, or IR text.")
      .def(nb::init<Schedule, std::vector<Parameter>>(), "schedule"_a, "parameters"_a)
      .def(nb::init<std::vector<Variant>>(), "variants"_a)
      .def_static("from_ir", &Operator::from_ir, "text"_a)
      .def_prop_ro("variants", [](const Operator& op) { return std::vector(op.variants()); });
  m.def(
      "auto_schedule",
      [](const std::vector<Parameter>& parameters, const TargetOrName& target) {
        return without_gil([&] { return auto_schedule(parameters, target_of(target)); });
      },
      "parameters"_a, "target"_a = "cpu");
  m.def(
      "_named",
      [](const std::string& name, const std::vector<Shape>& shapes, DType type,
         const std::vector<std::string>& settings, const TargetOrName& target) {
        return without_gil(
            [&] { return ops::named(name, shapes, type, settings, target_of(target)); });
      },
      "name"_a, "shapes"_a, "dtype"_a, "settings"_a, "target"_a);
  m.def("operator_names", &ops::names);
}

}  // namespace

void bind_schedules(nb::module_& m) {
  bind_stage(m);
  bind_schedule(m);
  bind_operator(m);
}

}  // namespace warpfold::python
