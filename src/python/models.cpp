// ONNX models.
#include <filesystem>

#include "onnx/disk.h"
#include "python/arrays.h"
#include "python/autograd.h"
#include "runtime/network.h"
#include "warpfold/onnx.h"

namespace warpfold::python {
namespace {

// A file, and its plans for each target that its inputs have called for. The GIL guards it.
class Loaded {
 public:
  Loaded(const std::string& path, const std::optional<TargetOrName>& target, bool emulate)
      : file(path), options_{.emulate = emulate} {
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

std::vector<nb::object> run(Loaded& self, const nb::list& tensors, int threads,
                            std::optional<std::uintptr_t> stream) {
  refuse_if_differentiated(tensors, "a model");
  Exchange exchange(stream);
  std::vector<Array> inputs;
  for (const nb::handle tensor : tensors) inputs.push_back(aligned(exchange.borrow(tensor)));
  const OnnxModel& plans = self.model_for(exchange.device());
  std::vector<Array> outputs;
  exchange.queue([&](const runtime::Allocator& scratch) {
    const Model model = plans.plan_for(inputs);
    runtime::RunHooks hooks{.scratch = scratch};
    if (model.device().kind == exchange.device().kind) hooks.outputs = exchange.allocator();
    model.network().run(inputs, outputs, {.stream = exchange.stream(), .threads = threads}, hooks);
  });
  std::vector<nb::object> results;
  for (const Array& output : outputs) results.push_back(exchange.give(output));
  return results;
}

// The model as it was opened, and then its external data.
nb::dict files(const Loaded& self) {
  const graph::onnx::File& file = self.file.file();
  nb::dict contents;
  const auto add = [&](const std::string& name, std::string_view bytes) {
    contents[nb::steal(PyUnicode_DecodeFSDefault(name.c_str()))] =
        nb::bytes(bytes.data(), bytes.size());
  };
  std::string name = std::filesystem::path(file.path).filename();
  while (file.data_files.contains(name)) name += ".onnx";
  add(name, file.serialize());
  for (const auto& [location, copy] : file.data_files) add(location, copy->contents());
  return contents;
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
      .def(nb::init<const std::string&, const std::optional<TargetOrName>&, bool>(), "path"_a,
           "target"_a.none(), "emulate"_a, WithoutGil())
      .def("inputs", [](const Loaded& self) { return std::vector(self.file.inputs()); })
      .def("output_names", [](const Loaded& self) { return self.file.output_names(); })
      .def("files", files, nb::sig("def files(self) -> dict[str, bytes]"))
      .def("run", run, "tensors"_a, "threads"_a, "stream"_a.none(),
           nb::sig("def run(self, tensors: list[typing.Any], threads: int, stream: int | None) -> "
                   "list[typing.Any]"));
}

}  // namespace warpfold::python
