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
  nb::class_<Fault>(m, "Fault", "Something that a check found wrong.")
      .def_prop_ro(
          "kind", [](const Fault& fault) { return std::string(fault.name()); },
          "Such as 'race' or 'out_of_range'.")
      .def_ro("message", &Fault::message, "Where it is, and what happened.")
      .def("__repr__",
           [](const Fault& fault) { return std::string(fault.name()) + ": " + fault.message; });
  nb::class_<Counters>(m, "Counters",
                       "What the emulator counted, over all the kernels of one call.")
      .def_ro("global_read_bytes", &Counters::global_read_bytes, "Summed over all threads.")
      .def_ro("global_written_bytes", &Counters::global_written_bytes, "Summed over all threads.")
      .def_ro("narrowest_access", &Counters::narrowest_access,
              "To global memory by one thread, in bytes.")
      .def_ro("widest_access", &Counters::widest_access,
              "To global memory by one thread, in bytes.")
      .def_ro("sectors", &Counters::sectors, "Of 32 bytes, summed over each warp's accesses.")
      .def_ro("min_sectors", &Counters::min_sectors, "If each of those accesses were contiguous.")
      .def_ro("bank_conflicts", &Counters::bank_conflicts, "Extra passes over shared memory.")
      .def_ro("barriers", &Counters::barriers, "The most that one thread passes.")
      .def_ro("cross_lane_operations", &Counters::cross_lane_operations,
              "The most that one thread does.")
      .def("__repr__", [](const Counters& c) {
        return nb::str(
                   "<Counters: read {} B, written {} B, sectors {} (least {}), bank conflicts {}>")
            .format(c.global_read_bytes, c.global_written_bytes, c.sectors, c.min_sectors,
                    c.bank_conflicts);
      });
  nb::class_<LaunchReport>(m, "LaunchReport", "One kernel that a checked call launched on a GPU.")
      .def_ro("name", &LaunchReport::name, "The kernel's name.")
      .def_ro("blocks", &LaunchReport::blocks, "How many it launched.")
      .def_ro("threads", &LaunchReport::threads, "Of a block.")
      .def_ro("shared_bytes", &LaunchReport::shared_bytes, "Of a block.")
      .def_ro("read_bytes", &LaunchReport::read_bytes, "Of global memory, from the emulator.")
      .def_ro("written_bytes", &LaunchReport::written_bytes, "Of global memory, from the emulator.")
      .def_ro("registers", &LaunchReport::registers, "Of a thread, from the assembler.")
      .def_ro("occupancy", &LaunchReport::occupancy,
              "The share of a multiprocessor's warps that its registers and shared memory allow.")
      .def_prop_ro("leaves_chip_idle", &LaunchReport::leaves_chip_idle,
                   "Whether most multiprocessors get no block.")
      .def("__repr__", &LaunchReport::to_string);
  nb::class_<CheckReport>(m, "CheckReport", "What a check found. It is true if all is well.")
      .def_ro("target", &CheckReport::target, "The target's full name.")
      .def_prop_ro(
          "ran_on",
          [](const CheckReport& report) {
            return std::array{"nothing", "device", "emulator"}.at(
                static_cast<std::size_t>(report.ran_on));
          },
          "'device', 'emulator' or 'nothing'.")
      .def_ro("not_checked", &CheckReport::not_checked,
              "If it ran on nothing: why, and what to install.")
      .def_ro("ok", &CheckReport::ok, "Whether it ran, with no fault.")
      .def_ro("faults", &CheckReport::faults, "What is wrong.")
      .def_ro("notes", &CheckReport::notes,
              "What makes the check worth less, without being a fault.")
      .def_ro("kernels", &CheckReport::kernels, "How many the call has.")
      .def_ro("launches", &CheckReport::launches, "For an operator on a GPU, each kernel in order.")
      .def_ro("error", &CheckReport::error,
              "The largest difference from the reference, over the largest value.")
      .def_ro("counters", &CheckReport::counters, "From the emulator.")
      .def_ro("registers", &CheckReport::registers, "The most that a kernel uses.")
      .def_ro("spill_bytes", &CheckReport::spill_bytes, "The most that a kernel spills.")
      .def_prop_ro(
          "outputs",
          [](const CheckReport& report) {
            std::vector<nb::object> arrays;
            for (const Array& output : report.outputs) arrays.push_back(Exchange().give(output));
            return arrays;
          },
          nb::sig("def outputs(self) -> list[Array]"), "The results, on the CPU.")
      .def("__bool__", [](const CheckReport& report) { return report.ok; })
      .def("__repr__", &CheckReport::to_string);
  m.def(
      "_check",
      [](const Operator& op, const TargetOrName& target, const std::vector<nb::object>& inputs,
         const Sizes& sizes, std::uint64_t seed, bool emulate, bool assemble, bool compare,
         bool verify, std::optional<double> relative, std::optional<double> absolute,
         std::int64_t loop_limit) {
        Exchange exchange;
        const std::vector<Argument> arguments = exchange.arguments(nb::cast(inputs));
        mark_outputs(op, target_of(target), inputs);
        const CheckOptions options{.sizes = sizes,
                                   .seed = seed,
                                   .emulate = emulate,
                                   .assemble = assemble,
                                   .compare = compare,
                                   .verify = verify,
                                   .relative_tolerance = relative,
                                   .absolute_tolerance = absolute,
                                   .loop_limit = loop_limit};
        return without_gil([&] { return check(op, target_of(target), arguments, options); });
      },
      "op"_a, "target"_a, "inputs"_a, "sizes"_a, "seed"_a, "emulate"_a, "assemble"_a, "compare"_a,
      "verify"_a, "relative_tolerance"_a.none(), "absolute_tolerance"_a.none(), "loop_limit"_a);
}

void bind_tune(nb::module_& m) {
  nb::class_<TuneReport>(m, "TuneReport", "What tune() tried, and what it gained.")
      .def_ro("seconds", &TuneReport::seconds, "The time that it took.")
      .def_ro("candidates", &TuneReport::candidates, "How many were timed.")
      .def_ro("refused", &TuneReport::refused, "How many were illegal, or did not fit the device.")
      .def_ro("wrong", &TuneReport::wrong, "How many gave another result.")
      .def_ro("before_ms", &TuneReport::before_ms, "The time of a call at the start.")
      .def_ro("speedup", &TuneReport::speedup, "Of the best candidate over the start.")
      .def_ro("knobs", &TuneReport::knobs, "The best candidate's.")
      .def_ro("file", &TuneReport::file, "The tuning file that holds them.")
      .def("__repr__", [](const TuneReport& report) {
        return nb::str("<TuneReport: {:.2f} times as fast with {}, of {} candidates>")
            .format(report.speedup, report.knobs, report.candidates);
      });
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
  nb::enum_<Format>(m, "Format", "A form of a kernel's code, for emit().")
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
