// ONNX models.
#include <nanobind/stl/set.h>

#include "graph/onnx/file.h"
#include "python/arrays.h"
#include "warpfold/onnx.h"

namespace warpfold::python {
namespace {

struct Loaded {
  OnnxFile file;
  OnnxModel model;
};

std::vector<nb::object> run(const Loaded& self, const nb::list& tensors, int threads,
                            std::optional<std::uintptr_t> stream) {
  Exchange exchange(stream);
  std::vector<Array> inputs;
  for (const nb::handle tensor : tensors) inputs.push_back(aligned(exchange.borrow(tensor)));
  std::vector<Array> outputs;
  {
    const nb::gil_scoped_release released;
    self.model.run(inputs, outputs, {.stream = exchange.stream(), .threads = threads});
  }
  std::vector<nb::object> results;
  for (const Array& output : outputs) results.push_back(exchange.give(output));
  return results;
}

}  // namespace

void bind_models(nb::module_& m) {
  nb::class_<Port>(m, "Port", "An input of a model. A size of -1 is known only at run time.")
      .def_ro("name", &Port::name)
      .def_ro("dtype", &Port::type)
      .def_ro("shape", &Port::shape)
      .def("__repr__",
           [](const Port& port) { return port.name + ": " + port.type.name() + port.shape_text; });
  nb::class_<Loaded>(m, "_Onnx")
      .def(
          "__init__",
          [](Loaded* self, const std::string& path, const TargetOrName& target, bool emulate) {
            const OnnxFile file(path);
            new (self) Loaded{file, OnnxModel(file, target_of(target), {.emulate = emulate})};
          },
          "path"_a, "target"_a, "emulate"_a, WithoutGil())
      .def("inputs", [](const Loaded& self) { return std::vector(self.file.inputs()); })
      .def("output_names", [](const Loaded& self) { return self.file.output_names(); })
      .def("data_files", [](const Loaded& self) { return self.file.file().data_files; })
      .def("run", run, "tensors"_a, "threads"_a, "stream"_a.none(),
           nb::sig("def run(self, tensors: list[typing.Any], threads: int, stream: int | None) -> "
                   "list[typing.Any]"));
}

}  // namespace warpfold::python
