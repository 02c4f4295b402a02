// The checker, the tuner, generated code and exported libraries.
#include "driver/jit.h"
#include "python/arrays.h"
#include "python/autograd.h"
#include "python/interrupts.h"
#include "warpfold/check.h"
#include "warpfold/export.h"
#include "warpfold/tune.h"

namespace warpfold::python {
namespace {

using Make = std::function<Operator(const Target&)>;
using Sizes = std::map<std::string, double>;

// Given every argument, a check writes the caller's outputs.
void mark_outputs(const Operator& op, const Target& target, const std::vector<nb::object>& given) {
  if (given.empty() ||
      (!op.variants().empty() && given.size() < op.variants()[0].parameters.size()))
    return;
  const ir::Program program = without_gil([&] { return driver::lower(op, target); });
  if (given.size() != program.parameters.size()) return;
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (program.parameters[i].role == ir::ProgramParameter::Role::output) mark_written(given[i]);
  }
}

void bind_check(nb::module_& m) {
  nb::class_<Fault>(m, "Fault")
      .def_prop_ro("kind", [](const Fault& fault) { return std::string(fault.name()); })
      .def_ro("message", &Fault::message)
      .def("__repr__",
           [](const Fault& fault) { return std::string(fault.name()) + ": " + fault.message; });
  nb::class_<Counters>(m, "Counters",
                       "What the emulator counted, over all the kernels of one call.")
      .def_ro("global_read_bytes", &Counters::global_read_bytes)
      .def_ro("global_written_bytes", &Counters::global_written_bytes)
      .def_ro("narrowest_access", &Counters::narrowest_access)
      .def_ro("widest_access", &Counters::widest_access)
      .def_ro("sectors", &Counters::sectors)
      .def_ro("min_sectors", &Counters::min_sectors)
      .def_ro("bank_conflicts", &Counters::bank_conflicts)
      .def_ro("barriers", &Counters::barriers)
      .def_ro("cross_lane_operations", &Counters::cross_lane_operations);
  nb::class_<CheckReport>(m, "CheckReport")
      .def_ro("target", &CheckReport::target)
      .def_prop_ro("ran_on",
                   [](const CheckReport& report) {
                     return std::array{"nothing", "device", "emulator"}.at(
                         static_cast<std::size_t>(report.ran_on));
                   })
      .def_ro("not_checked", &CheckReport::not_checked)
      .def_ro("ok", &CheckReport::ok)
      .def_ro("faults", &CheckReport::faults)
      .def_ro("notes", &CheckReport::notes)
      .def_ro("kernels", &CheckReport::kernels)
      .def_ro("error", &CheckReport::error)
      .def_ro("counters", &CheckReport::counters)
      .def_ro("registers", &CheckReport::registers)
      .def_ro("spill_bytes", &CheckReport::spill_bytes)
      .def_prop_ro(
          "outputs",
          [](const CheckReport& report) {
            std::vector<nb::object> arrays;
            for (const Array& output : report.outputs) arrays.push_back(Exchange().give(output));
            return arrays;
          },
          nb::sig("def outputs(self) -> list[Array]"))
      .def("__bool__", [](const CheckReport& report) { return report.ok; })
      .def("__repr__", &CheckReport::to_string);
  m.def(
      "check",
      [](const Operator& op, const TargetOrName& target, const std::vector<nb::object>& inputs,
         const Sizes& sizes, std::uint64_t seed, bool emulate, std::optional<double> relative,
         std::optional<double> absolute) {
        Exchange exchange;
        const std::vector<Argument> arguments = exchange.arguments(nb::cast(inputs));
        mark_outputs(op, target_of(target), inputs);
        const CheckOptions options{.sizes = sizes,
                                   .seed = seed,
                                   .emulate = emulate,
                                   .relative_tolerance = relative,
                                   .absolute_tolerance = absolute};
        return without_gil([&] { return check(op, target_of(target), arguments, options); });
      },
      "op"_a, "target"_a, "inputs"_a = nb::list(), nb::kw_only(), "sizes"_a = Sizes(), "seed"_a = 0,
      "emulate"_a = false, "relative_tolerance"_a = nb::none(), "absolute_tolerance"_a = nb::none(),
      "Runs once, on the target's device or else in the emulator, and reports what is wrong.");
}

void bind_tune(nb::module_& m) {
  nb::class_<TuneReport>(m, "TuneReport")
      .def_ro("seconds", &TuneReport::seconds)
      .def_ro("candidates", &TuneReport::candidates)
      .def_ro("refused", &TuneReport::refused)
      .def_ro("wrong", &TuneReport::wrong)
      .def_ro("before_ms", &TuneReport::before_ms)
      .def_ro("speedup", &TuneReport::speedup)
      .def_ro("knobs", &TuneReport::knobs)
      .def_ro("file", &TuneReport::file);
  m.def(
      "tune",
      [](const Make& make, const TargetOrName& target, double seconds, int threads,
         const Sizes& sizes) {
        const auto heed_interrupts = [](const TuneReport&) {
          const nb::gil_scoped_acquire held;
          if (PyErr_CheckSignals() != 0) throw nb::python_error();
          return true;
        };
        const TuneOptions options{
            .seconds = seconds, .threads = threads, .sizes = sizes, .progress = heed_interrupts};
        return without_gil([&] { return tune(make, target_of(target), options); });
      },
      "make"_a, "target"_a = "cpu", nb::kw_only(), "seconds"_a = 60.0, "threads"_a = 0,
      "sizes"_a = Sizes(),
      "Tries other values of the knobs that `make` chooses, and records each gain.");
  m.def("_take_tuning_warnings", take_tuning_warnings);
}

void bind_code(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("ir", Format::ir)
      .value("source", Format::source)
      .value("llvm", Format::llvm)
      .value("assembly", Format::assembly)
      .value("binary", Format::binary);
  m.def(
      "emit",
      [](const Operator& op, const TargetOrName& target, Format format, int variant) {
        const std::string code =
            without_gil([&] { return emit(op, target_of(target), format, variant); });
        return nb::bytes(code.data(), code.size());
      },
      "op"_a, "target"_a, "format"_a, "variant"_a = 0, "The code of one variant.");
  m.def(
      "export_library",
      [](const std::string& path, const std::map<std::string, Make>& operators,
         const std::vector<TargetOrName>& given) {
        std::vector<Target> targets;
        for (const TargetOrName& target : given) targets.push_back(target_of(target));
        std::vector<Export> exports;
        for (const auto& [name, make] : operators) exports.push_back({name, make});
        without_gil([&] { export_library(path, exports, targets); });
      },
      "path"_a, "operators"_a, "targets"_a, "Writes a library and its C header.");
}

}  // namespace

void bind_tools(nb::module_& m) {
  bind_check(m);
  bind_tune(m);
  bind_code(m);
}

}  // namespace warpfold::python
