// ONNX models.
#include <algorithm>
#include <filesystem>

#include "graph/graph.h"
#include "onnx/disk.h"
#include "python/arrays.h"
#include "python/interrupts.h"
#include "python/model_runs.h"
#include "runtime/driver.h"
#include "runtime/models/network.h"
#include "warpfold/onnx.h"

namespace warpfold::python {
namespace {

using Pairs = std::map<std::string, std::string>;
using NamedSizes = std::map<std::string, std::int64_t>;
using Names = std::optional<std::vector<std::string>>;
using Sizes = std::vector<std::int64_t>;

OnnxFile choosing(const OnnxFile& file, const Names& outputs) {
  return outputs ? file.with_outputs(*outputs) : file;
}

// A file, and its plans for each target that its inputs have called for. The GIL guards it.
class Loaded {
 public:
  Loaded(const std::string& path, const std::optional<TargetOrName>& target, bool emulate,
         const std::optional<Pairs>& pairs, std::int64_t capacity, const NamedSizes& sizes,
         const Names& outputs, bool verify)
      : file(choosing(pairs ? OnnxFile(path).with_state({*pairs, capacity, sizes}) : OnnxFile(path),
                      outputs)),
        options_{.emulate = emulate, .verify = verify} {
    if (!target) return;
    const Target named = target_of(*target);
    named_.emplace(file, named, options_);
    kind_ = named.device_kind();
    const auto* text = std::get_if<std::string>(&*target);
    if (text != nullptr && named.is_gpu() && text->find(':') == std::string::npos) open_ = *text;
  }

  const OnnxModel& model_for(Device device) {
    if (named_ && (open_.empty() || device.kind != kind_)) return *named_;
    runtime::context_of(device);  // Throws if there is no such device.
    const std::string arch = devices(device.kind).at(device.index).arch;
    if (const auto known = by_arch_.find(arch); known != by_arch_.end()) return known->second;
    const std::size_t options = std::min(open_.find(','), open_.size());
    const Target target =
        open_.empty() ? target_for(device) : std::string(open_).insert(options, ":" + arch);
    return by_arch_.try_emplace(arch, file, target, options_).first->second;
  }

  const OnnxFile file;

 private:
  CompileOptions options_;
  std::optional<OnnxModel> named_;  // For the target that was given.
  Device::Kind kind_ = Device::Kind::cpu;
  std::string open_;  // That target, if it leaves the chip to the inputs' device.
  std::map<std::string, OnnxModel> by_arch_;
};

std::vector<nb::object> run(Loaded& self, const nb::list& tensors, const nb::list& outputs,
                            State* state, int threads, std::optional<std::uintptr_t> stream) {
  const auto plans_on = [&](Device device) -> PlanFinder {
    return [&plans = self.model_for(device), state](std::span<const Array> inputs) {
      return state != nullptr ? plans.plan_for(*state, inputs) : plans.plan_for(inputs);
    };
  };
  return run_model(plans_on, tensors, outputs, state, threads, stream);
}

std::vector<LayerProfile> profile(Loaded& self, const nb::list& tensors, State* given,
                                  int threads) {
  Exchange exchange;
  std::vector<Array> inputs;
  for (const nb::handle tensor : tensors) inputs.push_back(aligned(exchange.borrow(tensor)));
  const OnnxModel& plans = self.model_for(exchange.device());
  State state = given != nullptr ? *given : State();
  return without_gil([&] {
    return plans.plan_for(state, inputs)
        .profile(state, inputs, {.stream = exchange.stream(), .threads = threads});
  });
}

std::size_t weight_bytes(Loaded& self, const nb::list& tensors) {
  Exchange exchange;
  std::vector<Array> inputs;
  for (const nb::handle tensor : tensors) inputs.push_back(aligned(exchange.borrow(tensor)));
  const OnnxModel& plans = self.model_for(exchange.device());
  return without_gil([&] { return plans.plan_for(State(), inputs).network().weight_bytes(); });
}

// None stands for a size that depends on the inputs' values.
auto output_shapes(const Loaded& self, const std::map<std::string, Sizes>& shapes) {
  const ModelBuilder builder = without_gil([&] { return self.file.import({.shapes = shapes}); });
  std::vector<std::vector<std::optional<std::int64_t>>> results;
  for (const graph::Graph::Port& port : builder.graph().outputs) {
    auto& shape = results.emplace_back();
    for (const Expr& size : port.value.shape()) shape.push_back(size.constant());
  }
  return results;
}

nb::object zeros(const Sizes& shape, DType type, const TargetOrName& target) {
  const Array array(shape, type);
  std::fill_n(array.data<std::byte>(), array.size() * type.bytes(), std::byte{});
  return Exchange().give(array.to({target_of(target).device_kind()}));
}

// The model as it was opened, and then its external data.
nb::dict files(const Loaded& self) {
  const graph::onnx::File& file = self.file.file();
  nb::dict contents;
  const auto add = [&](const std::string& name, const nb::bytes& bytes) {
    contents[nb::steal(PyUnicode_DecodeFSDefault(name.c_str()))] = bytes;
  };
  std::string name = std::filesystem::path(file.path).filename();
  while (file.data_files.contains(name)) name += ".onnx";
  const std::string model = file.serialize();
  add(name, nb::bytes(model.data(), model.size()));
  for (const auto& [location, copy] : file.data_files) {
    const nb::bytes bytes(nullptr, copy->size());
    copy->write_contents(PyBytes_AsString(bytes.ptr()));
    add(location, bytes);
  }
  return contents;
}

}  // namespace

void bind_models(nb::module_& m) {
  m.def("_zeros", zeros, "shape"_a, "dtype"_a, "target"_a);
  nb::class_<Port>(m, "Port", "An input or an output of a model.")
      .def_ro("name", &Port::name, "The key for it in a run's inputs or outputs.")
      .def_ro("dtype", &Port::type, "The type of its elements.")
      .def_ro("shape", &Port::shape, "A size of -1 is known only at run time.")
      .def("__repr__",
           [](const Port& port) { return port.name + ": " + port.type.name() + port.shape_text; });
  bind_state(m);
  nb::class_<Loaded>(m, "_Onnx", constructed_in_python())
      .def(nb::init<const std::string&, const std::optional<TargetOrName>&, bool,
                    const std::optional<Pairs>&, std::int64_t, const NamedSizes&, const Names&,
                    bool>(),
           "path"_a, "target"_a.none(), "emulate"_a, "pairs"_a.none(), "capacity"_a, "sizes"_a,
           "output_names"_a.none(), "verify"_a, WithoutGil())
      .def("inputs", [](const Loaded& self) { return std::vector(self.file.inputs()); })
      .def("output_names", [](const Loaded& self) { return self.file.output_names(); })
      .def("output_shapes", output_shapes, "shapes"_a)
      .def("files", files, nb::sig("def files(self) -> dict[str, bytes]"))
      .def("weight_bytes", weight_bytes, "tensors"_a,
           nb::sig("def weight_bytes(self, tensors: list[typing.Any]) -> int"))
      .def("profile", profile, "tensors"_a, "state"_a.none(), "threads"_a,
           nb::sig("def profile(self, tensors: list[typing.Any], state: State | None, "
                   "threads: int) -> list[LayerProfile]"))
      .def("run", run, "tensors"_a, "outputs"_a, "state"_a.none(), "threads"_a, "stream"_a.none(),
           nb::sig("def run(self, tensors: list[typing.Any], outputs: list[typing.Any], "
                   "state: State | None, threads: int, stream: int | None) -> list[typing.Any]"));
}

}  // namespace warpfold::python
