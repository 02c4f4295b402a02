// The scheduling language, and operators.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include "python/bindings.h"
#include "python/interrupts.h"
#include "schedules/automatic/constants.h"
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

std::string names_of(const std::vector<Var>& loops) {
  std::string text;
  for (const Var& loop : loops) text += (text.empty() ? "" : ", ") + loop.name();
  return "[" + text + "]";
}

void bind_stage(nb::module_& m) {
  nb::enum_<GpuIndex>(m, "GpuIndex", "The GPU index that Stage.bind spreads a loop over.")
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
  nb::enum_<Memory>(
      m, "Memory", "Where an inner stage keeps its values: with each thread, or shared by a block.")
      .value("local", local)
      .value("shared", shared)
      .export_values();
  nb::class_<Stage>(m, "Stage", "The loops and storage of one tensor in a Schedule.")
      .def("axis", &Stage::axis, "position"_a,
           "One of the definition's own axes. Negative positions count from the end.")
      .def("reduce_axis", &Stage::reduce_axis, "position"_a = 0,
           "One of the definition's reduction axes.")
      .def("loops", &Stage::loops, "The current loops, outermost first.")
      .def(
          "split",
          [](Stage& stage, const Var& axis, const nb::args& factors) {
            std::vector<std::int64_t> numbers;
            if (!nb::try_cast(factors, numbers))
              throw nb::type_error("a split's factors are integers");
            return split(stage, axis, numbers);
          },
          "axis"_a, "factors"_a, nb::sig("def split(self, axis: Var, *factors: int) -> list[Var]"),
          "Splits a loop by the extents of its new inner loops. Returns all, outermost first.")
      .def("divide", &Stage::divide, "axis"_a, "parts"_a,
           "Splits a loop by the extent of its new outer loop.")
      .def("fuse", &Stage::fuse, "axes"_a, "Joins adjacent loops, given outermost first, into one.")
      .def("reorder", &Stage::reorder, "axes"_a,
           "Puts these loops in this order, in the places that they hold now.")
      .def("bind", &Stage::bind, "axis"_a, "index"_a,
           "Spreads a loop over a GPU's threads or blocks.")
      .def("vectorize", &Stage::vectorize, "axis"_a, "Makes a loop the lanes of a vector.")
      .def("unroll", &Stage::unroll, "axis"_a, "Unrolls a loop.")
      .def("tensorize", &Stage::tensorize, "rows"_a, "columns"_a, "depth"_a,
           "Gives the three innermost loops of a sum of products to a warp's matrix unit.")
      .def("parallel", &Stage::parallel, "axis"_a, "Spreads a loop over CPU threads.")
      .def("compute_at", &Stage::compute_at, "host"_a, "axis"_a,
           "Computes, in each iteration of a loop of the host, the part that is needed there.")
      .def("compute_inline", &Stage::compute_inline,
           "Puts this stage's formula wherever it is read.")
      .def("compute_with", &Stage::compute_with, "earlier"_a,
           "Runs this stage in the loops of the one that is computed just before it.")
      .def("tile_like", &Stage::tile_like, "model"_a,
           "Gives this stage the splits, order and bindings of another's loops.")
      .def("clamp", &Stage::clamp, "axis"_a,
           "Has loops that run past the end of an axis work on its last element again.")
      .def("pipeline", &Stage::pipeline, "depth"_a,
           "Loads each iteration's values during earlier ones, in up to `depth` buffers.")
      .def("double_buffer", &Stage::double_buffer, "The same as pipeline(2).")
      .def(
          "prefetch",
          [](Stage& stage, const Expr& element, const std::optional<Var>& loop) {
            return stage.prefetch(element, loop.value_or(Var()));
          },
          "element"_a, "loop"_a = nb::none(),
          "Asks the cache for an element, beside each one computed or once in a loop.")
      .def("stream_stores", &Stage::stream_stores,
           "Writes this stage past the cache, where the target can.")
      .def("store_in", &Stage::store_in, "memory"_a,
           "Chooses the memory of a stage that is computed inside another.")
      .def("split_storage", &Stage::split_storage, "dimension"_a, "factor"_a,
           "Splits a dimension of the storage in two.")
      .def("reorder_storage", &Stage::reorder_storage, "dimensions"_a,
           "Permutes the dimensions of the storage.")
      .def("pad_storage", &Stage::pad_storage, "dimension"_a, "elements"_a,
           "Adds unused elements to a dimension of the storage.")
      .def("swizzle", &Stage::swizzle,
           "Permutes the rows of a shared tile, so that columns meet no bank conflicts.")
      .def("__repr__", [](const Stage& stage) {
        return "<Stage with the loops " + names_of(stage.loops()) + ">";
      });
}

void bind_schedule(nb::module_& m) {
  nb::class_<Schedule>(m, "Schedule", constructed_in_python(),
                       "How some outputs are computed. print() shows its loops.")
      .def(nb::init<const std::vector<Tensor>&>(), "outputs"_a)
      .def("__getitem__", &Schedule::operator[], "tensor"_a)
      .def("cache_read", &Schedule::cache_read, "tensor"_a, "memory"_a,
           "readers"_a = std::vector<Tensor>(),
           "Adds a copy of a tensor, for its readers or just these to read instead.")
      .def("cache_element", &Schedule::cache_element, "reader"_a, "read"_a, "memory"_a,
           "Like cache_read, for one read over the axes of the reader.")
      .def("cache_write", &Schedule::cache_write, "tensor"_a, "memory"_a,
           "Moves a tensor's work to a new stage, and leaves the tensor as a copy of that.")
      .def("rfactor", &Schedule::rfactor, "tensor"_a, "axis"_a,
           "Adds a stage of partial results, whose last axis is this reduction loop.")
      .def("clone", &Schedule::clone,
           "A schedule that starts as this one, and changes apart from it.")
      .def("redefine", &Schedule::redefine, "tensor"_a, "other"_a,
           "Computes a tensor by the formula of another that gives the same values.")
      .def("assume", &Schedule::assume, "condition"_a,
           "Limits the schedule to calls whose sizes meet the condition.")
      .def("assume_unit_stride", &Schedule::assume_unit_stride, "tensor"_a,
           "Limits the schedule to calls in which the tensor's last axis has stride 1.")
      .def("assume_strides", &Schedule::assume_strides, "parameter"_a, "strides"_a,
           "Limits the fast form to an argument with these strides.")
      .def("__repr__", &Schedule::to_string);
  nb::class_<Knobs>(m, "Knobs", constructed_in_python(),
                    "The numbers in a schedule that tune() may change.")
      .def(
          "__init__",
          [](Knobs* self, const std::string& name, const std::vector<Tensor>& tensors,
             const TargetOrName& target) { new (self) Knobs(name, tensors, target_of(target)); },
          "name"_a, "tensors"_a, "target"_a)
      .def("choose", &Knobs::choose, "knob"_a, "usual"_a, "others"_a,
           "The value of a knob: the tuned one if there is one, and otherwise the usual.")
      .def("__repr__", [](const Knobs&) { return "<Knobs, which choose() reads>"; });
}

void bind_operator(nb::module_& m) {
  nb::class_<Variant>(m, "Variant", constructed_in_python(),
                      "A schedule with the order of its kernel's arguments.")
      .def(nb::init<Schedule, std::vector<Parameter>>(), "schedule"_a, "parameters"_a)
      .def_ro("schedule", &Variant::schedule, "Its schedule, which can be printed and changed.")
      .def_ro("parameters", &Variant::parameters, "Its kernel's arguments, in order.")
      .def("__repr__",
           [](const Variant& self) { return "<Variant (" + describe(self.parameters) + ")>"; });
  nb::class_<Operator>(m, "Operator", constructed_in_python(),
                       "What to compile: schedules with like parameters, or IR text.")
      .def(nb::init<Schedule, std::vector<Parameter>>(), "schedule"_a, "parameters"_a)
      .def(nb::init<std::vector<Variant>>(), "variants"_a)
      .def_static("from_ir", &Operator::from_ir, "text"_a, "A program in the IR's text form.")
      .def_prop_ro(
          "variants", [](const Operator& op) { return std::vector(op.variants()); },
          "A call runs the first whose assumptions hold.")
      .def("__repr__", [](const Operator& op) -> std::string {
        const std::size_t count = op.variants().size();
        if (count == 0) return "<Operator from IR text>";
        return "<Operator (" + describe(op.variants()[0].parameters) + ") with " +
               std::to_string(count) + (count == 1 ? " variant>" : " variants>");
      });
  m.def(
      "auto_schedule",
      [](const std::vector<Parameter>& parameters, const TargetOrName& target) {
        return without_gil([&] { return auto_schedule(parameters, target_of(target)); });
      },
      "parameters"_a, "target"_a = "cpu",
      "Schedules the computed tensors among the parameters, in few kernels.");
  m.def(
      "_auto_schedule_in_few",
      [](const std::vector<Parameter>& parameters, const Target& target, std::size_t most) {
        return without_gil([&] {
          return ops::auto_schedule_packed(parameters, {}, target, {.most_variants = most}).run;
        });
      },
      "parameters"_a, "target"_a, "most_variants"_a);
  m.def(
      "_named",
      [](const std::string& name, const std::vector<Shape>& shapes, DType type,
         const std::vector<std::string>& settings, const TargetOrName& target) {
        return without_gil(
            [&] { return ops::named(name, shapes, type, settings, target_of(target)); });
      },
      "name"_a, "shapes"_a, "dtype"_a, "settings"_a, "target"_a);
  m.def("operator_names", &ops::names, "The names that operator() takes.");
}

}  // namespace

std::string describe(const std::vector<Parameter>& parameters) {
  std::string text;
  for (const auto& [tensor, scalar, overwritten] : parameters) {
    text += text.empty() ? "" : ", ";
    text += tensor.definition() ? nb::repr(nb::cast(tensor)).c_str()
                                : scalar.name() + ": " + scalar.type().name();
  }
  return text;
}

void bind_schedules(nb::module_& m) {
  bind_stage(m);
  bind_schedule(m);
  bind_operator(m);
}

}  // namespace warpfold::python
